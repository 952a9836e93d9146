"""Choosing a node: filter, cost, choose. The pool then books the choice."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

from kvatlas_core.cost import Offer, make_offer
from kvatlas_core.eligibility import eligible_nodes
from kvatlas_core.fleet import Fleet
from kvatlas_core.index import Match
from kvatlas_core.node import Node, Role
from kvatlas_core.request import Request
from kvatlas_core.settings import Settings


class Prestage(NamedTuple):
    node: Node
    tokens: int


@dataclass(slots=True)
class Placement:
    chosen: Offer
    reason: str  # why it won, in an operator's words
    fallbacks: list[Offer]
    degraded: bool
    decode: Offer | None = None
    prestage: Prestage | None = None


class Policy:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.settings = Settings()

    def choose(self, request: Request, match: Match, now: float) -> Placement:
        """Changes nothing, so it also serves to explain a placement."""
        role = Role.PREFILL if request.pair else Role.BOTH
        eligible = eligible_nodes(self._fleet, request, role)
        chosen, *others = self.offers(eligible.nodes, request, match, now)
        decode = self._decoder(chosen.node, request, match, now) if request.pair else None
        fallbacks = others[: request.fallbacks]
        return Placement(chosen, "it costs least", fallbacks, eligible.degraded, decode)

    def offers(self, nodes: list[Node], request: Request, match: Match, now: float) -> list[Offer]:
        """Cheapest first."""
        grain = self._fleet.grain
        offers = [make_offer(node, request, match, grain, self.settings) for node in nodes]
        return sorted(offers, key=itemgetter(0))

    def _decoder(self, prefiller: Node, request: Request, match: Match, now: float) -> Offer:
        same_weights = replace(request, version=prefiller.info.version, zone=prefiller.info.zone)
        nodes = eligible_nodes(self._fleet, same_weights, Role.DECODE).nodes
        offers = self.offers(nodes, same_weights, match, now)
        return min(offers, key=lambda offer: offer.cost.decode_ms + offer.cost.network_ms)
