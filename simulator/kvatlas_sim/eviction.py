"""The orders in which a simulated engine gives up blocks that no request is using."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import count
from typing import Protocol

from sortedcontainers import SortedDict

from kvatlas_sim.trace import Segment


class EvictionPolicy(Protocol):
    def use(self, segment: Segment, cached: int, priority: int) -> None:
        """A request pins the segment, of which `cached` blocks were there before."""

    def release(self, segment: Segment) -> None:
        """Its last pin is gone. A prompt is released tail first."""

    def victim(self) -> Segment: ...

    def evicted(self, segment: Segment, blocks: int, left: int) -> None: ...


class Lru:
    def __init__(self) -> None:
        self._free: OrderedDict[Segment, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._free)

    def use(self, segment: Segment, cached: int, priority: int) -> None:
        self._free.pop(segment, None)

    def release(self, segment: Segment) -> None:
        self._free[segment] = None

    def victim(self) -> Segment:
        return next(iter(self._free))

    def evicted(self, segment: Segment, blocks: int, left: int) -> None:
        if not left:
            del self._free[segment]


class Ranked:
    """Evicts the lowest score first, and among equal scores the least recently used.

    On each use, `rescore` computes the new score from the old one and the request's priority.
    """

    def __init__(self, rescore: Callable[[int, int], int]) -> None:
        self._rescore = rescore
        self._scores: dict[Segment, int] = {}
        self._ranks: dict[Segment, tuple[int, int]] = {}
        self._free: SortedDict[tuple[int, int], Segment] = SortedDict()
        self._ticks = count()

    def use(self, segment: Segment, cached: int, priority: int) -> None:
        self._scores[segment] = self._rescore(self._scores.get(segment, 0), priority)
        if rank := self._ranks.pop(segment, None):
            del self._free[rank]

    def release(self, segment: Segment) -> None:
        rank = self._ranks[segment] = self._scores[segment], next(self._ticks)
        self._free[rank] = segment

    def victim(self) -> Segment:
        return self._free.peekitem(0)[1]

    def evicted(self, segment: Segment, blocks: int, left: int) -> None:
        if not left:
            del self._free[self._ranks.pop(segment)], self._scores[segment]


class _Ghosts:
    def __init__(self) -> None:
        self._segments: OrderedDict[Segment, int] = OrderedDict()
        self.blocks = 0

    def add(self, segment: Segment, blocks: int, limit: int) -> None:
        self._segments[segment] = self._segments.get(segment, 0) + blocks
        self.blocks += blocks
        while self.blocks > max(limit, 0):
            self.blocks -= self._segments.popitem(last=False)[1]

    def take(self, segment: Segment) -> int:
        blocks = self._segments.pop(segment, 0)
        self.blocks -= blocks
        return blocks


class AdaptiveReplacement:
    """The rules of `kvatlas_core.arc`, for entries that can be pinned and evicted in part."""

    def __init__(self, capacity_blocks: int) -> None:
        self._capacity = capacity_blocks
        self._recent, self._frequent = Lru(), Lru()
        self._recent_ghosts, self._frequent_ghosts = _Ghosts(), _Ghosts()
        self._used_once: set[Segment] = set()
        self._recent_blocks = 0
        self._recent_target = 0.0

    def use(self, segment: Segment, cached: int, priority: int) -> None:
        self._list_of(segment).use(segment, cached, priority)
        if segment in self._used_once:
            self._used_once.remove(segment)
            self._recent_blocks -= cached
        if not self._recall(segment) and not cached:
            self._used_once.add(segment)
            self._recent_blocks += segment.blocks

    def release(self, segment: Segment) -> None:
        self._list_of(segment).release(segment)

    def victim(self) -> Segment:
        too_long = self._recent_blocks > self._recent_target
        if self._recent and (too_long or not self._frequent):
            return self._recent.victim()
        return self._frequent.victim()

    def evicted(self, segment: Segment, blocks: int, left: int) -> None:
        self._list_of(segment).evicted(segment, blocks, left)
        if segment in self._used_once:
            self._recent_blocks -= blocks
            self._recent_ghosts.add(segment, blocks, self._capacity - self._recent_blocks)
            if not left:
                self._used_once.remove(segment)
        else:
            self._frequent_ghosts.add(segment, blocks, self._capacity - self._recent_ghosts.blocks)

    def _list_of(self, segment: Segment) -> Lru:
        return self._recent if segment in self._used_once else self._frequent

    def _recall(self, segment: Segment) -> bool:
        recent, frequent = self._recent_ghosts.blocks, self._frequent_ghosts.blocks
        if blocks := self._recent_ghosts.take(segment):
            step = blocks * max(1.0, frequent / recent)
        elif blocks := self._frequent_ghosts.take(segment):
            step = -blocks * max(1.0, recent / frequent)
        else:
            return False
        self._recent_target = min(max(self._recent_target + step, 0), self._capacity)
        return True


# Each takes the cache's capacity in blocks.
EVICTIONS: dict[str, Callable[[int], EvictionPolicy]] = {
    "lru": lambda _: Lru(),
    "lfu": lambda _: Ranked(lambda uses, _: uses + 1),
    "arc": AdaptiveReplacement,
    "priority": lambda _: Ranked(max),  # as in SGLang, a block keeps the highest priority given
}
