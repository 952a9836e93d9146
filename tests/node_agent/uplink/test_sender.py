import pytest
from grpc import StatusCode

from kvatlas import SetupError
from kvatlas_agent.uplink.sender import UplinkSender
from kvatlas_proto.v1.types_pb2 import Error
from kvatlas_proto.v1.uplink_pb2 import NodeReply, Resume, SyncResponse
from tests.node_agent.rig import Rig, chain


@pytest.fixture
def rig():
    return Rig().send(chain(1, 2))


@pytest.fixture
def sender(rig):
    sender = UplinkSender("server")
    sender.serve({rig.node: True})
    assert kinds(sender) == ["hello"]
    return sender


def kinds(sender, now=0.0):
    request = sender.next_request(now)
    return [update.WhichOneof("update") for update in request.updates] if request else []


def reply(sender, now=0.0, **fields):
    sender.receive(SyncResponse(replies=[NodeReply(node="n", epoch=1, **fields)]), now)


def refuse(sender, status, now=0.0):
    reply(sender, now, refusal=Error(code=status.value[0], message="the server's words"))


def test_nothing_follows_hello_until_the_server_says_what_it_has(rig, sender):
    rig.send(chain(3, 3))
    assert kinds(sender, now=5) == []
    reply(sender, resume=Resume(sequence=rig.node.log.sequence - 1))
    assert kinds(sender) == ["delta", "heartbeat"]


@pytest.mark.parametrize("resume", [Resume(), Resume(sequence=99)])
def test_a_server_that_cannot_resume_gets_a_snapshot(sender, resume):
    reply(sender, resume=resume)
    assert kinds(sender) == ["snapshot", "heartbeat"]


def test_heartbeats_go_each_second_and_at_once_when_health_changes(rig, sender):
    reply(sender, resume=Resume(sequence=rig.node.log.sequence))
    assert [kinds(sender, now) for now in (0, 0.5, 1)] == [["heartbeat"], [], ["heartbeat"]]
    rig.node.down_reason = "gone"
    heartbeat = sender.next_request(1.1).updates[0].heartbeat
    assert (heartbeat.down_reason, heartbeat.HasField("load")) == ("gone", False)


def test_a_slow_server_costs_a_snapshot_in_bounded_requests(rig, sender):
    reply(sender, resume=Resume(sequence=rig.node.log.sequence))
    for start in range(1, 20):
        rig.ranks.receive(rig.next_frames(chain(1, 16_000, start * 10**6)))
        rig.node.publish()
    requests = list(iter(lambda: sender.next_request(0), None))
    updates = [update for request in requests for update in request.updates]
    assert max(request.ByteSize() for request in requests) < 520_000
    assert sum(len(c.added) for u in updates for c in u.snapshot.changes) == 8 * (19 * 16_000 + 2)
    assert not any(u.HasField("delta") or u.heartbeat.HasField("digest") for u in updates)


def test_a_home_server_gets_heartbeats_and_info_but_no_keys(rig, sender):
    sender.serve({rig.node: False})
    assert kinds(sender) == ["hello", "heartbeat"]
    rig.node.adapters = ("a",)
    rig.send(chain(3, 3))
    (update,) = sender.next_request(0).updates
    assert update.heartbeat.info.adapters == ["a"]


def test_a_node_that_moved_away_says_goodbye(sender):
    sender.serve({})
    assert kinds(sender) == ["goodbye"]


def test_a_taken_id_is_tried_for_six_seconds_and_then_fatal(sender):
    for now in range(6):
        refuse(sender, StatusCode.ALREADY_EXISTS, now)
        assert kinds(sender, now + 1) == ["hello"]
    with pytest.raises(SetupError, match="the server's words"):
        refuse(sender, StatusCode.ALREADY_EXISTS, 6)


def test_a_removed_node_is_logged_once_and_stays_off(sender, caplog):
    refuse(sender, StatusCode.FAILED_PRECONDITION)
    sender.reopened()
    assert kinds(sender, now=100) == []
    assert len(caplog.records) == 1


@pytest.mark.parametrize("status", [StatusCode.ABORTED, StatusCode.RESOURCE_EXHAUSTED])
def test_a_passing_refusal_is_tried_again_after_a_pause(sender, status):
    refuse(sender, status)
    assert (kinds(sender), kinds(sender, now=5)) == ([], ["hello"])
