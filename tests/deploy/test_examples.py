"""No example opens an engine's event sockets, which carry prompts, to other hosts."""

import re

import pytest

from kvatlas_engines import ADAPTERS
from tests.deploy.programs import CHECKOUT, DEPLOY

FILES = [
    CHECKOUT / "README.md",
    *CHECKOUT.glob("docs/**/*.md"),
    *CHECKOUT.glob("simulator/kvatlas_sim/demo/*.py"),
    *DEPLOY.rglob("*.yaml"),
    *DEPLOY.rglob("*.env"),
]
EXAMPLES = {str(path.relative_to(CHECKOUT)): path.read_text() for path in sorted(FILES)}
EXAMPLES |= {f"advice for {kind}": adapter.events_flag for kind, adapter in ADAPTERS.items()}


@pytest.mark.parametrize("name", [name for name, text in EXAMPLES.items() if "tcp://" in text])
def test_an_example_keeps_the_event_sockets_on_loopback(name):
    text = EXAMPLES[name]
    if "VLLM_HOST_IP=127.0.0.1" in text:  # where vLLM binds a port of its own choice
        text = text.replace("tcp://*:0", "")
    is_for_remote_agents = "# Discovering engines" in text
    assert is_for_remote_agents or set(re.findall(r"tcp://(\S+?):", text)) <= {"127.0.0.1"}


def test_no_example_leaves_the_endpoint_to_the_engine_whose_default_is_every_interface():
    configs = re.findall(r"\{[^{}]*publisher\W+zmq[^{}]*\}", "\n".join(EXAMPLES.values()))
    assert len(configs) > 5 and all(re.search(r"\bendpoint", config) for config in configs)
