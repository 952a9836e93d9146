cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from kvatlas_agent.mirror.table cimport Buffer, Table
from kvatlas_core.index.banks cimport TIERS
from kvatlas_core.keys.chain cimport KEY_BYTES

cdef struct Claim:
    uint64_t key
    uint32_t holders[TIERS]  # several engine hashes may share one key
    uint8_t published  # a bit for each tier on which the key was last published as cached


@cython.final
cdef class Claims:
    cdef Table table
    cdef Buffer touched
    cdef uint64_t folded[TIERS]
    cdef size_t counts[TIERS]

    cdef inline int count_holder(self, uint64_t key, int tier, int step) except -1:
        (<Claim*>self.table.insert(key)).holders[tier] += step
        return self.touched.append(&key, KEY_BYTES)


cdef inline int checked(int tier) except -1:
    if not 0 <= tier < TIERS:
        raise IndexError(f"there is no tier {tier}")
    return tier
