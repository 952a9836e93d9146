from libc.stdint cimport uint32_t, uint64_t

from kvatlas_core.index.table cimport scatter

cdef class Promise:
    cdef bytes keys
    cdef uint64_t first_key
    cdef uint32_t start  # the position of `first_key` in the prompt
    cdef uint32_t slot
    cdef void* next  # in its bucket

cdef class Promises:
    cdef set promises  # keeps alive what the buckets point to
    cdef void** buckets
    cdef size_t size  # a power of two
    cdef Promise add(self, uint32_t slot, bytes keys, uint32_t start)
    cdef remove(self, Promise promise)
    cdef void_slots(self, uint32_t first, uint32_t end)
    cdef resize(self, size_t size)


cdef inline void** bucket_of(Promises promises, uint64_t key) noexcept:
    return promises.buckets + (scatter(key) >> 32 & (promises.size - 1))
