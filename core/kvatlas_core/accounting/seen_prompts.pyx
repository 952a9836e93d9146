"""A memory, of fixed size, of the prompts that a pool has placed. See seen_prompts.pyi.

Only some of a prompt's keys are stored: its last, each of the first 16, and then 8 for every
doubling of the length. So a shared prefix is measured at most an eighth too short, and a long
prompt costs little more than a short one. The table is set-associative, and a full set forgets its
oldest key.

To compute reuse distances, every request has a weight: the number of grains that no later request
has used.
"""

cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from kvatlas_core.keys.chain cimport KEY_BYTES, TOKEN_BYTES, key_at

cdef extern from *:
    void __builtin_prefetch(const void *)

cdef enum:
    LINE = 64
    WAYS = 8
    SETS = 1 << 16
    RING = 1 << 18  # how many requests are remembered
    RUN = 1 << 9  # weights are also summed in runs of this many, to add them up quickly
    RUNS = 1 << 9
    MAX_RUNGS = 256
    WINDOW = 16  # the tokens in each window that a sketch hashes
    FIRST = 256
    LEAST = 384
    END = 1280

SKETCH_START, SKETCH_END = FIRST, END

cdef uint64_t ODD = 0x9E3779B97F4A7C15ULL

cdef struct Sight:
    uint32_t check
    uint32_t arrival  # the low bits of the number of the last request that had the key

cdef struct Memory:
    Sight sights[SETS * WAYS]
    uint32_t weights[RING]
    uint64_t run_weights[RUNS]


cdef inline uint64_t scramble(uint64_t value) noexcept:
    value = (value ^ value >> 32) * ODD
    return (value ^ value >> 29) * ODD


@cython.final
cdef class SeenPrompts:
    cdef void *allocation
    cdef Memory *memory  # aligned within `allocation`, so that each set is one cache line
    cdef readonly uint64_t arrivals

    def __cinit__(self):
        self.allocation = calloc(1, sizeof(Memory) + LINE)
        if not self.allocation:
            raise MemoryError
        self.memory = <Memory *> ((<size_t> self.allocation // LINE + 1) * LINE)

    def __dealloc__(self):
        free(self.allocation)

    @property
    def nbytes(self):
        return sizeof(Memory)

    def see(self, bytes keys not None, uint32_t grains, uint64_t scope, uint32_t held):
        cdef uint64_t[MAX_RUNGS] marks
        cdef uint32_t[MAX_RUNGS] ends
        cdef uint32_t[MAX_RUNGS] ages
        cdef const uint8_t *packed = keys
        cdef uint32_t end = 0, step = 1, seen = 0, age = 0
        cdef uint64_t distance = 0
        cdef int rung, rungs = 0
        grains = min(grains, len(keys) // KEY_BYTES, 1 << 24)
        self.arrivals += 1
        self.unweigh(0, self.memory.weights[self.arrivals % RING])
        while end < grains:
            if end >= 16 * step:
                step *= 2
            end = ends[rungs] = min(end + step, grains)
            marks[rungs] = scramble(key_at(packed, end - 1) ^ scope)
            __builtin_prefetch(self.set_of(marks[rungs]))
            rungs += 1
        for rung in range(rungs):
            ages[rung] = self.touch(marks[rung])
            if ages[rung]:
                seen, age = ends[rung], ages[rung]
        if seen > held:
            distance = self.weight_since(age)
        for rung in range(rungs):
            if ages[rung]:
                self.unweigh(ages[rung], ends[rung] - (ends[rung - 1] if rung else 0))
        self.memory.weights[self.arrivals % RING] = grains
        self.memory.run_weights[self.arrivals % RING // RUN] += grains
        return seen, self.arrivals - age if seen else 0, distance

    def see_sketch(self, uint32_t sketch):
        return self.touch(scramble(sketch)) != 0

    cdef inline Sight *set_of(self, uint64_t mark) noexcept:
        return &self.memory.sights[(mark >> 48) % SETS * WAYS]

    cdef uint32_t touch(self, uint64_t mark) noexcept:
        """Stamp a mark with this arrival. Returns how many arrivals ago it was last seen, or 0."""
        cdef Sight *ways = self.set_of(mark)
        cdef uint32_t check = <uint32_t> (mark >> 16) | 1, now = <uint32_t> self.arrivals
        cdef uint32_t age, greatest = 0
        cdef int way, oldest = 0, found = -1
        for way in range(WAYS):  # to the end, since an early exit would be mispredicted
            found = way if ways[way].check == check else found
        if found >= 0:
            age, ways[found].arrival = now - ways[found].arrival, now
            return age if age < RING else 0
        for way in range(WAYS):
            age = now - ways[way].arrival
            if age > greatest:
                oldest, greatest = way, age
        ways[oldest] = Sight(check, now)
        return 0

    cdef inline void unweigh(self, uint32_t age, uint32_t grains) noexcept:
        cdef uint64_t at = (self.arrivals - age) % RING
        grains = min(grains, self.memory.weights[at])
        self.memory.weights[at] -= grains
        self.memory.run_weights[at // RUN] -= grains

    cdef uint64_t weight_since(self, uint32_t age) noexcept:
        cdef uint64_t weight = 0, arrival = self.arrivals - age, count, step
        cdef const uint32_t *weights
        while arrival < self.arrivals:
            count = min(RUN - arrival % RUN, self.arrivals - arrival)
            if count == RUN:
                weight += self.memory.run_weights[arrival % RING // RUN]
            else:
                weights = &self.memory.weights[arrival % RING]
                for step in range(count):
                    weight += weights[step]
            arrival += count
        return weight


def sketch(bytes tokens not None, uint64_t seed):
    """A MinHash over all windows of WINDOW tokens. Each token shifts the rolling hash by 4 bits."""
    cdef Py_ssize_t at, end = min(len(tokens) // TOKEN_BYTES, END)
    cdef uint64_t rolling = 0, least = ~(<uint64_t> 0)
    cdef uint32_t token
    if end < LEAST:
        return 0
    for at in range(FIRST, end):
        memcpy(&token, <const char *> tokens + TOKEN_BYTES * at, TOKEN_BYTES)
        rolling = (rolling << 4) + (token + 1ULL) * ODD
        if at >= FIRST + WINDOW - 1:
            least = min(least, (rolling ^ seed) * ODD)
    return <uint32_t> (scramble(least ^ seed) >> 32) | 1
