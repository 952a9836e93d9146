"""Keeps one node's keys in the index equal to its agent's mirror.

A Resume that is returned here must be sent to the agent.
"""

import logging
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any

from kvatlas_core.fleet.node import Health, NodeInfo, State
from kvatlas_core.placement.filters import barred
from kvatlas_core.pool import Pool
from kvatlas_proto.v1 import uplink_pb2 as pb
from kvatlas_proto.v1.types_pb2 import Load, NodeStatus
from kvatlas_server.convert import MAX_NAME, read_info, read_load

log = logging.getLogger(__name__)


class Keys(Enum):
    """How far a replica's keys can be trusted. A Hello or a wrong digest starts over."""

    ELSEWHERE = auto()  # another server holds the keys; only load and health come here
    ASKED_FOR = auto()  # -> LOADING with a snapshot's first chunk
    LOADING = auto()  # no query sees them yet; -> BEHIND or SYNCED with the last chunk
    BEHIND = auto()  # deltas apply, but earn no credit; -> SYNCED with the newest one
    SYNCED = auto()  # -> BEHIND when a delta is missed


class Replica:
    """The server's copy of one node. `changed` is called when its info or health may change."""

    def __init__(
        self, model: str, pool: Pool, node_id: str, changed: Callable[["Replica"], None]
    ) -> None:
        self.model = model
        self.node = pool.fleet.add(node_id, NodeInfo(), Health(synced=False))
        self.agent_id = self.epoch = 0
        self.is_discovered, self.address = False, ""
        self.keys = Keys.ASKED_FOR
        self.sequence = 0  # of the keys in the index, or of the snapshot that is loading
        self.engine_sequence: int | None = None
        self.info = pb.NodeInfo()
        self.down_reason = self.incomplete_reason = ""  # these four are as in its last heartbeat
        self.orphan_blocks, self.wants_hints = 0, False
        self.heard_at, self.silent = 0.0, False
        self.send: Callable[[pb.NodeReply], None] | None = None  # while its agent is connected
        # An idle node's last heartbeat, and until when an identical one may be skipped.
        self.last_beat, self.repeats_until = b"", 0.0
        self._newest = 0  # the latest sequence that the agent is known to have
        self._read_info: dict[int, NodeInfo] = {}  # by registry id
        self._pool, self._changed = pool, changed
        self._listing = NodeStatus()
        self._listed: object = None  # what `_listing` was made from
        self._capacity_tokens = 0

    @property
    def takes_deltas(self) -> bool:
        return self.keys is Keys.SYNCED or self.keys is Keys.BEHIND

    def read_info(self, registry_id: int) -> NodeInfo:
        """The node's info as the core's object. It is cached, since it may list many adapters."""
        if registry_id not in self._read_info:
            self._read_info = {registry_id: read_info(self.info, registry_id)}
        return self._read_info[registry_id]

    def listing(self) -> NodeStatus:
        """What routers must know of the node. It is the same object until any of that changes."""
        info, health = self.node.info, self.node.health
        serving = self._pool.fleet.serves(self.node, "")
        if self._listed != (info, health, serving, self._capacity_tokens):
            self._listed = info, health, serving, self._capacity_tokens
            state, reason = health.describe()
            listing = NodeStatus(
                node=self.node.id,
                model=self.model,
                state=f"NODE_STATE_{state.name}",
                reason=reason,
                endpoint=info.endpoint,
                dp_rank=info.dp_rank,
                role=self.info.role,
                zone=info.zone,
                version=info.version,
                serving=serving,
                adapters=self.info.adapters,
                adapters_known=info.adapters is not None,
                also_barred=state is State.SILENT and bool(barred(health)),
                also_ejected=state is State.SILENT and bool(health.ejected),
                engine=self.info.engine,
                load=Load(capacity_tokens=self._capacity_tokens) if self._capacity_tokens else None,
            )
            if listing != self._listing:
                self._listing = listing
        return self._listing

    def tell(self, **reply: Any) -> None:
        if self.send:
            self.send(pb.NodeReply(node=self.node.id, epoch=self.epoch, **reply))

    def greet(self, hello: pb.Hello, epoch: int, now: float) -> pb.Resume:
        self.repeats_until = 0.0
        same = (self.agent_id, self.epoch) == (hello.agent_id, epoch) and not hello.without_keys
        self.agent_id, self.epoch, self._newest = hello.agent_id, epoch, hello.sequence
        self.heard_at, self.silent, self.is_discovered = now, False, hello.discovered
        self.address = hello.address[:MAX_NAME]
        if same and self.takes_deltas and self.sequence <= hello.sequence:
            self._enter(self._caught_up())
            return pb.Resume(sequence=self.sequence)
        self._take_info(hello.info)
        return self._start_over(Keys.ELSEWHERE if hello.without_keys else Keys.ASKED_FOR)

    def apply_delta(self, delta: pb.Delta, now: float) -> pb.Resume | None:
        if not self.takes_deltas or delta.sequence <= self.sequence:
            return None
        if delta.sequence > self.sequence + 1:
            return self._fall_behind(delta.sequence) if self.keys is Keys.SYNCED else None
        if delta.clear:
            self._pool.fleet.clear(self.node)
        self._follow_info(delta)
        self._change_keys(delta.changes)
        self._pool.stored(self.node, now)
        self._advance(delta)
        return None

    def apply_chunk(self, chunk: pb.SnapshotChunk) -> None:
        if self.keys is Keys.ELSEWHERE:
            raise ValueError("a snapshot came after a Hello without keys")
        if chunk.first:
            self._start_over(Keys.LOADING)
            self.sequence = chunk.sequence
        if self.keys is Keys.LOADING and self.sequence == chunk.sequence:
            self._follow_info(chunk)
            self._change_keys(chunk.changes)
            if chunk.last:
                self._advance(chunk)

    def apply_heartbeat(self, heartbeat: pb.Heartbeat, now: float) -> pb.Resume | None:
        node, load = self.node, read_load(heartbeat.load) if heartbeat.HasField("load") else None
        self._pool.scraped(node, load, now)
        if load and load.capacity_tokens != self._capacity_tokens:
            self._capacity_tokens = load.capacity_tokens
            self._pool.fleet.forget_derived("listing")
        down: str = heartbeat.down_reason
        incomplete: str = heartbeat.incomplete_reason
        changed = self.silent or down != self.down_reason or incomplete != self.incomplete_reason
        self.heard_at, self.silent = now, False
        self.down_reason, self.incomplete_reason = down[:MAX_NAME], incomplete[:MAX_NAME]
        self.orphan_blocks, self.wants_hints = heartbeat.orphan_blocks, heartbeat.wants_hints
        if self.keys is Keys.ELSEWHERE:
            node.sequence = heartbeat.sequence
            if heartbeat.HasField("info"):
                self._take_info(heartbeat.info)
                changed = True
        if changed:
            self._changed(self)
        if self.keys is Keys.ELSEWHERE or not heartbeat.HasField("digest"):
            return None
        if not self.takes_deltas:
            return pb.Resume()
        if heartbeat.sequence > self.sequence:
            return self._fall_behind(heartbeat.sequence)
        if heartbeat.sequence < self.sequence or heartbeat.digest == self._pool.fleet.digest(node):
            return None
        log.warning("the keys of node %s differ from its agent's; asking for a snapshot", node.id)
        return self._start_over(Keys.ASKED_FOR)

    def _take_info(self, info: pb.NodeInfo) -> None:
        self.info.CopyFrom(info)
        self._read_info, self._listed = {}, None
        self._pool.fleet.forget_derived("listing")  # which shows more of it than the fleet knows

    def _enter(self, keys: Keys) -> None:
        self.keys = keys
        self._changed(self)

    def _caught_up(self) -> Keys:
        return Keys.SYNCED if self.sequence >= self._newest else Keys.BEHIND

    def _start_over(self, keys: Keys) -> pb.Resume:
        self.engine_sequence = None
        self._enter(keys)
        self._pool.fleet.clear(self.node)
        return pb.Resume()

    def _fall_behind(self, newest: int) -> pb.Resume:
        """The missing deltas may hold removals, so the node gets no credit until they are in."""
        self._newest = newest
        self._enter(Keys.BEHIND)
        return pb.Resume(sequence=self.sequence)

    def _change_keys(self, changes: Iterable[pb.KeyChange]) -> None:
        change_keys = self._pool.fleet.change_keys
        for change in changes:
            change_keys(self.node, change.tier, change.group, change.removed, change.added)

    def _follow_info(self, update: pb.Delta | pb.SnapshotChunk) -> None:
        """Apply an update's info. This comes before its keys, since it names their shared store."""
        if update.HasField("info"):
            self._take_info(update.info)
            self._changed(self)

    def _advance(self, update: pb.Delta | pb.SnapshotChunk) -> None:
        self.sequence = self.node.sequence = update.sequence
        known = update.HasField("engine_sequence")
        self.engine_sequence = update.engine_sequence if known else None
        if self._caught_up() is not self.keys:
            self._enter(self._caught_up())
