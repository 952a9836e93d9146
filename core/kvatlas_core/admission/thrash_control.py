"""Throttles uncached requests while a pool thrashes, so that running conversations stay cached.

Once the open conversations outgrow the prefix caches, each turn evicts the history of another, and
every turn is recomputed. Thrash control admits only as many as the caches can keep.
"""

from math import exp
from typing import Final

from kvatlas_core.placement.arrival import Arrival

# The pool is thrashing when this share of its recent prefill is recomputation.
_THRASHING: Final = 0.5
# Thrashing is judged only once this share of the pool's cache capacity has been prefilled.
_ENOUGH: Final = 0.1
_CHEAP_MS: Final = 500.0  # a request with less prefill than this is never throttled
# A node takes a throttled request only while at most this share of its KV cache is in use.
_KV_SHARE: Final = 0.15
# After this long without a throttled request being released, that limit has doubled.
_STARVATION_S: Final = 30.0


class ThrashControl:
    def __init__(self) -> None:
        self._prefilled = self._recomputed = 0.0
        self._enough = False
        self._admitted_at = 0.0

    @property
    def recomputed_share(self) -> float:
        """The share of prefill that was recomputation, over about one turnover of the caches."""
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
        work = estimates.work(demand.tokens, demand.tokens - demand.new_tokens)
        return not demand.is_warm and work >= _CHEAP_MS * estimates.averages.tokens_per_ms

    def reset_starvation_timer(self, now: float) -> None:
        self._admitted_at = now

    def is_overdue(self, now: float) -> bool:
        return now - self._admitted_at > _STARVATION_S

    def kv_share(self, now: float) -> float:
        """The most KV cache usage at which a node may take a throttled request.

        The limit rises while no such request is released, so that endless conversations cannot
        starve new ones.
        """
        return _KV_SHARE * (1 + ((now - self._admitted_at) / _STARVATION_S) ** 2)
