# An open-addressing table from key to a 64-bit mask of slots.
#
# It is cut into segments that resize on their own, so that no call rehashes more than a sliver
# of it. Probing is linear, and a removal shifts its run back, so churn leaves no tombstones.

from libc.math cimport pow
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free

cdef extern from *:
    """
    /* The empty statement keeps GCC from dropping calls to a function that only prefetches. */
    #define fetch(address) do { __builtin_prefetch(address); __asm__ volatile(""); } while (0)
    #define GROWTH 1.4
    #define MAX_LOAD 0.65
    """
    const double GROWTH, MAX_LOAD
    void fetch(const void*) noexcept nogil
    int __builtin_ctzll(unsigned long long) noexcept nogil
    int __builtin_popcountll(unsigned long long) noexcept nogil

cdef enum:
    BANK_SLOTS = 64
    SEGMENTS = 1024
    SEGMENT_SHIFT = 54  # the bits of a hash above this choose its segment
    SMALL = 32  # a segment of at most this many cells is not worth shrinking
    COMMON = 8  # a key is common if this many slots of a bank hold it
    LOOKAHEAD = 20  # keys between a prefetch and its probe

cdef struct Cell:
    uint64_t hash
    uint64_t mask  # 0 marks a free cell

cdef struct Segment:
    Cell* cells
    uint32_t capacity
    uint32_t count

cdef struct Table:
    Segment segments[SEGMENTS]
    size_t capacity
    size_t counts[BANK_SLOTS]  # keys of each slot
    uint64_t folds[BANK_SLOTS]  # their XOR
    uint64_t common_losses  # removals of keys that COMMON slots or more held


cdef inline uint64_t scatter(uint64_t key) noexcept nogil:
    """Hash a key. The hash is one to one, so the table stores it in place of the key."""
    key *= 0x9E3779B97F4A7C15ULL
    key ^= key >> 32
    return key * 0xD6E8FEB86659FD93ULL


cdef inline uint32_t home(const Segment* segment, uint64_t hash) noexcept nogil:
    return <uint64_t><uint32_t>(hash >> (SEGMENT_SHIFT - 32)) * segment.capacity >> 32


cdef inline Cell* find(const Segment* segment, uint64_t hash) noexcept nogil:
    """The cell of `hash`, or the free one where it would go."""
    cdef Cell* cell = segment.cells + home(segment, hash)
    while cell.mask and cell.hash != hash:
        cell += 1
        if cell == segment.cells + segment.capacity:
            cell = segment.cells
    return cell


cdef inline void prefetch(const Table* table, uint64_t key, bint changing) noexcept nogil:
    """Prefetch a key's cells. A change needs more, since it reads on to the end of the run."""
    cdef uint64_t hash = scatter(key)
    cdef const Segment* segment = &table.segments[hash >> SEGMENT_SHIFT]
    cdef const Cell* cell = segment.cells + home(segment, hash)
    fetch(cell)
    fetch(cell + 2)
    if changing:
        fetch(cell + 6)


cdef inline uint64_t holders(const Table* table, uint64_t key) noexcept nogil:
    cdef uint64_t hash = scatter(key)
    cdef const Segment* segment = &table.segments[hash >> SEGMENT_SHIFT]
    return find(segment, hash).mask if segment.count else 0


cdef inline int insert(Table* table, int bit, uint64_t key) except -1:
    cdef uint64_t hash = scatter(key)
    cdef int number = hash >> SEGMENT_SHIFT
    cdef Segment* segment = &table.segments[number]
    if segment.count + 1 > segment.capacity * MAX_LOAD:
        rebuild(table, number, capacity_for(segment.count + 1, number), 0)
    cdef Cell* cell = find(segment, hash)
    if not cell.mask >> bit & 1:
        segment.count += not cell.mask
        cell.hash = hash
        cell.mask |= 1ULL << bit
        table.counts[bit] += 1
        table.folds[bit] ^= key
    return 0


cdef inline void discard(Table* table, int bit, uint64_t key) noexcept:
    cdef uint64_t hash = scatter(key)
    cdef Segment* segment = &table.segments[hash >> SEGMENT_SHIFT]
    if not segment.count:
        return
    cdef Cell* cell = find(segment, hash)
    if cell.mask >> bit & 1:
        if cell.mask & (cell.mask - 1):
            table.common_losses += __builtin_popcountll(cell.mask) >= COMMON
        cell.mask ^= 1ULL << bit
        table.counts[bit] -= 1
        table.folds[bit] ^= key
        if not cell.mask:
            segment.count -= 1
            close_gap(segment, cell - segment.cells)


cdef inline void close_gap(Segment* segment, uint32_t gap) noexcept:
    """Move back each cell of the run after `gap` that a probe could no longer reach."""
    cdef uint32_t start, at = gap
    while True:
        at = at + 1 if at + 1 < segment.capacity else 0
        if not segment.cells[at].mask:
            return
        start = home(segment, segment.cells[at].hash)
        # Unsigned differences wrap, which keeps the order around the segment's end.
        if <uint32_t>(at - start) >= <uint32_t>(at - gap):
            segment.cells[gap] = segment.cells[at]
            segment.cells[at].mask = 0
            gap = at


cdef inline uint32_t capacity_for(uint32_t count, int number) noexcept:
    """The capacity for `count` keys. Sizes differ by segment, so that they do not grow at once."""
    cdef double capacity = 8 * pow(GROWTH, <double>number / <double>SEGMENTS)
    while <uint32_t>capacity * MAX_LOAD < count:
        capacity *= GROWTH
    return <uint32_t>capacity if count else 0


cdef inline int rebuild(Table* table, int number, uint32_t capacity, uint64_t dead) except -1:
    cdef Segment old = table.segments[number]
    cdef Segment new = Segment(NULL, capacity, 0)
    cdef uint32_t i
    if capacity:
        new.cells = <Cell*>calloc(capacity, sizeof(Cell))
        if not new.cells:
            raise MemoryError()
    for i in range(old.capacity):
        if old.cells[i].mask & ~dead:
            find(&new, old.cells[i].hash)[0] = Cell(
                old.cells[i].hash, old.cells[i].mask & ~dead
            )
            new.count += 1
    free(old.cells)
    table.segments[number] = new
    table.capacity += <size_t>capacity - old.capacity
    return 0


cdef inline bint is_sparse(const Segment* segment) noexcept:
    return segment.count * 4 < segment.capacity and segment.capacity > SMALL


cdef inline Py_ssize_t tidy_segment(Table* table, int number, uint64_t dead) except -1:
    """Drop the `dead` slots' keys and give back spare room. Returns the cells visited."""
    cdef Segment* segment = &table.segments[number]
    cdef uint32_t i, kept = 0, visited = segment.capacity
    cdef uint64_t present = 0
    if not (dead or is_sparse(segment)):
        return 0
    for i in range(segment.capacity):
        present |= segment.cells[i].mask
        kept += segment.cells[i].mask & ~dead != 0
    if present & dead or is_sparse(segment):
        rebuild(table, number, capacity_for(kept, number), dead)
    return visited


cdef inline void free_table(Table* table) noexcept:
    cdef int number
    if table:
        for number in range(SEGMENTS):
            free(table.segments[number].cells)
        free(table)
