"""A request that waits for a node, and the interface of the orders in which such requests wait."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Protocol

from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match


@dataclass(slots=True, eq=False)
class QueuedRequest:
    request: Request
    match: Callable[[], Match]  # matches the prompt afresh, since caches change while it waits
    number: int  # breaks ties
    arrived_at: float  # at the first server that queued it
    # The next four are computed on arrival, and are not updated.
    mask: bytes  # of the nodes that may take it, or of the one that it waits for
    new_tokens: int  # that need room in a KV cache
    work: float  # its prefill, in tokens weighed by their position
    family: int | None  # the first key that no node has cached; equal for the same missing prefix
    expected_s: float = 0.0  # how long it is expected to stay queued
    overdue_at: float = inf  # from then on, no later request may overtake it
    throttled: bool = False  # it is mostly uncached, and the pool is thrashing
    awaits_holder: bool = False  # it waits for the one node that has its history

    @property
    def deadline(self) -> float:
        return self.arrived_at + self.request.wait_s

    def awaited(self, eligible: bytes) -> int:
        """The `bits` of the nodes that it waits for, among those that are eligible now."""
        return (self.awaits_holder and bits(self.mask) & bits(eligible)) or bits(eligible)


class QueueOrder(Protocol):
    """A sub-queue: the requests that have the same tenant, priority and eligible nodes."""

    work: float

    def __len__(self) -> int: ...

    def add(self, queued: QueuedRequest) -> None: ...

    def remove(self, queued: QueuedRequest, released: bool) -> None: ...

    def first(self) -> QueuedRequest: ...

    def work_before(self, queued: QueuedRequest) -> float:
        """Estimate the work that is ahead of this request in the sub-queue."""


def bits(mask: bytes) -> int:
    """A mask as a number, for `&` and `|`."""
    return int.from_bytes(mask, "little")
