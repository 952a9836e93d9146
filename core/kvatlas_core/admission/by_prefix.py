"""The queue order of `batch` and `auto`: the least prefill per request goes first.

Requests that miss the same prefix share its cost, so they are released together.
"""

from dataclasses import dataclass, field
from math import inf

from sortedcontainers import SortedList

from kvatlas_core.admission.queued_request import QueuedRequest


@dataclass(slots=True, eq=False)
class _Group:
    """The queued requests that miss the same prefix."""

    # The prefill of the first request to run. It is then 0, since the rest find the prefix cached.
    work: float
    since: float
    number: int
    requests: dict[QueuedRequest, None] = field(default_factory=dict)  # a set that keeps its order


class ByPrefix:
    def __init__(self, tokens_per_s: float, ageing: float) -> None:
        """A second of waiting counts as `ageing` seconds less prefill, so that none starves."""
        self._ageing = ageing
        self.work = 0.0
        self._tokens_per_s = tokens_per_s
        self._groups: dict[int, _Group] = {}
        self._ranked: SortedList[tuple[float, int, _Group]] = SortedList()
        self._by_patience: SortedList[tuple[float, int, QueuedRequest]] = SortedList()
        self._latest_at = -inf  # the last arrival

    def __len__(self) -> int:
        return len(self._by_patience)

    def add(self, queued: QueuedRequest) -> None:
        if group := self._groups.get(_name(queued)):
            self._ranked.remove(self._rank(group))
        else:
            group = _Group(queued.work, queued.arrived_at, queued.number)
            self._groups[_name(queued)] = group
            self.work += group.work
        group.requests[queued] = None
        self._by_patience.add((queued.overdue_at, queued.number, queued))
        self._latest_at = max(self._latest_at, queued.arrived_at)
        self._ranked.add(self._rank(group))

    def remove(self, queued: QueuedRequest, released: bool) -> None:
        group = self._groups[_name(queued)]
        self._ranked.remove(self._rank(group))
        del group.requests[queued]
        self._by_patience.remove((queued.overdue_at, queued.number, queued))
        if released or not group.requests:
            self.work, group.work = self.work - group.work, 0.0
        if group.requests:
            # A group is as old as its oldest remaining request. Otherwise a group that keeps
            # receiving requests would stay at the front for ever.
            group.since = next(iter(group.requests)).arrived_at
            self._ranked.add(self._rank(group))
        else:
            del self._groups[_name(queued)]

    def first(self) -> QueuedRequest:
        overdue_at, _, overdue = self._by_patience[0]
        if overdue_at < self._latest_at:
            return overdue
        return next(iter(self._ranked[0][2].requests))

    def work_before(self, queued: QueuedRequest) -> float:
        group = self._groups[_name(queued)]
        groups_before = self._ranked.bisect_left(self._rank(group))
        return self.work * groups_before / len(self._ranked) + (
            queued not in self._groups[_name(self.first())].requests
        )

    def _rank(self, group: _Group) -> tuple[float, int, _Group]:
        """The group's sort key: its prefill time per request, less a credit for waiting.

        All groups age at the same rate, so the arrival time can stand in for the wait, and a key
        never has to be updated as time passes.
        """
        each_s = group.work / self._tokens_per_s / len(group.requests)
        return each_s + self._ageing * group.since, group.number, group


def _name(queued: QueuedRequest) -> int:
    return -queued.number if queued.family is None else queued.family
