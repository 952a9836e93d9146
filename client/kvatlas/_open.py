"""A router's placements that are not finished, and which of them no server has heard of."""

import itertools
import threading
import weakref
from collections import deque

from kvatlas._placement import Placement


class OpenPlacements:
    """The open placements of one pool. Thread-safe. One that is garbage collected is forgotten."""

    def __init__(self) -> None:
        self.term = 0  # of the server that holds their bookings
        self.load: dict[str, int] = {}  # open placements by node
        self.unbooked: dict[str, None] = {}  # booking ids, oldest first
        self.degraded_at = float("-inf")  # when the last one was made without a server
        self.unreported = 0  # degraded placements not yet reported to a server
        self._lock = threading.Lock()
        self._open: dict[str, tuple[weakref.ref[Placement], str]] = {}
        # Ids of collected placements. They are removed later, since the garbage collector may run
        # while the lock is held.
        self._dropped: deque[str] = deque()

    def __len__(self) -> int:
        return len(self._open)

    def add(self, booking_id: str, placement: Placement, booked: bool) -> None:
        reference = weakref.ref(placement, lambda _: self._dropped.append(booking_id))
        with self._lock:
            while self._dropped:
                self._remove(self._dropped.popleft())
            self._put(booking_id, reference, placement.node)
            if not booked:
                self.unbooked[booking_id] = None

    def move(self, booking_id: str, node: str) -> None:
        with self._lock:
            if entry := self._open.get(booking_id):
                self.load[entry[1]] -= 1
                self._put(booking_id, entry[0], node)

    def remove(self, booking_id: str) -> None:
        with self._lock:
            self._remove(booking_id)

    def count_degraded(self, now: float) -> None:
        with self._lock:
            self.degraded_at, self.unreported = now, self.unreported + 1

    def take_unreported(self) -> int:
        with self._lock:
            count, self.unreported = self.unreported, 0
        return count

    def all(self, booked_only: bool = False) -> list[Placement]:
        with self._lock:
            ids = self._open.keys() - self.unbooked.keys() if booked_only else self._open
            return [placement for each in ids if (placement := self._open[each][0]())]

    def take_unbooked(self, most: int) -> list[Placement]:
        """Take up to `most` placements that no server knows of. The caller must book them."""
        with self._lock:
            ids = list(itertools.islice(self.unbooked, most))
            for booking_id in ids:
                del self.unbooked[booking_id]
            return [placement for each in ids if (placement := self._open[each][0]())]

    def _put(self, booking_id: str, reference: weakref.ref[Placement], node: str) -> None:
        self._open[booking_id] = reference, node
        self.load[node] = self.load.get(node, 0) + 1

    def _remove(self, booking_id: str) -> None:
        self.unbooked.pop(booking_id, None)
        if entry := self._open.pop(booking_id, None):
            self.load[entry[1]] -= 1
            if not self.load[entry[1]]:
                del self.load[entry[1]]
