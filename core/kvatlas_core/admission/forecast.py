"""How fast a backlog drains, and how many nodes the present demand needs."""

from math import exp
from typing import Final

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.rates import FadingRate
from kvatlas_core.placement.estimates import Averages

_MEMORY_S: Final = 20.0  # The drain rate is averaged over about this much time with a backlog.
# The drain rate starts as if every node had been seen prefilling at full speed for this long.
_PRIOR_S: Final = 2.0
# The lowest drain rate assumed, as a share of full speed. A stall says little about the future.
_SLOWEST: Final = 0.05
_TARGET_USE: Final = 0.8
_CLEAR_WITHIN_S: Final = 60.0


class Forecast:
    def __init__(self, fleet: Fleet, averages: Averages) -> None:
        self._fleet, self._averages = fleet, averages
        self._offered = FadingRate(memory_s=30.0)
        # Decaying sums of the work released and of the node-seconds that it took.
        self._released = self._node_s = 0.0
        self._at = 0.0

    def offered(self, work: float, now: float) -> None:
        """Count a request's work as demand, whether it is placed, queued or rejected."""
        self._offered.add(work, now)

    def advance(self, now: float, backlogged: bool, released: float = 0.0) -> None:
        """Update the drain rate.

        `backlogged` says whether requests were queued since the last call.
        """
        elapsed_s, self._at = now - self._at if backlogged else 0.0, now
        kept = exp(-elapsed_s / _MEMORY_S)
        self._released = self._released * kept + released
        self._node_s = self._node_s * kept + elapsed_s * len(self._fleet.nodes)

    def drain_s(self, work: float, nodes: int) -> float:
        """How long `nodes` nodes take to get through this much queued work."""
        full_speed = self._averages.tokens_per_ms * 1000
        prior_s = _PRIOR_S * len(self._fleet.nodes)
        speed = (self._released + prior_s * full_speed) / (self._node_s + prior_s)
        return work / nodes / max(speed, _SLOWEST * full_speed)

    def needed_nodes(self, queued_work: float, now: float) -> float:
        """How many nodes the arriving prefill and the KV cache in use need, with headroom."""
        work_per_s = self._offered.per_s(now) / _TARGET_USE + queued_work / _CLEAR_WITHIN_S
        engines = (node.load.engine for node in self._fleet.nodes.values())
        by_kv = sum(engine.kv_usage for engine in engines if engine) / _TARGET_USE
        return max(work_per_s / (self._averages.tokens_per_ms * 1000), by_kv)
