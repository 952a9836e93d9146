"""Keeps cold turns out of a pool that thrashes, so that conversations in progress stay cached.

Once the open conversations outgrow the caches, each turn evicts the history of another, and every
turn is recomputed. The gate lets only as many run as the caches can keep.
"""

from math import exp
from typing import Final

from kvatlas_core.placement.arrival import Arrival

_THRASHING: Final = 0.5  # of recent prefill, recomputed
_ENOUGH: Final = 0.1  # of the pool's cache, prefilled
_CHEAP_MS: Final = 500.0
_KV_SHARE: Final = 0.15  # that a node's running requests may hold, for it to take a cold turn
_STARVATION_S: Final = 30.0  # without a pass, after which the limit has doubled


class ThrashControl:
    def __init__(self) -> None:
        self._prefilled = self._recomputed = 0.0
        self._enough = False
        self._admitted_at = 0.0

    @property
    def recomputed_share(self) -> float:
        """Of the prefill over about one turnover of the caches, what the pool had done before."""
        return self._recomputed / self._prefilled if self._enough else 0.0

    @property
    def thrashing(self) -> bool:
        return self.recomputed_share >= _THRASHING

    def observe(self, prefill_tokens: int, recomputed_tokens: int, capacity_tokens: int) -> None:
        kept = exp(-prefill_tokens / max(capacity_tokens, 1))
        self._prefilled = self._prefilled * kept + prefill_tokens
        self._recomputed = self._recomputed * kept + recomputed_tokens
        self._enough = self._prefilled > _ENOUGH * capacity_tokens

    def throttles(self, arrival: Arrival) -> bool:
        if not self.thrashing:
            return False
        demand, estimates = arrival.demand, arrival.estimates
        warm = 2 * demand.new_tokens <= demand.tokens and not demand.opens_conversation
        work = estimates.work(demand.tokens, demand.tokens - demand.new_tokens)
        return not warm and work >= _CHEAP_MS * estimates.averages.tokens_per_ms

    def reset_starvation_timer(self, now: float) -> None:
        self._admitted_at = now

    def is_overdue(self, now: float) -> bool:
        return now - self._admitted_at > _STARVATION_S

    def kv_share(self, now: float) -> float:
        """It rises while nothing passes, so that endless conversations cannot starve the rest."""
        return _KV_SHARE * (1 + ((now - self._admitted_at) / _STARVATION_S) ** 2)
