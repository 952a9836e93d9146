"""Each cause of a miss on two real vLLM engines, through two gateways and both SDKs."""

import contextlib

import pytest

from tests.engine.conftest import RealFleet
from tests.engine.engines import MODEL, Vllm
from tests.gateway.rig import Caller
from tests.support.engines import fetch
from tests.support.misses import Dialogue, check_changes, check_losses
from tests.support.processes import Processes, free_address

pytestmark = pytest.mark.engine

# The model's own template leaves tools out.
TEMPLATE = """
{%- for m in messages -%}
<|im_start|>{{ m.role }}
{{ m.content }}{% if loop.first and tools %} Tools: {{ tools | tojson }}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        processes = stack.enter_context(Processes(tmp_path_factory.mktemp("misses")))
        (template := processes.folder / "template.jinja").write_text(TEMPLATE)
        flags = (
            "--chat-template",
            template,
            "--enable-auto-tool-choice",
            "--tool-call-parser",
            "hermes",
        )
        started = RealFleet(processes, [stack.enter_context(Vllm(processes, *flags)) for _ in "ab"])
        started.gateways = [Caller(free_address(), MODEL) for _ in "ab"]
        for gateway in started.gateways:
            processes.kvatlas(
                "gateway", "--server", started.server.address, "--listen", gateway.address
            )
        for gateway in started.gateways:
            gateway.wait_until_ready()
        yield started


@pytest.mark.parametrize(
    ("api", "stream"),
    [
        ("chat", False),
        ("messages", False),
        ("messages", True),
        ("responses", False),
        ("responses", True),
    ],
)
def test_a_changed_prompt_names_its_part(fleet, api, stream):
    check_changes(Dialogue(fleet, fleet.gateways, api, stream, size=20))


def test_an_eviction_a_busy_holder_and_an_invalidation_each_get_their_cause(fleet):
    def evict():
        for engine in fleet.engines:
            assert fetch(f"{engine.url}/reset_prefix_cache", b"")[0] == 200
            engine.prefill([1, 2, 3])  # it tells of the reset with its next request

    check_losses(Dialogue(fleet, fleet.gateways, "messages", size=40), evict)
