"""One tier of a simulated engine's prefix cache."""

from collections.abc import Sequence
from typing import NamedTuple

from kvatlas_core.keys import KEY_BYTES
from kvatlas_sim.eviction import EVICTIONS
from kvatlas_sim.trace import Segment, Trace


class CacheUpdate(NamedTuple):
    hit_blocks: int
    stored: bytes  # keys
    removed: bytes  # in the order of their eviction


class BlockCache:
    """A segment is evicted from its tail, so what is left of it is always its start."""

    def __init__(self, capacity_tokens: int, block_size: int, eviction: str = "lru") -> None:
        self.capacity_tokens = capacity_tokens
        self.pinned_tokens = 0
        self._block_size = block_size
        self._used_tokens = 0
        self._cached: dict[Segment, int] = {}
        self._pins: dict[Segment, int] = {}
        self._order = EVICTIONS[eviction](capacity_tokens // block_size)

    def hit_blocks(self, path: Sequence[Segment]) -> int:
        hit = 0
        for segment in path:
            cached = self._cached.get(segment, 0)
            hit += cached
            if cached < segment.blocks:
                break
        return hit

    def fits(self, path: Sequence[Segment], scratch_tokens: int) -> bool:
        blocks = sum([segment.blocks for segment in path if segment not in self._pins])
        needed = blocks * self._block_size + scratch_tokens
        return self.pinned_tokens + needed <= self.capacity_tokens

    def acquire(
        self, path: Sequence[Segment], scratch_tokens: int = 0, priority: int = 0
    ) -> CacheUpdate:
        """Pin a prompt that fits, and scratch space that no other request can reuse."""
        hit_blocks = self.hit_blocks(path)
        pins, stored, pinned_blocks = self._pins, b"", 0
        for segment in path:
            cached = self._cached.get(segment, 0)
            self._order.use(segment, cached, priority)
            if segment in pins:
                pins[segment] += 1
                continue
            pins[segment] = 1
            pinned_blocks += segment.blocks
            if cached < segment.blocks:
                self._cached[segment] = segment.blocks
                stored += segment.keys[cached * KEY_BYTES :]
        self.pinned_tokens += pinned_blocks * self._block_size + scratch_tokens
        self._used_tokens += len(stored) // KEY_BYTES * self._block_size + scratch_tokens
        return CacheUpdate(hit_blocks, stored, self._evict())

    def release(self, path: Sequence[Segment], scratch_tokens: int = 0) -> None:
        pins, freed_blocks = self._pins, 0
        for segment in reversed(path):
            if pins[segment] > 1:
                pins[segment] -= 1
            else:
                del pins[segment]
                freed_blocks += segment.blocks
                self._order.release(segment)
        self.pinned_tokens -= freed_blocks * self._block_size + scratch_tokens
        self._used_tokens -= scratch_tokens

    def touch(self, path: Sequence[Segment], priority: int = 0) -> CacheUpdate:
        """Store a prompt without keeping it pinned. One that cannot fit is not stored."""
        if not self.fits(path, 0):
            return CacheUpdate(self.hit_blocks(path), b"", b"")
        stored = self.acquire(path, 0, priority)
        self.release(path)
        return stored

    def _evict(self) -> bytes:
        removed = []
        while (excess := self._used_tokens - self.capacity_tokens) > 0:
            victim = self._order.victim()
            cached = self._cached.pop(victim)
            left = max(0, cached + -excess // self._block_size)
            if left:
                self._cached[victim] = left
            self._order.evicted(victim, cached - left, left)
            self._used_tokens -= (cached - left) * self._block_size
            removed.append(memoryview(victim.keys).cast("Q")[left:cached][::-1].tobytes())
        return b"".join(removed)


def pooled_hit_rate(trace: Trace, capacity_tokens: int, eviction: str = "lru") -> float:
    """The share of prompt tokens that one cache in front of all the traffic would reuse."""
    size = trace.block_size
    cache = BlockCache(capacity_tokens, size, eviction)
    hit_blocks = 0
    for job in trace.jobs:
        hit_blocks += min(cache.touch(job.path).hit_blocks, max(job.tokens - 1, 0) // size)
        cache.touch(job.with_reply)
    return hit_blocks * size / max(sum(job.tokens for job in trace.jobs), 1)
