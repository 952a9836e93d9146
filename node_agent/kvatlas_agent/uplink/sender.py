"""The agent's end of the uplink to one server. uplink.proto has the rules."""

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from grpc import StatusCode

from kvatlas import SetupError
from kvatlas_agent.node import AgentNode
from kvatlas_proto.v1.types_pb2 import Error
from kvatlas_proto.v1.uplink_pb2 import (
    Candidacies,
    Duties,
    Goodbye,
    Heartbeat,
    Hello,
    NodeInfo,
    SnapshotChunk,
    SyncRequest,
    SyncResponse,
)

HEARTBEAT_S = 1.0
# How long to wait for another agent to give up a node's id, since its pod may be terminating.
CONFLICT_S = 6.0
_REQUEST_BYTES = 384 << 10  # a request may exceed this by one delta or chunk
_RETRY_S = {StatusCode.ABORTED.value[0]: 0.1, StatusCode.ALREADY_EXISTS.value[0]: 0.5}
_SLOW_RETRY_S = 5.0

_log = logging.getLogger(__name__)


class _Phase(Enum):
    OFF = auto()  # says Hello once `hello_at` has come
    GREETED = auto()  # waits for Resume
    SENDING = auto()


@dataclass
class _Feed:
    """One node on one stream."""

    node: AgentNode
    with_keys: bool
    phase: _Phase = _Phase.OFF
    hello_at: float = 0.0
    sent: int | None = None  # the last sequence number sent; None if a snapshot is due
    chunks: deque[SnapshotChunk] = field(default_factory=deque)
    health: tuple[str, str, bool] | None = None  # as last sent
    info: NodeInfo | None = None
    bookings: int | None = None  # a stopping node's open bookings, once the server has drained it


