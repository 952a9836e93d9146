from array import array

import pytest
from grpc import StatusCode

from kvatlas_core.fleet.node import State
from kvatlas_core.fleet.request import Request
from kvatlas_core.keys import fold
from kvatlas_core.placement.policy import DefaultPolicy
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_proto.v1.uplink_pb2 import NodeUpdate
from kvatlas_server.config import Limits
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.uplink import SILENT_AFTER_S, AgentStream, Uplink

INFO = {"groups": [{"stride": 1}], "version": "v1"}


def keys(*bounds):
    return array("Q", range(*bounds)).tobytes()


class Agent:
    def __init__(self, uplink, node="n", agent_id=1, epoch=1):
        self.uplink, self.node, self.agent_id, self.epoch = uplink, node, agent_id, epoch
        self.replies = []
        self.source = AgentStream("an agent", self.replies.append)

    def send(self, now=0.0, **update):
        """The reply, if there is one."""
        self.replies.clear()
        self.uplink.receive(
            self.source, NodeUpdate(node=self.node, epoch=self.epoch, **update), now
        )
        return self.replies[-1] if self.replies else None

    def hello(self, sequence=0):
        hello = {"model": "m", "agent_id": self.agent_id, "info": INFO, "sequence": sequence}
        return self.send(hello=hello)

    def chunk(self, added, first=True, last=True):
        changes = [{"added": added}]
        return self.send(snapshot={"first": first, "last": last, "changes": changes, "info": INFO})

    def delta(self, sequence, **change):
        return self.send(delta={"sequence": sequence, "changes": [change]})

    def join(self, held=None):
        self.hello()
        self.chunk(held or keys(1, 5))
        return self

    @property
    def grains(self):
        fleet = self.uplink._pools["m"].fleet
        return fleet.match(Request(keys(1, 9), 129)).reach(fleet.nodes[self.node].slot)[-1]

    @property
    def state(self):
        return self.uplink._pools["m"].fleet.nodes[self.node].health.describe()[0]


def refused(reply, code, cause):
    return reply.refusal.code == code.value[0] and cause in reply.refusal.message


def registry(revision=2, **rules):
    return View(registry={"id": 7, "revision": revision, "pools": {"m": rules}})


@pytest.fixture
def uplink():
    return Uplink(Pools(), registry(1), Limits())


def test_snapshot_counts_only_once_it_is_whole(uplink):
    agent = Agent(uplink)
    assert not agent.hello().resume.HasField("sequence")
    agent.chunk(keys(1, 3), last=False)
    assert (agent.grains, agent.state) == (0, State.SYNCING)
    agent.chunk(keys(3, 5), first=False)
    assert (agent.grains, agent.state) == (4, State.READY)


def test_agent_resumes_by_sequence_and_counts_once_caught_up(uplink):
    agent = Agent(uplink).join()
    agent.delta(1, added=keys(5, 7))
    uplink.disconnect(agent.source)
    again = Agent(uplink)
    assert again.hello(sequence=2).resume.sequence == 1
    assert again.grains == 0
    again.delta(2, removed=keys(6, 7))
    assert again.grains == 5


def test_repeated_delta_is_ignored_and_a_gap_is_asked_for(uplink):
    agent = Agent(uplink).join()
    agent.delta(1, added=keys(5, 6))
    agent.delta(2, removed=keys(5, 6))
    assert agent.delta(1, added=keys(5, 6)) is None
    assert agent.grains == 4
    assert agent.delta(4, added=keys(5, 9)).resume.sequence == 2
    assert agent.grains == 0


def test_wrong_digest_hides_the_node_and_asks_for_a_snapshot(uplink):
    agent = Agent(uplink).join()
    assert agent.send(heartbeat={"digest": fold(keys(1, 5))}) is None
    reply = agent.send(heartbeat={"digest": fold(keys(1, 4))})
    assert reply.HasField("resume")
    assert not reply.resume.HasField("sequence")
    assert agent.grains == 0


def test_later_epoch_fences_the_earlier(uplink):
    old = Agent(uplink, epoch=1).join()
    new = Agent(uplink, epoch=2).join(keys(1, 3))
    old.delta(1, added=keys(3, 9))
    assert new.grains == 2
    assert refused(old.hello(), StatusCode.FAILED_PRECONDITION, "later start")
    assert new.grains == 2


def test_second_agent_is_refused_until_the_first_is_gone(uplink):
    first = Agent(uplink, agent_id=1, epoch=9).join()
    second = Agent(uplink, agent_id=2, epoch=3)
    assert refused(second.hello(), StatusCode.ALREADY_EXISTS, "--node")
    assert first.grains == 4
    uplink.disconnect(first.source)
    assert second.hello().HasField("resume")
    assert second.grains == 0


def test_silent_node_loses_its_credit_and_is_forgotten_in_the_end(uplink):
    agent = Agent(uplink).join()
    uplink.notice_silence(SILENT_AFTER_S)
    assert (agent.grains, agent.state) == (0, State.SILENT)
    agent.send(now=10, heartbeat={})
    assert agent.grains == 4
    uplink.notice_silence(10 + Limits.forget_after_s)
    assert not uplink._pools["m"].replicas


