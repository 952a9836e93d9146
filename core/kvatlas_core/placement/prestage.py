"""Hints to copy a hot prefix to a node before its traffic gets there."""

from typing import Final

from kvatlas_core.fleet.node import Node
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.offers import PrestageHint
from kvatlas_core.placement.prefixes import Prefix

_HOT_SHARE: Final = 0.02  # a prefix is hot once this share of the pool's requests reuses it
_NEW_S: Final = 120.0
_REPEAT_S: Final = 10.0


def prestage(arrival: Arrival, chosen: Node) -> PrestageHint | None:
    prefix = arrival.demand.prefix
    if (
        prefix
        and arrival.demand.share >= _HOT_SHARE
        and arrival.now - prefix.hinted_at >= _REPEAT_S
    ):
        node = _for_newcomer(arrival, prefix) or _for_drain(arrival, prefix)
        if node and node is not chosen:
            return PrestageHint(node, prefix.tokens)
    return None


def _for_newcomer(arrival: Arrival, prefix: Prefix) -> Node | None:
    """An eligible node that joined lately, after the prefix came into use, and lacks it."""
    since = max(prefix.first_seen, arrival.now - _NEW_S)
    for node in arrival.estimates.newcomers:
        new = (node.load.joined_at or since) > since
        if new and arrival.may_take(node) and arrival.cached_tokens(node) < prefix.tokens:
            return node
    return None


def _for_drain(arrival: Arrival, prefix: Prefix) -> Node | None:
    """The cheapest node for a second copy, if a drain would leave the prefix on one node only."""
    fleet = arrival.fleet
    draining = fleet.derived(
        "draining", lambda: {slot for slot, node in fleet.by_slot.items() if node.health.drained}
    )
    if not draining:
        return None
    holders = set(arrival.match.holders(prefix.tokens // fleet.grain))
    if draining.isdisjoint(holders) or len(holders - draining) != 1:
        return None
    others = [node for node in arrival.cheapest(8) if node.slot not in holders]
    if others and all(arrival.cached_tokens(node) < prefix.tokens for node in others):
        return others[0]
    return None
