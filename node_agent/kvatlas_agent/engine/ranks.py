"""One event socket's messages, handed to the node of each data-parallel rank."""

import logging
from collections.abc import Callable, Sequence

from kvatlas_agent.events.sequencer import Message, read_message
from kvatlas_agent.node import AgentNode

_MAX_WARNINGS = 16

_log = logging.getLogger(__name__)


class Ranks:
    """`node` takes the first rank that is seen, and `open_rank` creates a node for each other.

    Without `open_rank`, the socket has only one node.
    """

    def __init__(
        self, node: AgentNode, open_rank: Callable[[int], AgentNode] | None = None
    ) -> None:
        self.first = node
        self.nodes = {node.dp_rank or 0: node}
        self._open_rank = open_rank
        self._unheard = node.dp_rank is None and node.sequencer.position.sequence is None
        self._warned: set[str] = set()
        # Each rank numbers its own batches, unless one relay publishes for all of them.
        self._numbered_together = True
        self._last: Message | None = None
        self._run_start = 0

    def receive(self, frames: Sequence[bytes]) -> None:
        message = self._read(frames)
        if message is None:
            return
        if message.batch.torn:
            if len(self.nodes) == 1:
                self.first.receive(message)
            return
        node, last = self.node_of(message.batch.rank), self._last
        self._last = message
        if last is None or message.sequence != last.sequence + 1:
            self._run_start = message.sequence
            if last and message.sequence <= last.sequence and message.batch.rank != last.batch.rank:
                self._numbered_together = False
        if self._numbered_together and len(self.nodes) > 1:
            message.since = self._run_start
        node.receive(message)

    def replayed(self, node: AgentNode, frames: Sequence[bytes]) -> bool:
        """Apply one batch of a replay that `node` asked for. False if the rest is of no use."""
        message = self._read(frames)
        if message is None:
            return True
        owner = self.first if message.batch.torn else self.node_of(message.batch.rank)
        return owner is not node or node.replayed(message)

    def replay_ended(self, node: AgentNode) -> None:
        # The replay socket may belong to another rank, so an empty replay does not prove a restart.
        node.replay_ended(whole=len(self.nodes) == 1 or node.sequencer.is_answered)

    def disconnected(self) -> None:
        self._last = None
        for node in self.nodes.values():
            node.disconnected()

    def reopen(self, rank: int) -> None:
        """Bring back a further rank that an earlier agent saved."""
        self._unheard = False
        self.node_of(rank)

    def node_of(self, rank: int) -> AgentNode:
        first = self.first
        if self._open_rank is None:
            return first
        unheard, self._unheard = self._unheard, False
        if rank in self.nodes:
            return self.nodes[rank]
        if unheard:
            # A rank usually has its socket to itself, and then there is no rank 0 to wait for.
            first.set_rank(rank)
            self.nodes = {rank: first}
        else:
            first.set_rank(first.dp_rank or 0)
            self.nodes[rank] = self._open_rank(rank)
        return self.nodes[rank]

    def _read(self, frames: Sequence[bytes]) -> Message | None:
        # Older engines send no topic frame in a replay, so only the last two frames are read.
        if len(frames) < 2 or len(frames[-2]) != 8:
            self._skipped("a message", "it lacks the frames of sequence number and payload")
            return None
        message = read_message(int.from_bytes(frames[-2], "big"), frames[-1])
        for fault in message.batch.faults:
            self._skipped("a batch" if message.batch.torn else "an event", fault)
        return message

    def _skipped(self, what: str, fault: str) -> None:
        node = self.first
        node.count_unreadable()
        if fault not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(fault)
            _log.warning("node %s skipped %s that it cannot read: %.200s", node.name, what, fault)