def test_late_batch_of_a_removed_node_leaves_nothing(uplink):
    agent = Agent(uplink).join()
    uplink.apply_view(registry(removed_nodes={"n": 1}))
    assert refused(agent.replies[-1], StatusCode.FAILED_PRECONDITION, "removed")
    agent.delta(1, added=keys(5, 9))
    assert refused(agent.hello(), StatusCode.FAILED_PRECONDITION, "removed")
    assert not uplink._pools["m"].replicas
    assert Agent(uplink, epoch=2).join().grains == 4


def test_moved_node_gets_no_credit_before_its_agent_has_applied_the_move(uplink):
    agent = Agent(uplink).join()
    uplink.apply_view(registry(moves={"n": {"version": "v2", "revision": 2, "agent_id": 1}}))
    agent.delta(1, added=keys(5, 9))
    assert (agent.grains, agent.state) == (0, State.STALE)
    info = INFO | {"version": "v2", "applied": {"registry_id": 7, "revision": 2}}
    agent.send(delta={"sequence": 2, "clear": True, "info": info})
    assert (agent.grains, agent.state) == (0, State.READY)


@pytest.mark.parametrize(
    "update",
    [
        {"delta": {"sequence": 1, "changes": [{"added": b"torn"}]}},
        {"delta": {"sequence": 1, "changes": [{"group": 64}]}},
        {"delta": {"sequence": 1, "info": {"groups": [{"stride": 0}]}}},
        {"hello": {"model": ""}},
    ],
)
def test_malformed_update_costs_no_other_node(uplink, update):
    good, bad = Agent(uplink, "good").join(), Agent(uplink, "bad").join()
    assert bad.send(**update).refusal.code == StatusCode.INVALID_ARGUMENT.value[0]
    assert list(uplink._pools["m"].replicas) == ["good"]
    assert good.grains == 4


def test_limits_refuse_the_node_that_passes_them():
    uplink = Uplink(Pools(), View(), Limits(nodes=2, keys_per_node=100))
    small, big = Agent(uplink, "small").join(), Agent(uplink, "big").join()
    assert refused(Agent(uplink, "third").hello(), StatusCode.RESOURCE_EXHAUSTED, "--max-nodes")
    assert refused(big.delta(1, added=keys(200)), StatusCode.RESOURCE_EXHAUSTED, "100 keys")
    assert small.grains == 4


def test_largest_node_goes_when_memory_runs_out():
    uplink = Uplink(Pools(), View(), Limits(index_bytes=1 << 20))
    big, small = Agent(uplink, "big").join(keys(100_000)), Agent(uplink, "small").join()
    uplink.limit_memory()
    assert refused(big.replies[-1], StatusCode.RESOURCE_EXHAUSTED, "--max-index-mib")
    assert small.grains == 4


def test_only_a_heartbeat_that_changes_nothing_is_skipped_and_it_still_counts_as_heard(uplink):
    agent = Agent(uplink).join()
    replica = uplink._pools["m"].replicas["n"]

    def skipped(now, **fields):
        update = NodeUpdate(node="n", epoch=1, heartbeat=fields)
        if not (repeat := uplink.skip_repeat(agent.source, update, now)):
            uplink.receive(agent.source, update, now)
        return repeat

    assert [skipped(1), skipped(2), skipped(3, down_reason="dead")] == [False, True, False]
    assert agent.state is State.DOWN
    assert [skipped(4), skipped(9)] == [False, True]
    uplink.notice_silence(10)
    assert agent.state is State.READY
    replica.node.load.book(100, b"", 16)
    replica.node.load.release(100, b"", 16)
    assert [skipped(now) for now in (10, 11, 12, 13, 60)] == [False, False, False, True, False]


def test_a_heartbeat_tells_each_change_of_health_and_ends_a_silence(uplink):
    agent = Agent(uplink).join()
    for fields, state in [
        ({"incomplete_reason": "warm"}, State.INCOMPLETE),
        ({"incomplete_reason": "warm", "down_reason": "x" * 5_000}, State.DOWN),
        ({}, State.READY),
    ]:
        agent.send(heartbeat=fields)
        assert agent.state is state
        uplink.notice_silence(SILENT_AFTER_S)
        assert agent.state is State.SILENT
        agent.send(heartbeat=fields)
        assert agent.state is state


def test_two_names_of_one_discovered_engine_count_once():
    uplink, replies = Uplink(Pools(DefaultPolicy, 100), View(), Limits()), []
    for name, address in (("a", "http://10.0.0.1:1"), ("b", "http://10.0.0.1:1"), ("c", "")):
        hello = {"model": "m", "discovered": True, "address": address}
        hello["info"] = INFO | {"endpoint": f"http://{name}:1"}
        replies.append(Agent(uplink, name).send(hello=hello).refusal.message)
    assert replies == ["", "its engine is already known as node 'a'", ""]
