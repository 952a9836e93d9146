"""One prompt's tokens, divided among the buckets of totals.py. See split.pyi.

It is compiled only because it runs for every placement.
"""

cimport cython
from libc.stdint cimport int64_t

from kvatlas_core.index.banks cimport TIERS

from kvatlas_core.accounting.totals import Bucket

cdef enum:
    BUCKETS = TIERS + 5  # one of hits for each tier, and then the misses

assert BUCKETS == len(Bucket)
cdef int HIT_GPU = Bucket.HIT_GPU, HIT_EXTERNAL = Bucket.HIT_EXTERNAL
cdef int INDEX_ERROR = Bucket.INDEX_ERROR, PASSED_OVER = Bucket.PASSED_OVER
cdef int EVICTED = Bucket.EVICTED, INVALIDATED = Bucket.INVALIDATED, NEVER_SEEN = Bucket.NEVER_SEEN


@cython.final
cdef class Split:
    cdef readonly object node, sequence
    cdef public bint invalidated
    cdef public int64_t distance, seen
    cdef readonly int64_t best
    cdef int64_t tokens, grain, expected
    cdef int64_t[TIERS] reach

    def __init__(self, int64_t tokens, int64_t grain, int64_t best_grains, int64_t seen_grains):
        self.tokens, self.grain = tokens, grain
        self.best, self.seen = best_grains * grain, seen_grains * grain

    def put_on(self, node, tuple reach_grains not None, int64_t expected):
        cdef int tier
        self.node, self.sequence, self.expected = node, node.sequence, min(expected, self.tokens)
        self.reach[0], self.reach[1], self.reach[2], self.reach[3] = reach_grains
        for tier in range(TIERS):
            self.reach[tier] *= self.grain

    def settle(self, tally, cached_tokens):
        cdef int64_t hit = self.expected
        cdef int64_t[BUCKETS] lengths
        cdef int bucket
        if cached_tokens is not None:
            hit = min(<int64_t> cached_tokens, self.tokens)
            self.compare(tally, hit)
        self.divide(hit, lengths)
        buckets = tally.buckets
        for bucket in range(BUCKETS):
            if lengths[bucket]:
                buckets[bucket] += lengths[bucket]
        if lengths[EVICTED]:
            tally.evicted_by_distance[round_up(self.distance)] += lengths[EVICTED]
        tally.settled += 1
        tally.claimed_tokens += self.reach[HIT_EXTERNAL]
        return self.tokens - max(hit, self.expected)

    cdef void divide(self, int64_t hit, int64_t *lengths) noexcept:
        """Divide the prompt into consecutive ranges, one for each bucket, in the buckets' order."""
        cdef int64_t[BUCKETS] ends
        cdef int64_t done = 0
        cdef int bucket
        for bucket in range(TIERS):
            ends[bucket] = min(self.reach[bucket], hit)
        ends[INDEX_ERROR] = self.expected
        ends[PASSED_OVER] = self.best
        ends[EVICTED] = 0 if self.invalidated else self.seen
        ends[INVALIDATED] = self.seen
        ends[NEVER_SEEN] = self.tokens
        for bucket in range(BUCKETS):
            # Hits that no tier claimed came from an earlier booking or an unknown block. They count
            # as GPU hits.
            if bucket == INDEX_ERROR:
                lengths[HIT_GPU] += hit - done
                done = hit
            lengths[bucket] = max(ends[bucket] - done, 0)
            done += lengths[bucket]

    cdef compare(self, tally, int64_t hit):
        tally.reported += 1
        if not hit:
            return
        health = self.node.health
        known = (health.synced or health.remote) and not (health.incomplete or health.silent)
        if known and self.node.info.groups:
            tally.confirmed_tokens += min(hit, self.reach[HIT_EXTERNAL])
            if hit > self.expected:
                tally.unpredicted += 1
                tally.unpredicted_tokens += hit - self.expected


cdef int64_t round_up(int64_t distance) noexcept:
    """Round up to four significant bits, so that a tally holds few different distances."""
    cdef int64_t unit = 1
    while distance >= 16 * unit:
        unit *= 2
    return (distance + unit - 1) // unit * unit
