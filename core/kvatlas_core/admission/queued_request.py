"""A request that waits for a node, and what the orders among such requests have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match


@dataclass(slots=True, eq=False)
class QueuedRequest:
    request: Request
    match: Callable[[], Match]  # as of now, since caches change while it waits
    number: int  # breaks ties
    arrived_at: float  # at the first server that held it
    # As reckoned on arrival:
    mask: bytes  # of the nodes that may take it
    work: float  # its prefill, in tokens weighed by their position
    family: int | None  # the first key that no node has
    expected_s: float = 0.0  # how long it will be held
    throttled: bool = False  # it is a cold turn in a pool that thrashes

    @property
    def deadline(self) -> float:
        return self.arrived_at + self.request.wait_s


class QueueOrder(Protocol):
    """Of one tenant's requests, of one priority, for the same nodes."""

    work: float

    def __len__(self) -> int: ...

    def add(self, queued: QueuedRequest) -> None: ...

    def remove(self, queued: QueuedRequest, released: bool) -> None: ...

    def first(self) -> QueuedRequest: ...

    def work_before(self, queued: QueuedRequest) -> float:
        """An estimate."""
