"""Sorts the blocks that a pool computes by whether it had them before. It has no I/O.

A block that a node stores was new, or was held by another node at that moment, or had been evicted
from all of them. For an evicted block we also find how large one shared LRU cache would have had to
be to keep it: the distinct blocks that are cached now, and all that were evicted after it.

Memory is bounded by following only the keys that end in some number of zero bits. Keys are hashes,
so those are a fair sample, and each stands for the others.
"""

from collections import Counter, defaultdict
from itertools import count
from math import ceil

from sortedcontainers import SortedList

from kvatlas_core.index.planes import Tier

MAX_KEYS = 500_000
_SIZE_STEPS = 20  # sizes are rounded up to this many steps for each multiple of the pool's cache
_EVERY_NODE = ""  # holds the external tier, from which any node may load


class Ledger:
    def __init__(self, max_keys: int = MAX_KEYS) -> None:
        self.capacity_tokens = 0  # of all GPU caches together; 0 if unknown
        self.cached_elsewhere_tokens = self.evicted_tokens = 0
        # Of the evicted tokens, those that a shared cache of each size would have kept.
        self.evicted_by_size: Counter[int] = Counter()
        self._max_keys, self._mask = max_keys, 0
        self._held: defaultdict[tuple[str, int], set[int]] = defaultdict(set)  # by node and tier
        self._copies: Counter[int] = Counter()  # on GPUs
        self._spare_copies = 0  # beyond the first of each key
        self._evicted_as: dict[int, int] = {}  # by key, the number of its last copy's eviction
        self._evictions: SortedList[int] = SortedList()
        self._numbers = count()

    @property
    def sampled_share(self) -> float:
        return 1 / (self._mask + 1)

    def store(self, node: str, tier: int, keys: list[int], tokens_each: int) -> None:
        """`tokens_each` is 0 for keys that were stored before the audit began."""
        held, mask = self._plane(node, tier), self._mask
        new = [key for key in keys if not key & mask and key not in held]
        if tier == Tier.GPU:
            slower = [self._plane(node, each) for each in Tier if each != Tier.GPU]
            for key in new:
                is_loaded = any(key in plane for plane in slower)
                self._add_copy(key, 0 if is_loaded else tokens_each * (mask + 1))
        held.update(new)
        while sum(map(len, self._held.values())) + len(self._evicted_as) > self._max_keys:
            self._halve_sample()

    def evict(self, node: str, tier: int, keys: list[int]) -> None:
        held = self._plane(node, tier)
        for key in keys:
            if key in held:
                held.remove(key)
                if tier == Tier.GPU and self._remove_copy(key):
                    self._evicted_as[key] = number = next(self._numbers)
                    self._evictions.add(number)

    def forget(self, node: str) -> None:
        """After a restart or a flush, which no larger cache would have prevented."""
        for key in self._held.get((node, Tier.GPU), ()):
            self._remove_copy(key)
        for tier in Tier:
            self._held.pop((node, tier), None)

    def _plane(self, node: str, tier: int) -> set[int]:
        return self._held[_EVERY_NODE if tier == Tier.EXTERNAL else node, tier]

    def _add_copy(self, key: int, tokens: int) -> None:
        if key in self._copies:
            self._spare_copies += 1
            self.cached_elsewhere_tokens += tokens
        elif (number := self._evicted_as.pop(key, None)) is not None:
            since = len(self._evictions) - self._evictions.bisect_left(number)
            self._evictions.remove(number)
            self.evicted_tokens += tokens
            if tokens and (capacity := self.capacity_tokens):
                size = capacity + (since - self._spare_copies) * tokens
                steps = ceil(max(size / capacity, 1) * _SIZE_STEPS)
                self.evicted_by_size[capacity * steps // _SIZE_STEPS] += tokens
        self._copies[key] += 1

    def _remove_copy(self, key: int) -> bool:
        """True if it was the last."""
        if self._copies[key] > 1:
            self._copies[key] -= 1
            self._spare_copies -= 1
            return False
        del self._copies[key]
        return True

    def _halve_sample(self) -> None:
        self._mask = mask = self._mask * 2 + 1
        for name, held in self._held.items():
            self._held[name] = {key for key in held if not key & mask}
        self._copies = Counter({key: n for key, n in self._copies.items() if not key & mask})
        self._spare_copies = self._copies.total() - len(self._copies)
        self._evicted_as = {key: n for key, n in self._evicted_as.items() if not key & mask}
        self._evictions = SortedList(self._evicted_as.values())
