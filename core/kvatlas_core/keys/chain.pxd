from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

cpdef enum:
    GRAIN = 16  # tokens
    KEY_BYTES = 8
    TOKEN_BYTES = 4


cdef inline uint64_t key_at(const uint8_t* keys, Py_ssize_t position) noexcept nogil:
    cdef uint64_t key
    memcpy(&key, keys + position * KEY_BYTES, KEY_BYTES)
    return key


cdef inline Py_ssize_t shared_keys(
    const uint8_t* keys, const uint8_t* other, Py_ssize_t low, Py_ssize_t high
) noexcept nogil:
    """The length of two chains' common prefix, which is known to be from `low` to `high` keys."""
    cdef Py_ssize_t middle
    while low < high:
        middle = (low + high + 1) // 2
        if key_at(keys, middle - 1) == key_at(other, middle - 1):
            low = middle
        else:
            high = middle - 1
    return low
