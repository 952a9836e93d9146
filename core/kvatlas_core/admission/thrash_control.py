"""The throttle of `agents`: while a pool thrashes, uncached requests wait for a nearly empty node.

Once the open conversations outgrow the prefix caches, each turn evicts the history of another, and
every turn is recomputed. Thrash control admits only as many as the caches can keep.
"""

from typing import Final

from kvatlas_core.admission.recomputation import Recomputation
from kvatlas_core.admission.throttle import Throttle
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.estimates import Estimates

_CHEAP_MS: Final = 500.0  # a request with less prefill than this is never throttled
# A node takes a throttled request only while at most this share of its KV cache is in use.
_KV_SHARE: Final = 0.15
# After this long without a throttled request being released, that limit has doubled.
_STARVATION_S: Final = 30.0


class ThrashControl(Throttle):
    def __init__(self, estimates: Estimates, recomputation: Recomputation) -> None:
        self._estimates, self._recomputation = estimates, recomputation
        self._released_at = 0.0

    def throttles(self, arrival: Arrival) -> bool:
        if not self._recomputation.is_thrashing:
            return False
        demand, estimates = arrival.demand, self._estimates
        work = estimates.work(demand.tokens, demand.tokens - demand.new_tokens)
        return not demand.is_warm and work >= _CHEAP_MS * estimates.averages.tokens_per_ms

    def began(self, now: float) -> None:
        self._released_at = now

    def released(self, arrival: Arrival, work: float) -> None:
        self._released_at = arrival.now

    def open_nodes(self, mask: bytes, now: float) -> bytes:
        if not self._recomputation.is_thrashing:
            return mask
        return self._estimates.quotes(now).emptier_than(mask, self._kv_share(now))

    def goes_first(self, now: float) -> bool:
        return not self._recomputation.is_thrashing or now - self._released_at > _STARVATION_S

    def is_starving(self, now: float) -> bool:
        return self._kv_share(now) >= 1

    def _kv_share(self, now: float) -> float:
        """The most KV cache usage at which a node may take a throttled request.

        The limit rises while no such request is released, so that endless conversations cannot
        starve new ones.
        """
        return _KV_SHARE * (1 + ((now - self._released_at) / _STARVATION_S) ** 2)
