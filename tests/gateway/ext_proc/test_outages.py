"""What the shipped Envoy configuration serves while a part is gone."""

import contextlib
import http.client
import json

import openai
import pytest

from tests.gateway.ext_proc.rig import CHAT, DESTINATION, Envoy, Picker, address_of
from tests.gateway.rig import SECRET, bookings, new_text, seen_by, user
from tests.support.engines import Fleet, fetch
from tests.support.processes import wait_until

KEY = "k" * 20
LONG = {"stream": True, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def fleet(processes):
    with Fleet(processes, 2, secret=SECRET, decode_s_per_token=0.001) as started:
        yield started


def test_failing_open_serves_without_the_server_and_then_without_the_picker(processes, fleet):
    picker = Picker(processes, fleet, "--fallback-list").wait()
    envoy = Envoy(processes, fleet, [picker], fail_open=True).wait()
    assert "x-kvatlas-degraded" not in envoy.chat(new_text())[0]

    fleet.server.kill()
    for _ in range(5):
        assert envoy.chat(new_text())[0]["x-kvatlas-degraded"] == "true"

    _, stream = envoy.chat(new_text(), **LONG)
    next(stream)
    picker.process.kill()
    text, steering = new_text(), {DESTINATION: address_of(fleet.engines[0])}
    for _ in range(10):
        headers, answer = envoy.chat(text, headers=steering | {"x-data-parallel-rank": "7"})
        assert answer.choices and "x-kvatlas-node" not in headers
    assert all(text in str(engine.completions[-1].body) for engine in fleet.engines)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert fetch(f"{envoy.url}/reset_prefix_cache", b"")[0] == 404


def test_a_dead_engine_is_passed_over_and_a_stopping_picker_ends_its_streams(processes, fleet):
    picker = Picker(processes, fleet, "--fallback-list").wait()
    envoy = Envoy(processes, fleet, [picker], "duplex").wait()
    text = new_text()
    node = envoy.chat(text)[0]["x-kvatlas-node"]
    fleet.settle()
    warm = fleet.engine_of(node)
    fleet.agents[fleet.engines.index(warm)].freeze()  # so that nobody tells the server
    warm.stop()

    headers, stream = envoy.chat(text, **LONG)
    assert headers["x-kvatlas-node"] != node
    assert picker.metric("retries_total") == 1
    wait_until(lambda: [n.node for n in fleet.client.nodes() if n.bookings] not in ([node], []))
    picker.process.popen.terminate()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert picker.process.popen.wait(30) == 0
    wait_until(lambda: bookings(fleet) == 0)


@pytest.fixture
def keyed_picker(processes, fleet):
    (keys := processes.folder / "keys").write_text(f"red {KEY}\n")
    return Picker(processes, fleet, "--api-keys-file", keys).wait()


def test_no_request_gets_past_a_dead_picker(processes, fleet, keyed_picker):
    envoy, text = Envoy(processes, fleet, [keyed_picker]).wait(), new_text()
    assert envoy.chat(new_text(), key=KEY)[1].choices
    keyed_picker.process.kill()
    for key in ("unknown", KEY):
        with pytest.raises(openai.InternalServerError):
            envoy.chat(text, key=key)
    assert not seen_by(fleet, text)


def test_a_picker_with_keys_refuses_a_proxy_that_fails_open(processes, fleet, keyed_picker):
    envoy = Envoy(processes, fleet, [keyed_picker], fail_open=True).wait()
    with pytest.raises(openai.InternalServerError, match="fail_open"):
        envoy.chat(new_text(), key=KEY)


@pytest.mark.parametrize("mode", ["bypass", "duplex"])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_gets_413(processes, fleet, keyed_picker, mode, chunked):
    envoy = Envoy(processes, fleet, [keyed_picker], mode).wait()
    content = json.dumps({"model": "sim", "messages": user("a" * (17 << 20))}).encode()
    with contextlib.closing(http.client.HTTPConnection(envoy.address, timeout=60)) as connection:
        with contextlib.suppress(ConnectionError):  # the answer may come before all is sent
            headers = {"Authorization": f"Bearer {KEY}"}
            connection.request("POST", CHAT, iter([content]) if chunked else content, headers)
        response = connection.getresponse()
        assert response.status == 413, response.read()
