"""Everything that a policy sees: one request, its eligible nodes, and its cost on each."""

from array import array

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Node
from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match
from kvatlas_core.placement.cost import Costs
from kvatlas_core.placement.demand import Demand
from kvatlas_core.placement.estimates import Estimates
from kvatlas_core.placement.filters import Eligible
from kvatlas_core.placement.offers import CostTerms, Offer
from kvatlas_core.placement.settings import Settings


class Arrival:
    """A request that is being placed. It is valid only until the pool next changes."""

    def __init__(
        self,
        request: Request,
        match: Match,
        eligible: Eligible,
        demand: Demand,
        fleet: Fleet,
        estimates: Estimates,
        settings: Settings,
        now: float,
        decode_only: bool = False,
    ) -> None:
        self.request, self.match, self.eligible, self.demand = request, match, eligible, demand
        self.fleet, self.estimates, self.settings, self.now = fleet, estimates, settings, now
        self.nodes = eligible.nodes
        self.costs = Costs(
            estimates.quotes(now),
            match,
            eligible.mask,
            _network_ms(fleet, settings, request.zone),
            demand,
            estimates,
            settings,
            now,
            decode_only,
        )

    def cached_tokens(self, node: Node) -> int:
        """The expected cache hit, including guesses and what earlier bookings will store."""
        return self.match.expected(node.slot) * self.fleet.grain

    def cost(self, node: Node) -> CostTerms:
        return self.costs.terms(node.slot)

    def cheapest(self, count: int) -> list[Node]:
        return [self.fleet.by_slot[slot] for slot in self.costs.cheapest(count)]

    def offer(self, node: Node) -> Offer:
        cost = self.cost(node) if self.request.costs else None
        return Offer(node, 0 if node.info.engine.no_events else self.cached_tokens(node), cost)

    def may_take(self, node: Node) -> bool:
        return self.fleet.by_slot.get(node.slot) is node and bool(self.eligible.mask[node.slot])


def _network_ms(fleet: Fleet, settings: Settings, zone: str) -> bytes:
    def by_slot() -> tuple[Settings, bytes]:
        latencies = array("d", [0.0]) * fleet.index.slots
        for slot, node in fleet.by_slot.items():
            latencies[slot] = settings.network_ms(zone, node.info.zone)
        return settings, latencies.tobytes()

    # The cache entry holds a reference to the settings, so their `id` cannot be reused.
    return fleet.derived_for_requests((zone, id(settings)), by_slot)[1]
