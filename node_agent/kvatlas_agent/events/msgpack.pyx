"""The bulky parts of an engine's batches, read without an object per token or per removal."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsUnsignedLongLongMask
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from kvatlas_core.keys.chain cimport TOKEN_BYTES

cdef extern from *:
    uint32_t __builtin_bswap32(uint32_t)
    void* memmem(const void*, size_t, const void*, size_t)

cdef struct Reader:
    const uint8_t* at
    const uint8_t* end

cdef enum:
    ARRAY_HEADER = 5  # bytes, in its longest form

cdef bytes MAP_START = b"\xa4type\xacBlockRemoved\xacblock_hashes\x91"
cdef bytes ARRAY_START = b"\xacBlockRemoved\x91"


cdef inline uint64_t scramble(uint64_t value) noexcept:
    """One to one, so distinct hashes stay distinct. Tables take 0 for an empty slot."""
    value = (value + 0x9E3779B97F4A7C15ULL) * 0xBF58476D1CE4E5B9ULL
    return (value ^ (value >> 31)) or 1


cpdef uint64_t hash_id(engine_hash) except 0:
    cdef uint64_t word, folded = 0
    cdef Py_ssize_t start, size
    if type(engine_hash) is not bytes:
        return scramble(PyLong_AsUnsignedLongLongMask(engine_hash))
    size = len(<bytes>engine_hash)
    for start in range(0, size, 8):
        word = 0
        memcpy(&word, PyBytes_AS_STRING(engine_hash) + start, min(8, size - start))
        folded = scramble(folded ^ word)
    return scramble(folded + size)


def pack_hashes(list hashes not None):
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, len(hashes) * 8)
    cdef uint64_t* out = <uint64_t*>PyBytes_AS_STRING(packed)
    cdef Py_ssize_t i
    for i in range(len(hashes)):
        out[i] = hash_id(hashes[i])
    return packed


def split_hashes(bytes hashes not None, Py_ssize_t pieces):
    if pieces == 1:
        return hashes
    cdef Py_ssize_t i, piece, count = len(hashes) // 8
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, count * pieces * 8)
    cdef const uint64_t* whole = <const uint64_t*>PyBytes_AS_STRING(hashes)
    cdef uint64_t* out = <uint64_t*>PyBytes_AS_STRING(packed)
    for i in range(count):
        for piece in range(pieces):
            out[i * pieces + piece] = scramble(whole[i] + piece) if piece < pieces - 1 else whole[i]
    return packed


def pack_token_ids(raw):
    cdef Py_buffer view
    PyObject_GetBuffer(raw, &view, PyBUF_SIMPLE)
    try:
        return read_tokens(Reader(<const uint8_t*>view.buf, <const uint8_t*>view.buf + view.len))
    finally:
        PyBuffer_Release(&view)


cdef tuple read_tokens(Reader reader):
    if reader.at == reader.end or reader.at[0] == 0xC0:
        return b"", False
    cdef Py_ssize_t i, count = read_length(&reader)
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, count * TOKEN_BYTES)
    cdef uint32_t* out = <uint32_t*>PyBytes_AS_STRING(packed)
    cdef bint pairs = count and reader.at[0] == 0x92
    for i in range(count):
        if pairs and read_length(&reader) != 2:
            raise ValueError("token_ids mixes pairs with other arrays")
        out[i] = read_token(&reader)
        if pairs:
            read_token(&reader)
    return packed, pairs


cdef inline long long read_big_endian(Reader* reader, int size) except -1:
    cdef uint64_t value = 0
    cdef int i
    if reader.end - reader.at < size:
        raise ValueError("token_ids is cut short")
    for i in range(size):
        value = value << 8 | reader.at[i]
    reader.at += size
    if value >> 32:
        raise ValueError("a token id is outside 0..4294967295")
    return value


cdef inline Py_ssize_t read_length(Reader* reader) except -1:
    cdef Py_ssize_t length, marker = read_big_endian(reader, 1)
    if marker >> 4 == 0x9:
        length = marker & 0xF
    elif marker == 0xDC or marker == 0xDD:
        length = read_big_endian(reader, 2 if marker == 0xDC else 4)
    else:
        raise ValueError("token_ids is not an array")
    if length > reader.end - reader.at:
        raise ValueError("token_ids is cut short")
    return length


cdef inline long long read_token(Reader* reader) except -1:
    cdef uint32_t word, narrow
    if reader.end - reader.at >= 5 and <uint8_t>(reader.at[0] - 0xCD) < 2:
        # Most tokens take 16 or 32 bits, in no order that a branch could predict.
        memcpy(&word, reader.at + 1, 4)
        narrow = reader.at[0] & 1
        reader.at += 5 - 2 * narrow
        return __builtin_bswap32(word) >> 16 * narrow
    cdef int marker = read_big_endian(reader, 1)
    if marker < 0x80:
        return marker
    # The other unsigned widths, and the signed ones if the sign bit is clear.
    cdef bint positive = marker < 0xD0 or (reader.at < reader.end and reader.at[0] < 0x80)
    if 0xCC <= marker <= 0xD3 and positive:
        return read_big_endian(reader, 1 << (marker & 3))
    raise ValueError("a token id is not an integer in 0..4294967295")


def merge_removals(bytes payload not None):
    """vLLM sends an event for each removed block. Decoding each would double the agent's work."""
    if not (contains(payload, MAP_START) or contains(payload, ARRAY_START)):
        return payload
    try:
        return rewrite(payload)
    except ValueError:
        return payload  # the decoder says what is wrong with it


