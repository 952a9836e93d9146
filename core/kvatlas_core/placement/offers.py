"""The results of a placement: the chosen node, its fallbacks and their costs."""

from typing import NamedTuple

from kvatlas_core.fleet.miss import Comparison, Miss
from kvatlas_core.fleet.node import Node


class CostTerms(NamedTuple):
    queue_ms: float
    prefill_ms: float
    reload_ms: float
    network_ms: float
    decode_ms: float
    recompute_ms: float
    tail_ms: float
    crowding_ms: float
    sharing_ms: float
    balance_ms: float


Cost = CostTerms  # the name under which cost.pyx imports it


class Offer:
    def __init__(self, node: Node, cached_tokens: int, cost: CostTerms | None) -> None:
        self.node, self.cached_tokens = node, cached_tokens
        self.cost = cost  # if the request asks for costs


class Choice(NamedTuple):
    node: Node
    reason: str = "the policy chose it"  # for `kvatlas explain`


class PrestageHint(NamedTuple):
    node: Node
    tokens: int


class PlacementResult:
    decode: Offer | None = None
    prestage: PrestageHint | None = None
    waited_s: float = 0.0
    miss: Miss | None = None
    comparison: Comparison | None = None  # if the request names a turn to be compared with
    # The eviction priority for the prompt's blocks, if any node of the pool evicts by priority.
    retention: int | None = None

    def __init__(self, chosen: Offer, reason: str, degraded: bool) -> None:
        self.chosen, self.reason, self.degraded = chosen, reason, degraded
        self.fallbacks: list[Offer] = []
