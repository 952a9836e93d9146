"""How many nodes the present demand needs, whether it is bound by prefill, KV cache or slots."""

from math import inf
from typing import Final

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.load import NodeLoad
from kvatlas_core.fleet.node import Role
from kvatlas_core.fleet.rates import FadingRate
from kvatlas_core.placement.estimates import Averages
from kvatlas_core.placement.filters import barred

_MEMORY_S: Final = 30.0
_LEAST_PER_S: Final = 0.5  # so that a few refusals in a quiet pool do not multiply its size
_TARGET_USE: Final = 0.9
_NOISE: Final = 0.1  # refusals, or a change of the backlog, below this share of the requests served
_CLEAR_WITHIN_S: Final = 60.0
# After a request that found no node, one is asked for this long, so that it has time to start.
_WANTED_S: Final = 300.0
# A smaller need is raised to this while requests come, and is 0 otherwise, as autoscalers expect.
_LEAST_NODES: Final = 0.01
# A saturated pool shows little of a demand far beyond it, so it asks for at most this multiple.
_MOST_GROWTH: Final = 10.0


class NodeDemand:
    def __init__(self, fleet: Fleet, averages: Averages) -> None:
        self._fleet, self._averages = fleet, averages
        self._placed = FadingRate(_MEMORY_S)  # prefill work
        self._served, self._refused = FadingRate(_MEMORY_S), FadingRate(_MEMORY_S)  # requests
        self._growth, self._backlog = FadingRate(_MEMORY_S), 0
        self._unserved_at = self._placed_at = -inf
        self._slots: dict[Role, int] = {}  # kept for nodes that have yet to show theirs

    def placed(self, work: float, now: float) -> None:
        self._placed.add(work, now)
        self._placed_at = now

    def served(self, now: float) -> None:
        self._served.add(1, now)

    def refused(self, now: float) -> None:
        """The queue or an engine has rejected a request, for being full."""
        self._refused.add(1, now)

    def unserved(self, now: float) -> None:
        """A request is there while the pool can serve none."""
        self._unserved_at = now

    def sample(self, backlog: int, now: float) -> None:
        """`backlog` is how many requests await their first token, here or in an engine."""
        if backlog or self._backlog:
            self._growth.add(backlog - self._backlog, now)
        self._backlog = backlog

    def needed_nodes(self, queued: int, queued_work: float, now: float) -> dict[Role, float]:
        """By role. `queued` requests are in the pool's queue."""
        by_role: dict[Role, list[NodeLoad]] = {}
        for node in self._fleet.nodes.values():
            working = by_role.setdefault(node.info.role, [])
            if not (barred(node.health) or node.health.silent):
                working.append(node.load)
        takes_prompts = Role.PREFILL if Role.PREFILL in by_role else Role.BOTH
        needed = {
            role: self._needed(role, loads, 0.0, 0, 0.0, now)
            for role, loads in by_role.items()
            if role is not takes_prompts
        }
        work_per_s = self._averages.tokens_per_ms * 1000
        prefilling, queued_s = self._placed.per_s(now) / work_per_s, queued_work / work_per_s
        loads = by_role.get(takes_prompts, [])
        needed[takes_prompts] = self._needed(
            takes_prompts, loads, prefilling, queued, queued_s, now
        )
        if now - self._unserved_at < _WANTED_S:
            is_split = Role.PREFILL in by_role or Role.DECODE in by_role
            for role in (Role.PREFILL, Role.DECODE) if is_split else (Role.BOTH,):
                needed[role] = max(needed.get(role, 0.0), 1.0)
        least = _LEAST_NODES if now - self._placed_at < _WANTED_S else 0.0
        return {role: count if count >= _LEAST_NODES else least for role, count in needed.items()}

    def _needed(
        self,
        role: Role,
        loads: list[NodeLoad],
        prefilling: float,
        queued: int,
        queued_s: float,
        now: float,
    ) -> float:
        """`prefilling` is how many nodes the placed prefill would keep busy all the time."""
        fills = self._fills(role, loads)
        # A node decodes only in the time that its prefills leave, as a batch that is so full.
        used = prefilling + max(1 - prefilling / max(len(loads), 1), 0.0) * sum(fills)
        engines = [load.engine for load in loads if load.engine]
        waiting = queued + sum([engine.waiting for engine in engines])
        served_per_s = max(self._served.per_s(now), _LEAST_PER_S)
        refused = self._refused.per_s(now) / served_per_s
        is_full = bool(loads) and 2 * sum([fill >= _TARGET_USE for fill in fills]) >= len(loads)
        is_backlogged = waiting > len(loads) and (is_full or queued > 0)
        growth = self._growth.per_s(now) / served_per_s if is_backlogged else 0.0
        if refused + growth > _NOISE:  # requests arrive faster than they end
            used = max(used, len(loads) * min(1 + refused + growth, _MOST_GROWTH))
        elif is_backlogged and growth > -_NOISE:  # a fixed number of callers
            running = sum([engine.running for engine in engines])
            if is_full and running and 2 * prefilling < len(loads):  # each of them needs a slot
                return len(loads) * min(1 + waiting / running, _MOST_GROWTH)
            used += queued_s / _CLEAR_WITHIN_S
        return used / _TARGET_USE

    def _fills(self, role: Role, loads: list[NodeLoad]) -> list[float]:
        """How full each node's batch is, by its KV cache or by its slots."""
        slots = max([load.slots for load in loads], default=0) or self._slots.get(role, 0)
        most = max([load.engine.running for load in loads if load.engine], default=0)
        slots = self._slots[role] = slots if most <= slots else 0
        return [_fill(load, load.slots or slots) for load in loads]


def _fill(load: NodeLoad, slots: int) -> float:
    if load.is_saturated:
        return 1.0
    engine = load.engine
    return max(engine.kv_usage, engine.running / slots if slots else 0.0) if engine else 0.0
