"""A node's recent deltas, kept once for all the servers that it is sent to."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from kvatlas_agent.mirror.mirror import Change
from kvatlas_core.keys import KEY_BYTES
from kvatlas_proto.v1.uplink_pb2 import Delta, SnapshotChunk, SyncRequest

PIECE_BYTES = 16_384 * KEY_BYTES  # the most bytes of keys in one delta or snapshot chunk
_LOG_BYTES = 2 << 20
_DELTA_OVERHEAD = 48


def in_pieces(changes: list[Change]) -> list[list[Change]]:
    """Split changes into one or more pieces of at most PIECE_BYTES.

    Removals come first, so that a server never over-claims between two pieces.
    """
    if sum(len(change.removed) + len(change.added) for change in changes) <= PIECE_BYTES:
        return [changes]
    pieces: list[list[Change]] = [[]]
    room = PIECE_BYTES
    for removing in (True, False):
        for tier, group, removed, added in changes:
            keys, done = removed if removing else added, 0
            while done < len(keys):
                if not room:
                    pieces.append([])
                    room = PIECE_BYTES
                part = keys[done : done + room]
                pieces[-1].append(Change(tier, group, *((part, b"") if removing else (b"", part))))
                done += len(part)
                room -= len(part)
    return pieces


def add_changes(message: Delta | SnapshotChunk, changes: list[Change]) -> None:
    for tier, group, removed, added in changes:
        message.changes.add(tier=tier, group=group, removed=removed, added=added)


class DeltaLog:
    """Keeps each delta as a serialized SyncRequest. Concatenated, they are a valid request too."""

    def __init__(self) -> None:
        self.sequence = 0
        self._deltas: deque[bytes] = deque()
        self._bytes = 0

    def append(self, request: SyncRequest) -> None:
        self.sequence += 1
        self._deltas.append(delta := request.SerializeToString())
        self._bytes += len(delta) + _DELTA_OVERHEAD
        while self._bytes > _LOG_BYTES:
            self._bytes -= len(self._deltas.popleft()) + _DELTA_OVERHEAD

    def reaches(self, sequence: int) -> bool:
        """Whether every delta after `sequence` is still here."""
        return 0 <= self.sequence - sequence <= len(self._deltas)

    def after(self, sequence: int) -> Iterator[bytes]:
        return reversed(list(islice(reversed(self._deltas), self.sequence - sequence)))

    def may_have_removed(self, keys: bytes, since: int) -> bool:
        """Whether any of `keys` left any plane after the delta `since`, or might have."""
        if not self.reaches(since):
            return True
        wanted = set(memoryview(keys).cast("Q"))
        for update in SyncRequest.FromString(b"".join(self.after(since))).updates:
            removals = (memoryview(change.removed).cast("Q") for change in update.delta.changes)
            if update.delta.clear or not all(map(wanted.isdisjoint, removals)):
                return True
        return False