class UplinkSender:
    def __init__(self, address: str) -> None:
        self._address = address
        self._feeds: dict[str, _Feed] = {}
        self._leaving: list[AgentNode] = []
        self._heartbeat_at = 0.0
        self.has_backlog = False  # the last request had no room for all that was due
        # Only for an agent that discovers its engines.
        self.candidacies: Candidacies | None = None
        self._sent_candidacies: Candidacies | None = None
        self.duties: Duties | None = None
        # By node, the status code with which the server refuses it, and since when.
        self._refusals: dict[str, tuple[int, float]] = {}

    def serve(self, nodes: Mapping[AgentNode, bool]) -> None:
        """Set the nodes that this server gets, and whether with their keys."""
        for name, feed in list(self._feeds.items()):
            if feed.node not in nodes:
                del self._feeds[name]
                self._refusals.pop(name, None)
                if feed.phase is not _Phase.OFF and not feed.node.is_standby:
                    self._leaving.append(feed.node)
        for node, with_keys in nodes.items():
            known = self._feeds.get(node.name)
            if known is None or known.with_keys != with_keys:
                self._feeds[node.name] = _Feed(node, with_keys)

    def serves(self, node: AgentNode) -> bool:
        return node.name in self._feeds

    def bookings(self, node: AgentNode) -> int | None:
        """A stopping node's open bookings on this server, or None until it has drained the node."""
        return self._feeds[node.name].bookings

    def reopened(self) -> None:
        """Reset every node's state for a new stream, on which each must say Hello again."""
        self._feeds = {name: _Feed(f.node, f.with_keys) for name, f in self._feeds.items()}
        self._leaving.clear()
        self._sent_candidacies = self.duties = None

    def next_request(self, now: float) -> SyncRequest | None:
        """What to send now, if anything."""
        request = SyncRequest()
        for node in self._leaving:
            request.updates.add(node=node.name, epoch=node.spec.epoch, goodbye=Goodbye())
        self._leaving.clear()
        stands = self.candidacies is not None and self.candidacies != self._sent_candidacies
        if stands and self.candidacies:
            request.candidacies.CopyFrom(self.candidacies)
            self._sent_candidacies = self.candidacies
        beat = now >= self._heartbeat_at
        if beat:
            self._heartbeat_at = now + HEARTBEAT_S
        room = _REQUEST_BYTES
        for feed in list(self._feeds.values()):
            if feed.phase is _Phase.OFF and now >= feed.hello_at and not feed.node.removed:
                self._greet(feed, request)
            if feed.phase is not _Phase.SENDING:
                continue
            if feed.with_keys and room > 0 and (feed.sent != feed.node.log.sequence or feed.chunks):
                room = self._add_keys(feed, request, room)
                # Move the node to the back of the order, so that a busy one cannot starve the
                # others.
                self._feeds[feed.node.name] = self._feeds.pop(feed.node.name)
            self._add_heartbeat(feed, request, beat)
        self.has_backlog = room <= 0
        return request if request.updates or beat or stands else None

    def receive(self, response: SyncResponse, now: float) -> None:
        """Raises SetupError if another agent keeps one of our node ids."""
        if response.HasField("duties"):
            self.duties = response.duties
        for reply in response.replies:
            feed = self._feeds.get(reply.node)
            if feed is None or reply.epoch != feed.node.spec.epoch or feed.phase is _Phase.OFF:
                continue
            if reply.HasField("resume"):
                self._refusals.pop(reply.node, None)
                feed.phase, feed.health = _Phase.SENDING, None
                feed.sent = reply.resume.sequence if reply.resume.HasField("sequence") else None
                feed.chunks.clear()
            elif reply.HasField("dispute"):
                feed.node.dispute(reply.dispute, now)
            elif reply.HasField("refusal"):
                self._refused(feed, reply.refusal, now)
            elif reply.HasField("draining"):
                feed.bookings = reply.draining.bookings
            elif reply.HasField("hint"):
                feed.node.hint(reply.hint, now)
            elif reply.HasField("outcome"):
                feed.node.outcome(reply.outcome, now)

    def _greet(self, feed: _Feed, request: SyncRequest) -> None:
        node, spec = feed.node, feed.node.spec
        node.publish()
        hello = Hello(
            model=spec.model,
            agent_id=spec.agent_id,
            info=node.info,
            sequence=node.log.sequence,
            without_keys=not feed.with_keys,
            discovered=spec.is_discovered,
            address=spec.address,
        )
        request.updates.add(node=node.name, epoch=spec.epoch, hello=hello)
        feed.phase = _Phase.GREETED if feed.with_keys else _Phase.SENDING
        feed.info, feed.health = node.info, None

    def _add_keys(self, feed: _Feed, request: SyncRequest, room: int) -> int:
        node = feed.node
        if not feed.chunks and (feed.sent is None or not node.log.reaches(feed.sent)):
            feed.chunks.extend(node.snapshot())
            feed.sent = node.log.sequence
        while feed.chunks and room > 0:
            chunk = feed.chunks.popleft()
            request.updates.add(node=node.name, epoch=node.spec.epoch, snapshot=chunk)
            room -= chunk.ByteSize()
        if feed.sent is not None and node.log.reaches(feed.sent):
            for delta in node.log.after(feed.sent):
                if room <= 0:
                    break
                request.MergeFromString(delta)
                feed.sent += 1
                room -= len(delta)
        return room

    def _add_heartbeat(self, feed: _Feed, request: SyncRequest, due: bool) -> None:
        node = feed.node
        if not node.stopping:
            feed.bookings = None
        health = node.down_reason, node.incomplete_reason, node.wants_hints
        new_info = not feed.with_keys and feed.info is not node.info
        if not (due or new_info or health != feed.health):
            return
        feed.health, feed.info = health, node.info
        caught_up = feed.with_keys and not feed.chunks and feed.sent == node.log.sequence
        heartbeat = Heartbeat(
            sequence=feed.sent if feed.with_keys else node.log.sequence,
            digest=node.digest if caught_up else None,
            load=node.load,
            down_reason=health[0],
            incomplete_reason=health[1],
            wants_hints=health[2],
            orphan_blocks=node.mirror.state.orphans,
            info=node.info if new_info else None,
        )
        request.updates.add(node=node.name, epoch=node.spec.epoch, heartbeat=heartbeat)

    def _refused(self, feed: _Feed, refusal: Error, now: float) -> None:
        node, code, feed.bookings = feed.node, refusal.code, None
        feed.phase, feed.hello_at = _Phase.OFF, now + _RETRY_S.get(code, _SLOW_RETRY_S)
        if code == StatusCode.ABORTED.value[0]:
            return
        known, since = self._refusals.get(node.name, (None, now))
        if known != code:
            self._refusals[node.name] = code, (since := now)
            if refusal.message and not node.removed:
                _log.warning("%s refuses node %s: %s", self._address, node.name, refusal.message)
        if code == StatusCode.FAILED_PRECONDITION.value[0]:
            node.mark_removed()
        elif code == StatusCode.ALREADY_EXISTS.value[0] and now - since >= CONFLICT_S:
            if not node.spec.is_discovered:
                raise SetupError(refusal.message)
            feed.hello_at = now + _SLOW_RETRY_S
