"""The totals of a pool's traffic over some period."""

from collections import defaultdict
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any


class Bucket(IntEnum):
    """Why a token was a cache hit or a miss, in the order in which these lie along a prompt."""

    HIT_GPU = 0
    HIT_CPU = 1
    HIT_DISK = 2
    HIT_EXTERNAL = 3
    INDEX_ERROR = 4  # predicted on the chosen node, but its engine did not find it
    PASSED_OVER = 5  # cached on another node
    EVICTED = 6  # placed before, and now cached nowhere
    INVALIDATED = 7  # the same, with a change of version or an invalidation in between
    NEVER_SEEN = 8


HITS = slice(Bucket.HIT_GPU, Bucket.HIT_EXTERNAL + 1)


def _counts() -> dict[Any, int]:
    return defaultdict(int)


@dataclass(slots=True)
class Tally:
    buckets: list[int] = field(default_factory=lambda: [0] * len(Bucket))
    placements: int = 0
    refused: int = 0  # requests that got no node, or none that had room
    turned_away: int = 0  # of those, the ones that were placed and then refused by their engines
    refused_in_outage: int = 0  # and the ones that came while the pool could serve nothing
    degraded: int = 0  # placed by a guess, here or by a router that had no answer
    untokenized: int = 0  # turns of a session that came without tokens
    settled: int = 0
    reported: int = 0  # settled by the engine's own count
    claimed_tokens: int = 0  # the tokens that the chosen nodes claimed to have cached
    # Of the hits that engines reported on nodes whose whole cache is known:
    confirmed_tokens: int = 0  # those that the node had claimed
    unpredicted_tokens: int = 0  # those that it had neither claimed nor been booked for
    unpredicted: int = 0  # the requests that had any unpredicted hits
    diverged: int = 0  # prompts that resemble an earlier one, but start differently
    by_node: dict[str, int] = field(default_factory=_counts)  # placements by node id
    crowded: dict[str, int] = field(default_factory=_counts)  # of those, the ones on a busy node
    # Evicted tokens by their reuse distance.
    evicted_by_distance: dict[int, int] = field(default_factory=_counts)

    @property
    def prompt_tokens(self) -> int:
        return sum(self.buckets)

    @property
    def hit_tokens(self) -> int:
        return sum(self.buckets[HITS])

    def add_counts(self, other: "Tally") -> None:
        """Add another tally, except for its breakdowns, which could grow without bound."""
        self.buckets = [a + b for a, b in zip(self.buckets, other.buckets, strict=True)]
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def add(self, other: "Tally") -> None:
        self.add_counts(other)
        for name in ("by_node", "crowded", "evicted_by_distance"):
            counts = getattr(self, name)
            for key, count in getattr(other, name).items():
                counts[key] += count


_COUNTS = [counter.name for counter in fields(Tally) if counter.type is int]
