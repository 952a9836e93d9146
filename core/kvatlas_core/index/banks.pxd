from libc.stdint cimport uint8_t, uint64_t

from kvatlas_core.index.table cimport BANK_SLOTS, Table

cpdef enum:
    TIERS = 4
    MAX_GROUPS = 64
    PLANES = TIERS * MAX_GROUPS

cdef class Layout:
    cdef uint64_t slots
    cdef int groups
    # A reusable prefix is a multiple of this, to end on a block of every group.
    cdef Py_ssize_t step
    cdef Py_ssize_t strides[MAX_GROUPS]
    cdef Py_ssize_t windows[MAX_GROUPS]
    # A few prefixes that every slot holds in its first plane, so that a match can skip them.
    cdef list common
    cdef uint64_t common_losses  # that table's `common_losses` when `common` was last valid
    cdef Py_ssize_t skippable(self, const Table* table, const uint8_t* keys, Py_ssize_t grains)
    cdef note_common(self, bytes keys)
    cdef Py_ssize_t chunks[TIERS]  # by tier, the chunk size to which a match that needs it is cut

cdef class Bank:
    cdef Table* tables[PLANES]
    cdef list planes  # the planes that have a table
    cdef dict layouts
    cdef Py_ssize_t steps[BANK_SLOTS]
    cdef uint64_t taken  # a bit for each slot that is open, or closed and not swept yet
    cdef uint64_t closed
    cdef uint64_t sweeping
    cdef bint untidy  # keys have gone since the last sweep began
    cdef int cursor  # the next segment to tidy
    cdef Table* table(self, int plane) except NULL
    cdef hide(self, int bit)
    cdef Py_ssize_t tidy(self, Py_ssize_t budget) except? -1
