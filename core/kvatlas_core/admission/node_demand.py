"""How many nodes the present demand needs, whether it is bound by prefill, KV cache or slots."""

from typing import Final

from kvatlas_core.admission.tally import GROWTH_S
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Node, Role
from kvatlas_core.fleet.rates import FadingRate
from kvatlas_core.placement.estimates import Averages

_MEMORY_S: Final = 30.0
_LEAST_PER_S: Final = 0.5  # so that a few refusals in a quiet pool do not multiply its size
_TARGET_USE: Final = 0.8
_CLEAR_WITHIN_S: Final = 60.0
# A saturated pool shows little of a demand far beyond it, so it asks for at most this multiple.
_MOST_GROWTH: Final = 10.0


class NodeDemand:
    def __init__(self, fleet: Fleet, averages: Averages) -> None:
        self._fleet, self._averages = fleet, averages
        self._offered = FadingRate(_MEMORY_S)  # prefill work
        self._served, self._refused = FadingRate(_MEMORY_S), FadingRate(_MEMORY_S)  # requests

    def offered(self, work: float, now: float) -> None:
        """Count a request's prefill, whether it is placed or rejected."""
        self._offered.add(work, now)

    def served(self, now: float) -> None:
        self._served.add(1, now)

    def refused(self, now: float) -> None:
        """The queue or an engine has rejected a request, for being full."""
        self._refused.add(1, now)

    def needed_nodes(
        self, queued: int, queued_work: float, growth: tuple[int, int] | None, now: float
    ) -> dict[Role, float]:
        """By role. `queued` requests are in the pool's queue, and `growth` is its tally's."""
        by_role: dict[Role, list[Node]] = {}
        for node in self._fleet.nodes.values():
            by_role.setdefault(node.info.role, []).append(node)
        takes_prompts = Role.PREFILL if Role.PREFILL in by_role else Role.BOTH
        work_per_s = self._offered.per_s(now) / _TARGET_USE + queued_work / _CLEAR_WITHIN_S
        needed = {takes_prompts: work_per_s / (self._averages.tokens_per_ms * 1000)}
        for role, nodes in by_role.items():
            engines = [node.load.engine for node in nodes if node.load.engine]
            by_kv = sum([engine.kv_usage for engine in engines]) / _TARGET_USE
            by_queue = self._by_queue(nodes, queued if role is takes_prompts else 0, growth, now)
            needed[role] = max(needed.get(role, 0.0), by_kv, by_queue)
        return needed

    def _by_queue(
        self, nodes: list[Node], queued: int, growth: tuple[int, int] | None, now: float
    ) -> float:
        """Scale up the nodes by the requests that they leave waiting or refuse. 0 if none."""
        working = [node.load for node in nodes if not node.health.down]
        engines = [load.engine for load in working if load.engine]
        served_per_s = max(self._served.per_s(now), _LEAST_PER_S)
        excess = self._refused.per_s(now) / served_per_s
        running = sum([engine.running for engine in engines])
        waiting = queued + sum([engine.waiting for engine in engines])
        if not (running and 2 * sum([load.is_saturated for load in working]) >= len(working)):
            if excess < 1 - _TARGET_USE:  # a few refusals happen in any pool
                return 0.0
        elif growth:  # requests arrive faster than they end, however long they must wait
            excess += (
                (growth[1] - growth[0]) / GROWTH_S + waiting / _CLEAR_WITHIN_S
            ) / served_per_s
        else:  # a fixed number of callers, each of which needs a slot
            excess += waiting / running
        return len(working) * min(1 + excess, _MOST_GROWTH)
