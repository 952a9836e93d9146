"""What engines say reaches callers, and what callers do harms nobody else."""

import contextlib
import http.client
import json
import socket

import openai
import pytest

from tests.gateway.rig import Caller, Gateway, bookings, new_text, user
from tests.support.engines import Fleet, fetch
from tests.support.processes import KVATLAS, Processes, free_address, wait_until

CHAT = "/v1/chat/completions"
ENDLESS = {"stream": True, "max_tokens": 30_000, "ignore_eos": True}
POOLS = {
    "slow": {"prefill_s_per_token": 0.005, "keep_alive_s": 0.05},
    "full": {"max_requests": 0},
    "lasting": {"decode_s_per_token": 60.0},
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("fleet")) as processes, Fleet(processes, 0) as started:
        for model, settings in [*[("sim", {})] * 3, *POOLS.items()]:
            started.start_engine(model=model, **settings)
        started.settle()
        yield started


def connect(address):
    host, port = address.split(":")
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect((host, int(port)))
    return connection


def request_of(body):
    content = json.dumps(body).encode()
    return b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (
        CHAT.encode(),
        len(content),
        content,
    )


def test_questions_about_one_picture_go_to_one_node(gateway):
    picture = {"type": "image_url", "image_url": {"url": f"data:,{new_text(5)}"}}
    asked = (user([picture, {"type": "text", "text": new_text(5)}]) for _ in range(16))
    assert len({gateway.chat(messages)[0]["x-kvatlas-node"] for messages in asked}) == 1


def test_keep_alives_arrive_while_the_engine_still_prefills(fleet, gateway):
    body = {"model": "slow", "messages": user(new_text(20_000)), "stream": True}
    with contextlib.closing(http.client.HTTPConnection(gateway.address, timeout=30)) as connection:
        connection.request("POST", CHAT, json.dumps(body))
        response = connection.getresponse()
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        assert fleet.client.nodes("slow")[0].queued_tokens  # they are no first token


@pytest.mark.parametrize("stream", [False, True])
def test_an_engines_headers_arrive_with_answers_and_refusals(gateway, stream):
    headers, reply = gateway.chat("hello", stream=stream)
    assert list(reply)
    assert len(headers["x-request-id"]) == 32
    with pytest.raises(openai.RateLimitError, match="queue is full") as refused:
        gateway.chat("hello", model="full", stream=stream, headers={"X-Request-Id": "mine"})
    assert (refused.value.response.headers["retry-after"], refused.value.request_id) == (
        "1",
        "mine",
    )


def test_health_is_where_engines_have_it(gateway):
    assert fetch(f"{gateway.url}/health")[0] == 200


def test_an_adapter_of_two_pools_is_served_by_the_live_one(processes):
    with Fleet(processes, 1, model="a", adapters=("poet",)) as fleet:
        first, second = fleet.engines[0], fleet.add_engine(model="b")
        with Gateway(fleet) as gateway:
            gateway.chat("hello", model="poet")
            first.stop()
            wait_until(lambda: gateway.openai.models.retrieve("poet").parent == "b")
            gateway.chat("hello", model="poet")
        assert len(first.completions) == len(second.completions) == 1


def test_a_caller_that_sends_half_a_request_is_timed_out(fleet):
    whole = request_of({"model": "sim", "messages": user("hello")})
    with Gateway(fleet, caller_timeout_s=0.2) as gateway, contextlib.ExitStack() as opened:
        idle, headers, body, done = (
            opened.enter_context(connect(gateway.address)) for _ in range(4)
        )
        for connection, sent in ((headers, whole[:30]), (body, whole[:-5]), (done, whole)):
            connection.sendall(sent)
        assert body.makefile("rb").read().startswith(b"HTTP/1.1 408")
        assert idle.recv(1) == headers.recv(1) == b""
        done.sendall(whole.replace(b"Host: a", b"Host: a\r\nConnection: close"))
        assert done.makefile("rb").read().count(b"HTTP/1.1 200") == 2  # it may stay between them


def test_a_caller_that_never_reads_is_timed_out_and_frees_its_node(fleet):
    body = {"model": "sim", "messages": user(new_text()), "return_token_ids": True} | ENDLESS
    with Gateway(fleet, caller_timeout_s=0.2) as gateway, connect(gateway.address) as connection:
        connection.sendall(request_of(body) * 2)  # more than the kernel's buffers take
        wait_until(lambda: gateway.metric("requests_total", status="499"), 60)
        wait_until(lambda: bookings(fleet) == 0 and not any(e.in_flight for e in fleet.engines))
        assert gateway.metric("retries_total") == 0


def test_more_streams_than_the_soft_file_limit_are_served(fleet, processes):
    caller = Caller(free_address())
    flags = ["gateway", "--server", fleet.server.address, "--listen", caller.address]
    processes.program("sh", "-c", 'ulimit -Sn 128 && exec "$@"', "sh", *KVATLAS, *flags)
    caller.wait_until_ready()
    body = {"model": "lasting", "messages": user("hello"), "stream": True}
    with contextlib.ExitStack() as opened:
        connections = [opened.enter_context(connect(caller.address)) for _ in range(150)]
        for connection in connections:
            connection.sendall(request_of(body))
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 200"}
        assert caller.metric("in_flight") == 150
