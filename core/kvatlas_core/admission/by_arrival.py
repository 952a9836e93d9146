"""First come, first served."""

from sortedcontainers import SortedList

from kvatlas_core.admission.queued_request import QueuedRequest


class ByArrival:
    def __init__(self) -> None:
        self.work = 0.0
        self._requests: SortedList[tuple[float, int, QueuedRequest]] = SortedList()

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, queued: QueuedRequest) -> None:
        self._requests.add((queued.arrived_at, queued.number, queued))
        self.work += queued.work

    def remove(self, queued: QueuedRequest, released: bool) -> None:
        self._requests.remove((queued.arrived_at, queued.number, queued))
        self.work -= queued.work

    def first(self) -> QueuedRequest:
        return self._requests[0][2]

    def work_before(self, queued: QueuedRequest) -> float:
        before = self._requests.bisect_left((queued.arrived_at, queued.number, queued))
        return before and (self.work - queued.work) * before / (len(self._requests) - 1)
