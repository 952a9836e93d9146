"""How fast a backlog drains."""

from math import exp
from typing import Final

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.placement.estimates import Averages

_MEMORY_S: Final = 20.0  # The drain rate is averaged over about this much time with a backlog.
# The drain rate starts as if every node had been seen prefilling at full speed for this long.
_PRIOR_S: Final = 2.0
# The lowest drain rate assumed, as a share of full speed. A stall says little about the future.
_SLOWEST: Final = 0.05


class Forecast:
    def __init__(self, fleet: Fleet, averages: Averages) -> None:
        self._fleet, self._averages = fleet, averages
        # Decaying sums of the work released and of the node-seconds that it took.
        self._released = self._node_s = 0.0
        self._at = 0.0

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
