"""The key chain: token ids in, one 8-byte key per grain out. See docs/reference/keys.md."""

from operator import index

from cpython.buffer cimport PyObject_CheckBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_CheckExact
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

cdef extern from *:
    """
    #if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
    #error "kvatlas packs keys and tokens in native order, which must be little-endian"
    #endif
    """

cdef enum:
    GRAIN_BYTES = GRAIN * TOKEN_BYTES

cdef uint64_t P1 = 0x9E3779B185EBCA87ULL
cdef uint64_t P2 = 0xC2B2AE3D27D4EB4FULL
cdef uint64_t P3 = 0x165667B19E3779F9ULL
cdef uint64_t P4 = 0x85EBCA77C2B2AE63ULL


cdef inline uint64_t rotate(uint64_t value, int bits) noexcept nogil:
    return (value << bits) | (value >> (64 - bits))


cdef inline uint64_t absorb(uint64_t lane, uint64_t word) noexcept nogil:
    return rotate(lane + word * P2, 31) * P1


cdef inline uint64_t hash_grain(const uint8_t* grain, uint64_t seed) noexcept nogil:
    """XXH64 for inputs of exactly 64 bytes: two stripes and no tail."""
    cdef uint64_t words[8]
    cdef uint64_t lanes[4]
    cdef uint64_t key
    cdef int i
    memcpy(words, grain, GRAIN_BYTES)
    lanes[:] = [seed + P1 + P2, seed + P2, seed, seed - P1]
    for i in range(4):
        lanes[i] = absorb(absorb(lanes[i], words[i]), words[i + 4])
    key = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18)
    for i in range(4):
        key = (key ^ absorb(0, lanes[i])) * P1 + P4
    key += GRAIN_BYTES
    key = (key ^ (key >> 33)) * P2
    key = (key ^ (key >> 29)) * P3
    return key ^ (key >> 32)


def chain(bytes packed not None, uint64_t seed):
    cdef const uint8_t* tokens = packed
    cdef Py_ssize_t i, grains = len(packed) // GRAIN_BYTES
    cdef bytes keys = PyBytes_FromStringAndSize(NULL, grains * KEY_BYTES)
    cdef uint64_t* out = <uint64_t*>PyBytes_AS_STRING(keys)
    for i in range(grains):
        seed = out[i] = hash_grain(tokens + i * GRAIN_BYTES, seed)
    return keys


def find_grain(bytes packed not None, uint64_t seed, uint64_t key, Py_ssize_t step):
    cdef const uint8_t* tokens = packed
    cdef Py_ssize_t start = 0
    cdef list found = []
    while start * TOKEN_BYTES + GRAIN_BYTES <= len(packed):
        if hash_grain(tokens + start * TOKEN_BYTES, seed) == key:
            found.append(start)
        start += max(step, 1)
    return found


def common_keys(bytes keys not None, bytes other not None):
    return shared_keys(keys, other, 0, min(len(keys), len(other)) // KEY_BYTES)


def read_key(bytes keys not None, Py_ssize_t position):
    return key_at(keys, position) if 0 <= position < len(keys) // KEY_BYTES else 0


def fold(bytes keys not None):
    cdef uint64_t folded = 0
    cdef Py_ssize_t i
    for i in range(len(keys) // KEY_BYTES):
        folded ^= key_at(keys, i)
    return folded


def pack_tokens(tokens):
    if type(tokens) is list:
        return pack_list(tokens)
    if isinstance(tokens, (str, bytes, bytearray, dict, set)) or not hasattr(tokens, "__len__"):
        raise ValueError(f"tokens must be a sequence of token ids, not {type(tokens).__name__}")
    if PyObject_CheckBuffer(tokens):
        view = memoryview(tokens)
        if view.ndim != 1:
            raise ValueError(f"tokens must have one dimension, not {view.ndim}")
        if view.format == "I":
            return view.tobytes()
        if view.format in ("i", "l", "q"):
            return pack_signed(view.tobytes(), view.itemsize)
    return pack_list(list(tokens))


cdef bytes pack_list(list tokens):
    cdef Py_ssize_t i, count = len(tokens)
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, count * TOKEN_BYTES)
    cdef uint32_t* out = <uint32_t*>PyBytes_AS_STRING(packed)
    # The items are borrowed references, since counting them would write to every token's memory.
    cdef PyObject** items = PySequence_Fast_ITEMS(tokens)
    try:
        for i in range(count):
            if PyLong_CheckExact(<object>items[i]):
                out[i] = <object>items[i]
                continue
            out[i] = index(tokens[i])
            # `index` ran Python code, during which another thread may have changed the list.
            if len(tokens) != count:
                raise ValueError("the token list changed while it was read")
            items = PySequence_Fast_ITEMS(tokens)
    except (TypeError, OverflowError):
        raise bad_token(i, tokens[i] if i < len(tokens) else None) from None
    return packed


cdef bytes pack_signed(bytes items, Py_ssize_t width):
    cdef const char* tokens = items
    cdef Py_ssize_t i, count = len(items) // width
    cdef int64_t token
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, count * TOKEN_BYTES)
    cdef uint32_t* out = <uint32_t*>PyBytes_AS_STRING(packed)
    for i in range(count):
        token = (<const int64_t*>tokens)[i] if width == 8 else (<const int32_t*>tokens)[i]
        if token >> 32:
            raise bad_token(i, token)
        out[i] = <uint32_t>token
    return packed


cdef bad_token(Py_ssize_t position, token):
    return ValueError(f"token {position} is {token!r:.40}; token ids are integers in 0..4294967295")
