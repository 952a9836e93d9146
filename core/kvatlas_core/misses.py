"""The buckets that prompt tokens end in, and how one prompt is divided among them."""

from dataclasses import dataclass
from enum import IntEnum

from kvatlas_core.node import Node


class Bucket(IntEnum):
    """In the order in which they lie along a prompt."""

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


@dataclass(slots=True)
class Entry:
    """What was known of a prompt when it was placed. Lengths are in tokens from its start."""

    node: Node
    tokens: int
    reach: tuple[int, int, int, int]  # claimed by the node, using tiers up to each one
    expected: int  # on the node, counting earlier bookings
    best: int  # the same, on the best node
    seen: int  # in any earlier prompt
    sequence: int = 0  # of the node's keys
    invalidated: bool = False
    distance: int = 0  # the size of the smallest cache that would have kept `seen`


def divide(entry: Entry, hit: int, buckets: list[int]) -> int:
    """Add each of a prompt's tokens to one bucket, given that the first `hit` were cached.

    Returns how many were evicted.
    """
    gpu, cpu, disk, external = entry.reach
    buckets[0] += hit
    if external > gpu and hit > gpu:
        # What the node did not claim on a slower tier was booked or unknown, and so on its GPU.
        cpu, disk, external = min(cpu, hit), min(disk, hit), min(external, hit)
        buckets[0] -= external - gpu
        buckets[1] += cpu - gpu
        buckets[2] += disk - cpu
        buckets[3] += external - disk
    done, evicted = hit, 0
    if entry.expected > done:
        buckets[Bucket.INDEX_ERROR] += entry.expected - done
        done = entry.expected
    if entry.best > done:
        buckets[Bucket.PASSED_OVER] += entry.best - done
        done = entry.best
    if entry.seen > done:
        if entry.invalidated:
            buckets[Bucket.INVALIDATED] += entry.seen - done
        else:
            evicted = entry.seen - done
            buckets[Bucket.EVICTED] += evicted
        done = entry.seen
    buckets[-1] += entry.tokens - done
    return evicted
