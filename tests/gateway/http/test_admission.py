"""A pool with admission, behind the gateway. A booking of ours keeps its one node busy."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from kvatlas_proto.v1.admin_pb2 import ConfigurePoolRequest, GetPoolSettingsRequest
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from kvatlas_proto.v1.status_pb2 import StatusRequest
from kvatlas_proto.v1.status_pb2_grpc import StatusStub
from tests.gateway.rig import SECRET, Gateway, new_text, seen_by, user
from tests.support.cluster import call
from tests.support.engines import Fleet
from tests.support.processes import Processes, wait_until

PLAIN, TRUSTED = "p" * 20, "t" * 20


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with (
        Processes(tmp_path_factory.mktemp("fleet")) as processes,
        Fleet(processes, 1, secret=SECRET, aliases=("latest",)) as started,
    ):
        fair = ConfigurePoolRequest(model="sim", settings={"admission": "fair"})
        call(started.server, AdminStub, "ConfigurePool", fair)
        started.keys = processes.folder / "keys"
        started.keys.write_text(f"plain {PLAIN}\ntrusted {TRUSTED} priority=-1\n")
        yield started


@pytest.fixture
def blocker(fleet):
    placement = fleet.client.place("sim", [7] * 30_000, lease_s=600)
    yield placement
    placement.cancel()


def wait_for_held(fleet, count):
    def held():
        return call(fleet.server, StatusStub, "GetStatus", StatusRequest()).pools[0].queue.held

    wait_until(lambda: held() == count)


def test_held_requests_go_by_the_priority_that_their_keys_allow(fleet, blocker):
    asked = [(PLAIN, "5"), (PLAIN, "-9"), (TRUSTED, "-9")]
    texts = [new_text(20_000) for _ in asked]
    settings = {"api_keys_file": fleet.keys, "max_wait_s": 600, "engine_timeout_s": 30}
    with Gateway(fleet, **settings) as gateway, ThreadPoolExecutor(3) as threads:
        replies = []
        for text, (key, priority) in zip(texts, asked, strict=True):
            replies.append(
                threads.submit(gateway.chat, text, key, {"X-Kvatlas-Priority": priority})
            )
            wait_for_held(fleet, len(replies))
        blocker.cancel()
        assert all("wait;dur=" in reply.result()[0]["server-timing"] for reply in replies)
        assert 0 < gateway.metric("wait_seconds_sum") < gateway.metric("request_seconds_sum")
    ran = [seen.body["messages"][0]["content"] for seen in fleet.engines[0].completions[-3:]]
    assert list(map(texts.index, ran)) == [2, 1, 0]


def test_a_served_name_stands_for_its_pool_in_settings(fleet):
    change = ConfigurePoolRequest(model="latest", settings={"max_share": 0.9})
    assert call(fleet.server, AdminStub, "ConfigurePool", change).nodes
    for model in ("sim", "latest"):
        shown = call(
            fleet.server, AdminStub, "GetPoolSettings", GetPoolSettingsRequest(model=model)
        )
        assert (shown.admission, shown.max_share) == ("fair", 0.9)


def test_a_caller_that_hangs_up_leaves_the_queue(fleet, blocker):
    text = new_text()
    with Gateway(fleet, max_wait_s=600) as gateway:
        with contextlib.closing(http.client.HTTPConnection(gateway.address)) as connection:
            body = json.dumps({"model": "sim", "messages": user(text)})
            connection.request("POST", "/v1/chat/completions", body)
            wait_for_held(fleet, 1)
        wait_for_held(fleet, 0)
        assert gateway.metric("requests_total", status="499") == 1
    assert not seen_by(fleet, text)


def test_a_request_that_cannot_be_served_in_time_gets_429(fleet, blocker):
    with (
        Gateway(fleet, max_wait_s=0.05) as gateway,
        pytest.raises(anthropic.RateLimitError) as busy,
    ):
        gateway.anthropic().messages.create(model="sim", max_tokens=1, messages=user(new_text()))
    assert int(busy.value.response.headers["retry-after"]) >= 1
    assert busy.value.body["error"]["type"] == "rate_limit_error"


def test_a_request_waits_while_the_only_engine_restarts(processes):
    with Fleet(processes, 1) as fleet, Gateway(fleet) as gateway, ThreadPoolExecutor(1) as threads:
        fleet.engines[0].stop()
        wait_until(lambda: fleet.client.nodes()[0].state == "down")
        reply = threads.submit(gateway.chat, "Anyone there?")
        wait_for_held(fleet, 1)
        fleet.engines[0].start()
        assert reply.result(60)[1].choices[0].message.content


def test_a_request_goes_only_to_engines_that_have_room_for_its_reply(processes):
    with Fleet(processes, 1, max_model_len=256) as fleet:
        roomy = fleet.add_engine(max_model_len=4_096)
        with Gateway(fleet) as gateway:
            for field in ("max_tokens", "max_completion_tokens") * 4:
                gateway.chat(new_text(), **{field: 200})
        assert len(roomy.completions) == 8
