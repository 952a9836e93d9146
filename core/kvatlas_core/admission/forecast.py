"""How fast a backlog drains, and how many nodes the present demand needs."""

from math import exp
from typing import Final

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.rates import FadingRate
from kvatlas_core.placement.estimates import Averages

_MEMORY_S: Final = 20.0  # of time with a backlog
_PRIOR_S: Final = 2.0  # until more is seen, nodes are taken to do nothing but prefill
_SLOWEST: Final = 0.05  # a longer stall says little of what will follow it
_TARGET_USE: Final = 0.8
_CLEAR_WITHIN_S: Final = 60.0


class Forecast:
    def __init__(self, fleet: Fleet, averages: Averages) -> None:
        self._fleet, self._averages = fleet, averages
        self._offered = FadingRate(memory_s=30.0)
        self._released = self._node_s = 0.0  # work, and the time of all nodes that it took
        self._at = 0.0

    def offered(self, work: float, now: float) -> None:
        """Count a request, whether it is placed, held or refused."""
        self._offered.add(work, now)

    def advance(self, now: float, backlogged: bool, released: float = 0.0) -> None:
        """`backlogged` is about the time since the last call."""
        elapsed_s, self._at = now - self._at if backlogged else 0.0, now
        kept = exp(-elapsed_s / _MEMORY_S)
        self._released = self._released * kept + released
        self._node_s = self._node_s * kept + elapsed_s * len(self._fleet.nodes)

    def drain_s(self, work: float, nodes: int) -> float:
        """How long some of the pool's nodes take to be through this much held work."""
        full_speed = self._averages.tokens_per_ms * 1000
        prior_s = _PRIOR_S * len(self._fleet.nodes)
        speed = (self._released + prior_s * full_speed) / (self._node_s + prior_s)
        return work / nodes / max(speed, _SLOWEST * full_speed)

    def needed_nodes(self, queued_work: float, now: float) -> float:
        """Enough for the prefill that arrives and the KV in use, with room to spare."""
        work_per_s = self._offered.per_s(now) / _TARGET_USE + queued_work / _CLEAR_WITHIN_S
        engines = (node.load.engine for node in self._fleet.nodes.values())
        by_kv = sum(engine.kv_usage for engine in engines if engine) / _TARGET_USE
        return max(work_per_s / (self._averages.tokens_per_ms * 1000), by_kv)
