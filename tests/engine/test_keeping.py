"""Warming and keeping on real engines. benchmarks/routers/keeping.py has vLLM's turnovers."""

import pytest

from tests.engine.conftest import RealFleet
from tests.engine.engines import MODEL, Sglang
from tests.gateway.rig import Caller
from tests.support.misses import words
from tests.support.processes import free_address
from tests.support.warming import WAYS, cached_share, check_warming, warm_messages

pytestmark = pytest.mark.engine

CACHE_TOKENS = 8_192


def gateway_for(processes, fleet):
    gateway = Caller(free_address(), MODEL)
    processes.kvatlas("gateway", "--server", fleet.server.address, "--listen", gateway.address)
    gateway.wait_until_ready()
    return gateway


def test_vllm_is_warmed_by_each_sdk_and_takes_a_breakpoint(processes, real_fleet):
    gateway = gateway_for(processes, real_fleet)
    for api, stream in WAYS:
        check_warming(real_fleet, gateway, api, stream, size=100)
    block = {"text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}}
    gateway.chat([{"role": "user", "content": [block | {"type": "text"}]}], max_tokens=1)
    asked = [{"role": "user", "content": [block | {"type": "input_text"}]}]
    gateway.openai.responses.create(model=MODEL, input=asked, max_output_tokens=1)


@pytest.mark.parametrize(("policy", "renewals"), [("priority", range(1, 3)), ("lru", range(3, 8))])
def test_sglang_is_warmed_and_keeps_a_marked_prefix_for_three_turnovers(
    processes, policy, renewals
):
    flags = "--radix-eviction-policy", policy, "--max-total-tokens", CACHE_TOKENS
    flags += "--load-format", "dummy", "--json-model-override-args", '{"num_hidden_layers": 1}'
    env = {"SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES": "1"}
    with Sglang(processes, *flags, "--context-length", 1_024, env=env) as engine:
        fleet = RealFleet(processes, [engine])
        gateway = gateway_for(processes, fleet)
        for api, stream in WAYS:
            check_warming(fleet, gateway, api, stream, size=60)
        kept, unmarked, stored = words(400), words(400), 0
        warm_messages(gateway, kept, stream=False)
        cached_share(gateway, unmarked)
        while stored < 3 * CACHE_TOKENS:
            stored += gateway.chat(words(60), max_tokens=4)[1].usage.prompt_tokens
        assert cached_share(gateway, kept) > 0.9 > 0.1 > cached_share(gateway, unmarked)
        assert gateway.metric("renewals_total", result="sent") in renewals
