"""An adaptive replacement cache (Megiddo and Modha, FAST 2003) whose entries have weights.

Entries seen once are *recent* and those seen again are *frequent*, so a scan of one-off keys cannot
flush the keys that keep coming back. Evicted keys linger as *ghosts*. A ghost that returns shows
which of the two lists was too short, and moves the boundary between them.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class _Side(Generic[K, V]):
    """One list and its ghosts, both oldest first."""

    __slots__ = ("entries", "ghost_weight", "ghosts", "weight")

    def __init__(self) -> None:
        self.entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self.ghosts: OrderedDict[K, int] = OrderedDict()
        self.weight = 0
        self.ghost_weight = 0

    def take(self, key: K) -> V:
        value, weight = self.entries.pop(key)
        self.weight -= weight
        return value

    def evict_oldest(self) -> tuple[K, V]:
        key, (value, weight) = self.entries.popitem(last=False)
        self.weight -= weight
        self.ghosts[key] = weight
        self.ghost_weight += weight
        return key, value

    def forget_oldest(self) -> None:
        self.ghost_weight -= self.ghosts.popitem(last=False)[1]


class Arc(Generic[K, V]):
    """Holds entries of at most `capacity` in total weight, and at most `max_ghosts` other keys."""

    def __init__(self, capacity: int, max_ghosts: int = 16_384) -> None:
        self.capacity = capacity
        self._max_ghosts = max_ghosts
        self.clear()

    def __len__(self) -> int:
        return len(self._recent.entries) + len(self._frequent.entries)

    def __contains__(self, key: K) -> bool:
        return key in self._frequent.entries or key in self._recent.entries

    def __iter__(self) -> Iterator[K]:
        """Frequent keys and then recent ones, each latest first."""
        return chain(reversed(self._frequent.entries), reversed(self._recent.entries))

    @property
    def weight(self) -> int:
        return self._recent.weight + self._frequent.weight

    @property
    def ghosts(self) -> int:
        return len(self._recent.ghosts) + len(self._frequent.ghosts)

    def items(self) -> Iterator[tuple[K, V]]:
        """In the order of iteration."""
        for side in (self._frequent, self._recent):
            for key, (value, _) in reversed(side.entries.items()):
                yield key, value

    def peek(self, key: K) -> V | None:
        """Look without counting a use."""
        entry = self._frequent.entries.get(key) or self._recent.entries.get(key)
        return entry[0] if entry else None

    def get(self, key: K) -> V | None:
        recent, frequent = self._recent, self._frequent
        if entry := frequent.entries.get(key):
            frequent.entries.move_to_end(key)
        elif entry := recent.entries.pop(key, None):
            frequent.entries[key] = entry
            recent.weight -= entry[1]
            frequent.weight += entry[1]
        return entry[0] if entry else None

    def put(self, key: K, value: V, weight: int = 1) -> list[tuple[K, V]]:
        """Store an entry, and return those evicted. One that can never fit is itself evicted.

        Storing a key again counts as a use, and its old value is not among the evicted.
        """
        if weight < 1:
            raise ValueError(f"a weight must be at least 1, not {weight}")
        if weight > self.capacity:
            self.pop(key)
            return [(key, value)]
        recent, frequent = self._recent, self._frequent
        side = frequent if self._recall(key) else recent
        evicted = []
        while recent.weight + frequent.weight + weight > self.capacity:
            too_long = recent.weight > self._recent_target or not frequent.entries
            evicted.append((recent if too_long else frequent).evict_oldest())
        side.entries[key] = value, weight
        side.weight += weight
        self._trim_ghosts()
        return evicted

    def pop(self, key: K) -> V | None:
        """Remove an entry and leave no ghost."""
        for side in (self._frequent, self._recent):
            if key in side.entries:
                return side.take(key)
        return None

    def clear(self) -> None:
        self._recent: _Side[K, V] = _Side()
        self._frequent: _Side[K, V] = _Side()
        self._recent_target = 0.0

    def _recall(self, key: K) -> bool:
        """Remove every trace of a key, learning from its ghost. True if there was one."""
        recent, frequent = self._recent, self._frequent
        if key in recent.ghosts:
            step = max(1.0, frequent.ghost_weight / recent.ghost_weight) * recent.ghosts[key]
            self._recent_target = min(self._recent_target + step, self.capacity)
            recent.ghost_weight -= recent.ghosts.pop(key)
        elif key in frequent.ghosts:
            step = max(1.0, recent.ghost_weight / frequent.ghost_weight) * frequent.ghosts[key]
            self._recent_target = max(self._recent_target - step, 0.0)
            frequent.ghost_weight -= frequent.ghosts.pop(key)
        elif key in recent.entries or key in frequent.entries:
            self.pop(key)
        else:
            return False
        return True

    def _trim_ghosts(self) -> None:
        recent, frequent = self._recent, self._frequent
        while recent.weight + recent.ghost_weight > self.capacity:
            recent.forget_oldest()
        room = 2 * self.capacity - recent.weight - frequent.weight - recent.ghost_weight
        while frequent.ghost_weight > room:
            frequent.forget_oldest()
        while len(recent.ghosts) + len(frequent.ghosts) > self._max_ghosts:
            (recent if len(recent.ghosts) > len(frequent.ghosts) else frequent).forget_oldest()
