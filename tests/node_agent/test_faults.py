"""Engine, mirror, uplink and the server's replicas joined in memory, under seeded faults."""

import logging
import random
from collections import Counter, deque

import pytest

from kvatlas_agent.engine.ranks import Ranks
from kvatlas_agent.uplink.sender import UplinkSender
from kvatlas_core.index.planes import Tier
from kvatlas_proto.v1.registry_pb2 import Registry, View
from kvatlas_proto.v1.uplink_pb2 import SyncResponse
from kvatlas_server.config import Limits
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.uplink import AgentStream, Uplink
from tests.node_agent.rig import frames, keys_of, new_node
from tests.support.publisher import CLEARED, payload, removed, stored

VIEW = View(registry=Registry(id=1, revision=1))


class Engine:
    """A cache of prompt prefixes. A block is a tuple of words, each of which fills 16 tokens."""

    def __init__(self, rng, buffer):
        self.rng = rng
        self.hash_seed = rng.choice([0, rng.random()])
        self.gpu, self.cpu = Counter(), set()
        self.buffer = deque(maxlen=buffer)
        self.sequence = -1

    def hashes(self, blocks):
        return [hash((self.hash_seed, block)) for block in blocks]

    def step(self):
        action = self.rng.choices(
            [self.serve, self.evict, self.offload, self.clear], [9, 6, 3, 0.3]
        )
        return self.publish(*action[0]())

    def publish(self, *events):
        self.sequence += 1
        self.buffer.append(frames(self.sequence, payload(*events, moment=self.rng.random())))
        return self.buffer[-1]

    def serve(self):
        words = tuple(self.rng.choices(range(3), k=self.rng.randint(1, 5)))
        blocks = [words[: end + 1] for end in range(len(words))]
        hit = next((i for i, block in enumerate(blocks) if not self.gpu[block]), len(blocks))
        if hit and self.rng.random() < 0.2:
            yield self.store(blocks[:hit])  # announced again, and no copy
        if hit == len(blocks) > 1:
            hit -= 1  # the last block is computed again, and is a copy
        if blocks[hit:]:
            self.gpu.update(blocks[hit:])
            yield self.store(blocks[hit:])

    def store(self, blocks):
        parent = self.hashes([blocks[0][:-1]])[0] if len(blocks[0]) > 1 else None
        return stored(self.hashes(blocks), tokens_of(block[-1] for block in blocks), parent)

    def evict(self):
        for _ in range(3):
            held = sorted(+self.gpu)
            if leaves := [b for b in held if not any(other[:-1] == b for other in held)]:
                block = self.rng.choice(leaves)
                self.gpu[block] -= 1
                yield removed(self.hashes([block]))

    def offload(self):
        for block in self.rng.sample(sorted(self.cpu), len(self.cpu) // 3):
            self.cpu.remove(block)
            yield removed(self.hashes([block]), medium="CPU")
        fresh = sorted(set(+self.gpu) - self.cpu)[:3]
        self.cpu.update(fresh)
        yield stored(self.hashes(fresh), [], block_size=0, medium="CPU")

    def clear(self):
        self.gpu.clear()
        self.cpu.clear()
        yield CLEARED


def tokens_of(words):
    return [word for word in words for _ in range(16)]


class World:
    """If `covered`, replay holds every batch and answers whenever it is asked."""

    def __init__(self, seed, name="n", **spec):
        self.rng = rng = random.Random(seed)
        self.name, self.spec = name, spec
        self.covered = seed % 2 == 0
        self.has_replay = self.covered or rng.random() < 0.7
        self.buffer = None if self.covered else rng.choice([1, 4, 30])
        self.now, self.epoch, self.disk = 0.0, 0, []
        self.engine = self.new_engine()
        self.sender = UplinkSender("server")
        self.restart_server()
        self.restart_agent()

    def new_engine(self):
        return Engine(self.rng, self.buffer)

    def actions(self):
        return {
            self.engine_step: 20, self.deliver_event: 20, self.replay_step: 20, self.flush: 10,
            self.uplink_step: 12, self.lose_event: 3, self.repeat_event: 2, self.upset_replay: 2,
            self.upset_uplink: 2, self.break_socket: 1, self.reopen_uplink: 1,
            self.restart_engine: 0.7, self.restart_agent: 1, self.restart_server: 0.7,
        }  # fmt: skip

    def run(self, steps=150):
        weights = self.actions()
        for action in self.rng.choices(list(weights), list(weights.values()), k=steps):
            self.now += 0.05
            action()

    def settle(self):
        if not self.has_replay:
            self.events.append(self.engine.publish())  # nothing else shows a lost last batch
        while self.events:
            self.deliver_event()
        self.replay_fully()
        self.flush()
        for _ in range(6):
            self.now += 1
            self.uplink_step()
            while self.requests or self.responses:
                self.uplink_step()

    def replay_fully(self):
        for _ in range(2):
            self.replay_step()
            while self.replies is not None or self.node.sequencer.repairing:
                self.replay_step()

    def engine_step(self):
        self.events.append(self.engine.step())

    def deliver_event(self):
        if self.events:
            self.ranks.receive(self.events.popleft())

    def lose_event(self):
        if self.events:
            del self.events[self.rng.randrange(len(self.events))]

    def repeat_event(self):
        if self.events:
            self.events.insert(self.rng.randint(1, len(self.events)), self.events[0])

    def replay_step(self):
        if not self.has_replay:
            return
        if self.replies is None:
            start = self.node.sequencer.ask().to_bytes(8, "big")
            self.replies = deque(reply for reply in self.engine.buffer if reply[1] >= start)
            return
        for _ in range(4):
            if not self.replies:
                self.ranks.replay_ended(self.node)
            if not self.replies or not self.ranks.replayed(self.node, self.replies.popleft()):
                self.replies = None
                return

    def upset_replay(self):
        if self.covered or self.replies is None:
            return
        if len(self.replies) > 1 and self.rng.random() < 0.5:
            del self.replies[self.rng.randrange(len(self.replies) - 1)]
        else:
            self.replies = None
            self.node.sequencer.replay_ended(whole=False)

    def flush(self):
        self.node.publish()
        if saved := self.node.save():
            self.disk = [saved.entries] if saved.replaces else [*self.disk, saved.entries]

    def uplink_step(self):
        if (request := self.sender.next_request(self.now)) is not None:
            self.requests.extend(request.updates)
        for _ in range(min(self.rng.randint(1, 3), len(self.requests))):
            self.uplink.receive(self.source, self.requests.popleft(), self.now)
        if self.responses and self.rng.random() < 0.7:
            self.sender.receive(SyncResponse(replies=[self.responses.popleft()]), self.now)

    def upset_uplink(self):
        """gRPC neither drops nor repeats, but a bug could; the sequence and the digest tell."""
        if self.requests and self.rng.random() < 0.5:
            self.requests.append(self.requests[0])
        elif self.requests and not self.requests[0].HasField("hello"):
            self.requests.popleft()

    def break_socket(self):
        self.events = deque()
        self.ranks.disconnected()

    def reopen_uplink(self):
        if self.source:
            self.uplink.disconnect(self.source)
        self.requests, self.responses = deque(), deque()
        self.source = AgentStream("agent", self.responses.append)
        self.sender.reopened()

    def restart_engine(self):
        self.engine = self.new_engine()
        self.break_socket()

    def restart_agent(self):
        self.epoch += 1
        if self.rng.random() < 0.3:
            self.disk = self.disk[: self.rng.randint(0, len(self.disk))]
        saved = [entry for write in self.disk for entry in write]
        self.node = new_node(
            self.name, saved, epoch=self.epoch, has_replay=self.has_replay, **self.spec
        )
        self.node.obey(VIEW.registry)
        self.ranks, self.events, self.replies = Ranks(self.node), deque(), None
        self.sender = UplinkSender("server")
        self.sender.serve({self.node: True})
        self.reopen_uplink()

    def restart_server(self):
        self.pools = Pools()
        self.uplink, self.source = Uplink(self.pools, VIEW, Limits()), None
        self.reopen_uplink()


def check(seed):
    """Returns how many blocks the server credits, and how many the engine holds."""
    world = World(seed)
    world.run()
    world.settle()
    engine, pool = world.engine, world.pools["m"]
    replica = pool.replicas["n"]
    assert replica.node.health.synced, seed
    assert replica.engine_sequence == (engine.sequence if engine.sequence >= 0 else None), seed

    def credited(block, tier):
        key = keys_of(tokens_of(block))[-8:]
        return pool.fleet.index.match(key, 1).reach(replica.node.slot)[tier]

    counts = {tier: count for tier, _, count, _ in pool.fleet.index.planes(replica.node.slot)}
    on_gpu = {block for block in +engine.gpu if credited(block, Tier.GPU)}
    assert counts.get(Tier.GPU, 0) == len(on_gpu), f"{seed} claims a block that the GPU lacks"
    on_cpu = {keys_of(tokens_of(block))[-8:] for block in engine.cpu}
    claims = b"".join(c.added for c in world.node.mirror.published() if c.tier == Tier.CPU)
    assert {claims[i : i + 8] for i in range(0, len(claims), 8)} <= on_cpu, seed
    assert pool.fleet.digest(replica.node) == world.node.digest, seed

    claimed, held = sum(counts.values()), len(+engine.gpu) + len(engine.cpu)
    if world.covered:
        assert not replica.incomplete_reason, seed
    if not replica.incomplete_reason:
        assert claimed == held, f"{seed} is not exact"
    return claimed, held


@pytest.mark.parametrize(
    "schedules", [200, pytest.param(10_000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
def test_faults_never_leave_a_false_claim_and_replay_leaves_no_loss(schedules, caplog):
    caplog.set_level(logging.ERROR)
    lossy = [check(seed) for seed in range(schedules)][1::2]
    # The faults must bite, and yet claiming nothing must not pass.
    assert any(claimed < held for claimed, held in lossy)
    assert sum(claimed for claimed, _ in lossy) > 0.4 * sum(held for _, held in lossy)
