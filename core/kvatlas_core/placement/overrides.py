"""Reasons to pass over the cheapest node. The first that applies wins."""

from collections.abc import Callable
from typing import Final

from kvatlas_core.fleet.node import Node
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.offers import Choice

# The node that a prompt hashes to may cost this many tokens of prefill more than the cheapest.
_HASH_MARGIN_TOKENS: Final = 64
_SHARE_CANDIDATES: Final = 32


def stay_with_conversation(arrival: Arrival, cheapest: Node) -> Choice | None:
    demand, costs = arrival.demand, arrival.costs
    if not (turn := demand.last_turn):
        return None
    node = arrival.fleet.nodes.get(turn.node_id)
    if not node or node is cheapest or not arrival.may_take(node):
        return None
    # The conversation's last prompt may be cached on that node although no event has reported it.
    unseen_tokens = max(min(turn.tokens, demand.tokens) - demand.grains * demand.grain, 0)
    margin_tokens = arrival.settings.weights.stickiness + unseen_tokens * (1 + demand.price)
    extra_ms = costs.total_ms(node.slot) - costs.total_ms(cheapest.slot)
    if extra_ms * arrival.estimates.averages.tokens_per_ms > margin_tokens:
        return None
    return Choice(node, "its session is there, and moving would save too little")


def copy_to_underused(arrival: Arrival, cheapest: Node) -> Choice | None:
    if arrival.demand.opens_conversation and arrival.demand.grains:
        node = arrival.fleet.by_slot[arrival.costs.underused()]
        if node is not cheapest:
            return Choice(node, "its cache is underused, so it gets a copy of the shared prefix")
    return None


def hash_among_equals(arrival: Arrival, cheapest: Node) -> Choice | None:
    demand = arrival.demand
    if demand.opens_conversation and demand.family is not None:
        margin_ms = _HASH_MARGIN_TOKENS / arrival.estimates.averages.tokens_per_ms
        node = arrival.fleet.by_slot[arrival.costs.by_hash(demand.family, margin_ms)]
        if node is not cheapest:
            reason = "several nodes cost about the same, and the prompt hashes to this one"
            return Choice(node, reason)
    return None


OVERRIDES: list[Callable[[Arrival, Node], Choice | None]] = [
    stay_with_conversation,
    copy_to_underused,
    hash_among_equals,
]


def within_share(arrival: Arrival, choice: Choice) -> Choice:
    """Apply the final cap: under load, no node takes over `max_share` if another has room."""
    estimates, max_share = arrival.estimates, arrival.settings.max_share
    if estimates.over_share(choice.node, max_share):
        for node in arrival.cheapest(_SHARE_CANDIDATES):
            fits = node.load.could_fit(arrival.request.tokens)
            if fits and not estimates.over_share(node, max_share):
                return Choice(node, f"{choice.node.id} already takes {max_share:.0%} of arrivals")
    return choice
