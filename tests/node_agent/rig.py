"""A node without sockets, and a plain reading of the deltas that it publishes."""

from collections import defaultdict

from kvatlas_agent.engine.ranks import Ranks
from kvatlas_agent.node import AgentNode, NodeSpec
from kvatlas_core.index.planes import Tier, plane_digest
from kvatlas_core.keys import GRAIN, chain_keys, fold, pack_tokens, root_seed
from kvatlas_proto.v1.uplink_pb2 import SyncRequest
from tests.support.publisher import payload, stored

AGENT_ID = 7


def prompt(blocks, start=0, size=16):
    return list(range(start, start + blocks * size))


def chain(first, last, start=0, size=16, **fields):
    """The store of blocks `first` to `last` of `prompt(last, start)`, counting from 1."""
    hashes = range(start + first, start + last + 1)
    parent = start + first - 1 if first > 1 else None
    return stored(hashes, prompt(last, start, size)[(first - 1) * size :], parent, size, **fields)


def keys_of(tokens, lora=None, salt=None, media=(), secret=b""):
    return chain_keys(pack_tokens(tokens), root_seed(lora, salt, secret), media)


def split(keys):
    return list(memoryview(keys).cast("Q"))


def frames(sequence, batch):
    return [b"", sequence.to_bytes(8, "big"), batch]


def new_node(name="n", saved=None, **spec):
    spec = {"model": "m", "agent_id": AGENT_ID, "epoch": 1} | spec
    return AgentNode(NodeSpec(name=name, **spec), saved)


class Reader:
    """What a server would hold of a node. It insists that deltas are true set changes."""

    def __init__(self, node):
        self.node = node
        self.planes = defaultdict(set)
        self.engine_sequence = None
        self._read = 0

    def catch_up(self):
        self.node.publish()
        for entry in self.node.log.after(self._read):
            delta = SyncRequest.FromString(entry).updates[0].delta
            self._read += 1
            assert delta.sequence == self._read
            if delta.clear:
                self.planes.clear()
            if delta.HasField("info"):
                self.info = delta.info
            for change in delta.changes:
                plane = self.planes[change.tier, change.group]
                assert plane.issuperset(split(change.removed))
                plane.difference_update(split(change.removed))
                assert plane.isdisjoint(split(change.added))
                plane.update(split(change.added))
            has_sequence = delta.HasField("engine_sequence")
            self.engine_sequence = delta.engine_sequence if has_sequence else None
        digest = 0
        for (tier, group), keys in self.planes.items():
            folded = fold(b"".join(key.to_bytes(8, "little") for key in keys))
            digest ^= plane_digest(tier, group, folded)
        assert digest == self.node.digest
        return self

    @property
    def claims(self):
        return sum(map(len, self.catch_up().planes.values()))

    def cached(self, tokens, tier=Tier.GPU, **namespace):
        """The longest prefix, in tokens, that every group can serve from tiers up to `tier`."""
        groups, keys = self.catch_up().info.groups, split(keys_of(tokens, **namespace))

        def serves(group, end):
            stride, window = groups[group].stride, groups[group].window
            needed = keys[stride - 1 : end : stride][-window:]
            planes = [self.planes[level, group] for level in range(tier + 1)]
            return end % stride == 0 and all(any(k in p for p in planes) for k in needed)

        ends = range(len(keys) if groups else 0, 0, -1)
        return GRAIN * next((e for e in ends if all(serves(g, e) for g in range(len(groups)))), 0)


class Rig(Reader):
    def __init__(self, saved=None, **spec):
        super().__init__(new_node(saved=saved, **spec))
        self.ranks = Ranks(self.node)
        self.sequence = -1
        self.history = {}
        self.entries = list(saved or [])

    def send(self, *events, sequence=None, lost=False):
        self.sequence = self.sequence + 1 if sequence is None else sequence
        self.history[self.sequence] = payload(*events)
        if not lost:
            self.ranks.receive(frames(self.sequence, self.history[self.sequence]))
        return self.catch_up()

    def next_frames(self, *events):
        self.sequence += 1
        return frames(self.sequence, payload(*events))

    def replay(self, without=()):
        """Answer one request from the history."""
        start = self.node.sequencer.ask()
        for sequence, batch in sorted(self.history.items()):
            wanted = sequence >= start and sequence not in without
            if wanted and not self.ranks.replayed(self.node, frames(sequence, batch)):
                return
        self.ranks.replay_ended(self.node)

    def save(self):
        if saved := self.node.save():
            self.entries = saved.entries if saved.replaces else self.entries + saved.entries
        return self.entries

    def restarted(self, **spec):
        """Another agent process on the same store, beside the same engine."""
        successor = Rig(self.save(), **{"has_replay": self.node.spec.has_replay} | spec)
        successor.sequence, successor.history = self.sequence, self.history
        return successor


def rig_with_replay(**spec):
    rig = Rig(has_replay=True, **spec)
    rig.replay()
    return rig
