"""Open addressing over records of a fixed width that begin with their id, which is never 0.

`insert`, `erase` and `shrink` move records, so no pointer outlives a call to them.
"""

from libc.stdlib cimport calloc, free
from libc.string cimport memset

cdef enum:
    FEWEST_BITS = 6
    KEPT_ROOM = 262144  # an emptied buffer keeps its memory up to this many bytes


cdef class Table:
    def __cinit__(self, size_t width):
        self.width = width
        self.resize(FEWEST_BITS)

    def __dealloc__(self):
        free(self.records)

    cdef void erase(self, void* record) noexcept:
        """Close the hole by moving later records back, which leaves no tombstones."""
        cdef size_t mask = self.slots - 1
        cdef size_t hole = (<char*>record - self.records) // self.width
        cdef size_t slot = (hole + 1) & mask
        while self.at(slot)[0]:
            if (slot - self.home(self.at(slot)[0])) & mask >= (slot - hole) & mask:
                memcpy(self.at(hole), self.at(slot), self.width)
                hole = slot
            slot = (slot + 1) & mask
        memset(self.at(hole), 0, self.width)
        self.count -= 1

    cdef int shrink(self) except -1:
        cdef int bits = self.bits
        while bits > FEWEST_BITS and self.count * 8 < (<size_t>1 << bits):
            bits -= 1
        return self.resize(bits) if bits != self.bits else 0

    cdef int resize(self, int bits) except -1:
        cdef char* old = self.records
        cdef size_t slot, old_slots = self.slots
        cdef uint64_t* record
        cdef char* fresh = <char*>calloc(<size_t>1 << bits, self.width)
        if not fresh:
            raise MemoryError()
        self.records, self.bits, self.slots = fresh, bits, <size_t>1 << bits
        for slot in range(old_slots):
            record = <uint64_t*>(old + slot * self.width)
            if record[0]:
                memcpy(self.probe(record[0]), record, self.width)
        free(old)
        return 0


cdef class Buffer:
    def __cinit__(self):
        self.room = bytearray()

    cpdef bytes take(self):
        taken, self.size = (<char*>self.room)[:self.size], 0
        if len(self.room) > KEPT_ROOM:
            self.room.clear()
        return taken
