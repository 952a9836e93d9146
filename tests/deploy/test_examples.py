"""The examples' Helm commands render, and none opens an engine's event sockets to other hosts."""

import re
import shlex

import pytest

from kvatlas_engines import ADAPTERS
from tests.deploy.programs import CHART, CHECKOUT, DEPLOY, output, tool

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


def test_each_helm_command_of_the_guides_renders_on_top_of_those_before_it():
    pages = (EXAMPLES[f"docs/guides/{name}.md"] for name in ("deploy", "kubernetes"))
    text = "".join(pages).replace("\\\n", " ")
    commands = re.findall(r"^helm (?:install|upgrade) kvatlas deploy/helm/kvatlas (.*)", text, re.M)
    assert len(commands) == text.count("\nhelm ") > 0
    flags = []
    for command in commands:
        flags += [word for word in shlex.split(command) if word != "--reuse-values"]
        manifests = output(tool("helm"), "template", "kvatlas", CHART, *flags)
    assert "kind: InferencePool" in manifests
