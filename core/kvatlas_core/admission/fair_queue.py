"""Orders queued requests by priority, and then by which tenant has been served least."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Final

from sortedcontainers import SortedDict, SortedList

from kvatlas_core.admission.queued_request import QueuedRequest, QueueOrder, bits

# A wait estimate looks at only this many tenants. With more, the estimate is too short.
_COUNTED_TENANTS: Final = 256
_REMEMBERED_TENANTS: Final = 4_096


@dataclass(slots=True, eq=False)
class _Tenant:
    served: float  # the prefill work released for this tenant so far, divided by its share
    number: int
    share: float = 1.0
    # One sub-queue for each mask of eligible nodes.
    orders: dict[bytes, QueueOrder] = field(default_factory=dict)

    @property
    def rank(self) -> "tuple[float, int, _Tenant]":
        return self.served, self.number, self

    def work_on(self, nodes: int) -> float:
        return sum([order.work for mask, order in self.orders.items() if bits(mask) & nodes])


class _Level:
    """The tenants that have queued requests of one priority."""

    def __init__(self) -> None:
        self.tenants: dict[str, _Tenant] = {}
        self.ranked: SortedList[tuple[float, int, _Tenant]] = SortedList()
        # The work served to tenants that now have nothing queued. It is remembered so that a tenant
        # that sends one request at a time is charged too.
        self.served: dict[str, float] = {}


class FairQueue:
    def __init__(self, new_order: Callable[[], QueueOrder]) -> None:
        self._new_order = new_order
        self._levels: SortedDict[int, _Level] = SortedDict()
        self._numbers = count()

    def __bool__(self) -> bool:
        return bool(self._levels)

    def add(self, queued: QueuedRequest) -> None:
        priority, name = queued.request.priority, queued.request.tenant
        if priority not in self._levels:
            self._levels[priority] = _Level()
        level = self._levels[priority]
        if not (tenant := level.tenants.get(name)):
            # A tenant starts no lower than the least served one, so being idle earns no credit.
            served = max(level.ranked[0][0] if level.ranked else 0.0, level.served.pop(name, 0.0))
            tenant = level.tenants[name] = _Tenant(served, next(self._numbers))
            level.ranked.add(tenant.rank)
        tenant.share = queued.request.share
        if queued.mask not in tenant.orders:
            tenant.orders[queued.mask] = self._new_order()
        tenant.orders[queued.mask].add(queued)

    def remove(self, queued: QueuedRequest, served: float = 0.0) -> None:
        """Remove a request. If it was released, `served` is the work charged to its tenant."""
        level, name = self._levels[queued.request.priority], queued.request.tenant
        tenant = level.tenants[name]
        level.ranked.remove(tenant.rank)
        tenant.served += served / tenant.share
        tenant.orders[queued.mask].remove(queued, released=served > 0)
        if not tenant.orders[queued.mask]:
            del tenant.orders[queued.mask]
        if tenant.orders:
            level.ranked.add(tenant.rank)
            return
        del level.tenants[name]
        if len(level.served) >= _REMEMBERED_TENANTS:
            level.served.clear()
        level.served[name] = tenant.served
        if not level.tenants:
            del self._levels[queued.request.priority]

    def heads(self) -> Iterator[QueuedRequest]:
        """The first request of each sub-queue, in the order in which they should get a node."""
        for level in self._levels.values():
            for _, _, tenant in level.ranked:
                firsts = [order.first() for order in tenant.orders.values()]
                yield from sorted(firsts, key=lambda queued: queued.arrived_at)

    def work_before(self, queued: QueuedRequest) -> float:
        """Estimate the work that this request's nodes get before it, if nothing else arrives."""
        level, nodes = self._levels[queued.request.priority], bits(queued.mask)
        own = level.tenants[queued.request.tenant]
        work = own.orders[queued.mask].work_before(queued)
        for mask, order in own.orders.items():
            older = order.first().arrived_at < queued.arrived_at
            work += order.work / 2 if older and mask != queued.mask and bits(mask) & nodes else 0.0
        served_by_then = own.served + work / own.share
        for priority, tenant in islice(self._tenants_up_to(queued), _COUNTED_TENANTS):
            if priority < queued.request.priority:
                work += tenant.work_on(nodes)
            elif tenant is not own:
                turn = (served_by_then - tenant.served) * tenant.share + (tenant.rank < own.rank)
                work += min(tenant.work_on(nodes), max(turn, 0.0))
        return work

    def _tenants_up_to(self, queued: QueuedRequest) -> Iterator[tuple[int, _Tenant]]:
        for priority in self._levels.irange(maximum=queued.request.priority):
            for _, _, tenant in self._levels[priority].ranked:
                yield priority, tenant
