cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef extern from *:
    """
    /* The empty statement keeps GCC from dropping calls to a function that only prefetches. */
    #define fetch_line(address) do { __builtin_prefetch(address); __asm__ volatile(""); } while (0)
    """
    void fetch_line(const void*)

cdef enum:
    AHEAD = 8  # how many records ahead to prefetch


@cython.final
cdef class Table:
    cdef char* records
    cdef size_t width, slots, count
    cdef int bits
    cdef void erase(self, void* record) noexcept
    cdef int shrink(self) except -1
    cdef int resize(self, int bits) except -1

    cdef inline uint64_t* at(self, size_t slot) noexcept:
        return <uint64_t*>(self.records + slot * self.width)

    cdef inline size_t home(self, uint64_t id) noexcept:
        # The hash depends on the table's size. Otherwise, copying from a larger table in slot order
        # would cluster the ids.
        return (id ^ self.bits * 0xD6E8FEB86659FD93ULL) * 0x9E3779B97F4A7C15ULL >> (64 - self.bits)

    cdef inline void prefetch(self, uint64_t id) noexcept:
        fetch_line(self.at(self.home(id)))
        fetch_line(<char*>self.at(self.home(id)) + 64)  # a probe may reach the next cache line

    cdef inline uint64_t* probe(self, uint64_t id) noexcept:
        cdef size_t slot = self.home(id)
        while self.at(slot)[0] and self.at(slot)[0] != id:
            slot = (slot + 1) & (self.slots - 1)
        return self.at(slot)

    cdef inline void* find(self, uint64_t id) noexcept:
        cdef uint64_t* record = self.probe(id)
        return record if record[0] else NULL

    cdef inline void* insert(self, uint64_t id) except NULL:
        """The record of `id`, zeroed if it is new."""
        if self.count * 3 >= self.slots * 2:
            self.resize(self.bits + 1)
        cdef uint64_t* record = self.probe(id)
        if not record[0]:
            record[0] = id
            self.count += 1
        return record


@cython.final
cdef class Buffer:
    cdef bytearray room
    cdef size_t size
    cpdef bytes take(self)

    cdef inline int append(self, const void* item, size_t size) except -1:
        if self.size + size > <size_t>len(self.room):
            self.room.extend(bytes(self.size + size + 1024))
        memcpy(<char*>self.room + self.size, item, size)
        self.size += size
        return 0
