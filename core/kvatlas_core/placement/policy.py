"""A placement from top to bottom: filter, cost, choose. The pool then books the choice."""

from collections.abc import Callable
from copy import copy
from typing import Protocol

from mypy_extensions import mypyc_attr

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Node, Role
from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.demand import Demand
from kvatlas_core.placement.estimates import Estimates
from kvatlas_core.placement.filters import Eligible, eligible_nodes, last_resorts
from kvatlas_core.placement.guesses import Guesses
from kvatlas_core.placement.history import History
from kvatlas_core.placement.offers import Choice, Offer, PlacementResult
from kvatlas_core.placement.overrides import OVERRIDES, within_share
from kvatlas_core.placement.prestage import prestage
from kvatlas_core.placement.rollout import Rollout
from kvatlas_core.placement.settings import Settings


@mypyc_attr(native_class=False)  # so that a user's class can derive from it
class Policy(Protocol):
    """Each pool has an instance of its own, in the server and in the simulator alike."""

    def choose(self, arrival: Arrival) -> Choice:
        """Choose one of `arrival.nodes`. This must not block or modify `arrival`."""


@mypyc_attr(native_class=False)
class DefaultPolicy:
    def choose(self, arrival: Arrival) -> Choice:
        cheapest = arrival.cheapest(1)[0]
        for override in OVERRIDES:
            if choice := override(arrival, cheapest):
                return within_share(arrival, choice)
        return within_share(arrival, Choice(cheapest, "it costs least"))


class Placer:
    """Chooses a node without booking it, so it can also be used to explain a placement."""

    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self.fleet, self.policy = fleet, policy
        self.on_fault: Callable[[Exception], None] = _raise
        self.settings = Settings()
        self.estimates, self.history = Estimates(fleet), History(fleet.grain)
        self.guesses, self.rollout = Guesses(fleet), Rollout()

    def filter(self, request: Request) -> Eligible:
        """The request's eligible nodes. Raises NoCandidatesError if there are none."""
        self.rollout.assign(request)
        return eligible_nodes(self.fleet, request, _role(request))

    def cost(
        self, request: Request, match: Match, eligible: Eligible, now: float, decode: bool = False
    ) -> Arrival:
        fleet, estimates, settings = self.fleet, self.estimates, self.settings
        self.guesses.extend(match, request)
        grains, nodes = match.longest_expected(eligible.mask), len(eligible.nodes)
        busy, weights = estimates.averages.busy, settings.weights
        demand = Demand(request, fleet.grain, grains, nodes, self.history, busy, weights)
        return Arrival(request, match, eligible, demand, fleet, estimates, settings, now, decode)

    def choose(self, arrival: Arrival) -> PlacementResult:
        request, choice = arrival.request, self._ask_policy(arrival)
        node = choice.node
        placement = PlacementResult(arrival.offer(node), choice.reason, arrival.eligible.degraded)
        if request.fallbacks:
            placement.fallbacks = self._fallbacks(arrival, node)
        if request.pair:
            placement.decode = self._decoder(arrival, node)
        placement.prestage = prestage(arrival, node)
        return placement

    def _ask_policy(self, arrival: Arrival) -> Choice:
        try:
            choice = self.policy.choose(arrival)
            if not (isinstance(choice, Choice) and arrival.may_take(choice.node)):
                raise TypeError("it must return a Choice of one of `arrival.nodes`")
        except Exception as error:  # a bug in a user's policy must not fail the request
            self.on_fault(error)
            return DefaultPolicy().choose(arrival)
        return choice

    def _fallbacks(self, arrival: Arrival, chosen: Node) -> list[Offer]:
        request = arrival.request
        nodes = _next_best(arrival, chosen, request.fallbacks)
        if not nodes and self.fleet.busy:  # a node that was just busy is better than none
            everyone = last_resorts(self.fleet, request, _role(request))
            arrival = self.cost(request, arrival.match, everyone, arrival.now)
            nodes = _next_best(arrival, chosen, request.fallbacks)
        return [arrival.offer(node) for node in nodes]

    def _decoder(self, prefill: Arrival, prefiller: Node) -> Offer:
        request = copy(prefill.request)
        request.version, request.zone = prefiller.info.version, prefiller.info.zone
        eligible = eligible_nodes(self.fleet, request, Role.DECODE)
        arrival = self.cost(request, prefill.match, eligible, prefill.now, decode=True)
        return arrival.offer(arrival.cheapest(1)[0])


def _role(request: Request) -> Role:
    return Role.PREFILL if request.pair else Role.BOTH


def _next_best(arrival: Arrival, chosen: Node, count: int) -> list[Node]:
    """The fallbacks for the chosen node.

    A disaggregated request keeps its decode node when it falls back, so its fallbacks must have the
    same version: KV that other weights computed must not be transferred to that node.
    """
    others = [node for node in arrival.cheapest(count + 1) if node is not chosen]
    version = chosen.info.version
    if arrival.request.pair and any(node.info.version != version for node in others):
        ranked = arrival.cheapest(len(arrival.nodes))
        others = [node for node in ranked if node is not chosen and node.info.version == version]
    return others[:count]


def _raise(error: Exception) -> None:
    raise error
