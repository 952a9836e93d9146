"""The requests that a pool has queued: by their turn, by their deadline, and counted by tenant."""

from collections import Counter
from collections.abc import Callable
from typing import Final

from sortedcontainers import SortedList

from kvatlas_core.admission.by_arrival import ByArrival
from kvatlas_core.admission.fair_queue import FairQueue
from kvatlas_core.admission.queued_request import QueuedRequest, QueueOrder

# The bytes of keys allowed per queued request, on average. That is a prompt of 16,384 tokens.
_BYTES_EACH: Final = 8_192


class QueuedRequests:
    def __init__(self, new_order: Callable[[], QueueOrder]) -> None:
        self.waiting: dict[str, QueuedRequest] = {}  # by booking id, oldest first
        self.work = 0.0
        self.regular, self.throttled = FairQueue(new_order), FairQueue(ByArrival)
        self.deadlines: SortedList[tuple[float, int, QueuedRequest]] = SortedList()
        self._new_order = new_order
        self._counts: Counter[str | None] = Counter()  # by tenant; None for all
        self._bytes: Counter[str | None] = Counter()

    def add(self, queued: QueuedRequest) -> None:
        self.waiting[queued.request.booking_id] = queued
        self._queue_of(queued).add(queued)
        self.deadlines.add((queued.deadline, queued.number, queued))
        self._count(queued, 1)

    def remove(self, queued: QueuedRequest, served: float) -> None:
        """If it was placed, `served` is the work that its tenant is charged."""
        del self.waiting[queued.request.booking_id]
        self._queue_of(queued).remove(queued, served)
        self.deadlines.remove((queued.deadline, queued.number, queued))
        self._count(queued, -1)

    def count_of(self, tenant: str) -> int:
        return self._counts[tenant]

    def work_before(self, queued: QueuedRequest) -> float:
        return self._queue_of(queued).work_before(queued)

    def reorder(self) -> None:
        """Queue every request anew and unthrottled, since the order has changed."""
        self.regular, self.throttled = FairQueue(self._new_order), FairQueue(ByArrival)
        for queued in self.waiting.values():
            queued.throttled = False
            self.regular.add(queued)

    def why_full(self, tenant: str, limit: int) -> str:
        """Empty unless it is past the pool's limit, or the tenant is past a quarter of that."""
        for name, most in ((None, limit), (tenant, limit // 4)):
            if self._counts[name] > most or self._bytes[name] > most * _BYTES_EACH:
                whose = "the pool's queue" if name is None else "this tenant's part of the queue"
                return f"{whose} is full, with {self._counts[name] - 1:,} requests (--max-held)"
        return ""

    def _count(self, queued: QueuedRequest, change: int) -> None:
        self.work = self.work + change * queued.work if self.waiting else 0.0
        for name in (None, queued.request.tenant):
            self._counts[name] += change
            self._bytes[name] += change * len(queued.request.keys)
            if not self._counts[name]:
                del self._counts[name], self._bytes[name]

    def _queue_of(self, queued: QueuedRequest) -> FairQueue:
        return self.throttled if queued.throttled else self.regular
