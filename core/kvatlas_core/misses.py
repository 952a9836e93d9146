"""The buckets that prompt tokens end in."""

from enum import IntEnum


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