cdef bint contains(bytes payload, bytes part) noexcept:
    return memmem(<char*>payload, len(payload), <char*>part, len(part)) != NULL


cdef bytes rewrite(bytes payload):
    cdef const uint8_t* start = payload
    cdef Reader reader = Reader(start, start + len(payload))
    cdef Py_ssize_t left, events = 0
    if read_length(&reader) < 2:
        return payload
    # Only array headers grow, each by at most 4 bytes, and a removal takes more than that.
    cdef bytes room = PyBytes_FromStringAndSize(NULL, 2 * len(payload) + ARRAY_HEADER)
    cdef uint8_t* first = <uint8_t*>PyBytes_AS_STRING(room)
    skip(&reader)  # the time
    cdef uint8_t* header = put(first, start, reader.at)
    cdef uint8_t* out = header + ARRAY_HEADER
    left = read_length(&reader)
    while left:
        left -= copy_run(&reader, left, &out)
        events += 1
    put_array_header(header, events)
    return first[:put(out, reader.at, reader.end) - first]


cdef Py_ssize_t copy_run(Reader* reader, Py_ssize_t most, uint8_t** out) except -1:
    """Copy one event, merged with those after it that differ only in their one hash."""
    cdef const uint8_t* event = reader.at
    skip(reader)
    cdef bytes opening = MAP_START if event[0] >> 4 == 0x8 else ARRAY_START
    cdef Py_ssize_t head = 1 + len(opening), count = 1
    cdef bint may_merge = 0x82 <= event[0] <= 0x9F and reader.at - event > head
    if not may_merge or memcmp(event + 1, <char*>opening, head - 1):
        out[0] = put(out[0], event, reader.at)
        return 1
    cdef Reader ahead = Reader(event + head, reader.end)
    skip(&ahead)
    cdef const uint8_t* rest = ahead.at
    cdef Py_ssize_t tail = reader.at - rest
    cdef uint8_t* header = put(out[0], event, event + head - 1)
    out[0] = put(header + ARRAY_HEADER, event + head, rest)
    while count < most and reader.end - reader.at > head and not memcmp(reader.at, event, head):
        ahead.at = reader.at + head
        skip(&ahead)
        if reader.end - ahead.at < tail or memcmp(ahead.at, rest, tail):
            break
        out[0] = put(out[0], reader.at + head, ahead.at)
        reader.at = ahead.at + tail
        count += 1
    put_array_header(header, count)
    out[0] = put(out[0], rest, rest + tail)
    return count


cdef inline uint8_t* put(uint8_t* out, const uint8_t* start, const uint8_t* end) noexcept:
    memcpy(out, start, end - start)
    return out + (end - start)


cdef inline void put_array_header(uint8_t* out, uint32_t count) noexcept:
    cdef uint32_t big_endian = __builtin_bswap32(count)
    out[0] = 0xDD
    memcpy(out + 1, &big_endian, 4)


cdef int skip(Reader* reader) except -1:
    """Move past one msgpack value."""
    cdef long long size, left = 1
    cdef int marker
    while left:
        left -= 1
        if reader.end - reader.at >= 5 and <uint8_t>(reader.at[0] - 0xCD) < 2:
            read_token(reader)
            continue
        marker, size = read_big_endian(reader, 1), 0
        if 0x80 <= marker <= 0x9F:  # a short map or array
            left += (marker & 0xF) * (2 if marker < 0x90 else 1)
        elif 0xA0 <= marker <= 0xBF:  # a short string
            size = marker & 0x1F
        elif 0xCA <= marker <= 0xD3:  # a number
            size = 1 << (marker & 3)
        elif 0xC4 <= marker <= 0xC6 or 0xD9 <= marker <= 0xDB:  # bytes or a string
            size = read_big_endian(reader, 1 << (marker - (0xC4 if marker < 0xD9 else 0xD9)))
        elif 0xDC <= marker <= 0xDF:  # an array or a map
            left += read_big_endian(reader, 2 << (marker & 1)) * (2 if marker > 0xDD else 1)
        elif 0xC7 <= marker <= 0xD8:
            raise ValueError("no engine sends an extension type")
        if size > reader.end - reader.at or left > reader.end - reader.at:
            raise ValueError("the batch is cut short")
        reader.at += size
    return 0
