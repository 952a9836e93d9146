"""SIGTERM while responses are under way."""

import openai
import pytest

from tests.gateway.rig import Caller, new_text
from tests.support.engines import Fleet, fetch
from tests.support.processes import Processes, accepts_connections, free_address, wait_until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with (
        Processes(tmp_path_factory.mktemp("fleet")) as processes,
        Fleet(processes, 1, decode_s_per_token=0.1) as started,
    ):
        yield started


def stopping_during_a_stream(processes, fleet, tokens, *flags):
    caller = Caller(free_address())
    processes.closing(caller.openai)
    own = ["--server", fleet.server.address, "--listen", caller.address]
    process = processes.kvatlas("gateway", *own, *flags)
    caller.wait_until_ready()
    fields = {"max_tokens": tokens, "extra_body": {"ignore_eos": True}}
    _, stream = caller.chat(new_text(), stream=True, **fields)
    process.popen.terminate()
    wait_until(lambda: not accepts_connections(caller.address))
    return process, stream


def test_a_long_stream_finishes(processes, fleet):
    process, stream = stopping_during_a_stream(processes, fleet, 270)  # which take 27 s
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert process.popen.wait(30) == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_past_the_limit_it_ends_with_an_error_event(processes, fleet, workers):
    flags = ["--shutdown-timeout-s", 1, "--workers", workers]
    process, stream = stopping_during_a_stream(processes, fleet, 30_000, *flags)
    with pytest.raises(openai.APIError, match="gateway is stopping"):
        list(stream)
    assert process.popen.wait(30) == 0


def test_probes_hear_of_it_meanwhile(processes, fleet):
    http = free_address()
    _, stream = stopping_during_a_stream(processes, fleet, 30_000, "--http", http)
    assert fetch(f"http://{http}/readyz") == (503, "stopping\n")
    assert fetch(f"http://{http}/healthz")[0] == 200
    stream.close()
