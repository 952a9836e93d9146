"""Every node's load, packed so that one loop can price them all. See quotes.pyi."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memset

from kvatlas_core.index.table cimport BANK_SLOTS

cdef double FOREIGN_PROMPT_TOKENS = 1_000  # the assumed length of a request that bypassed kvatlas
# This share of a queue counts until first tokens are reported, however long it should have taken.
cdef double UNTIL_REPORTED = 0.4
cdef double FULL_MS = 100  # the least wait for a node that lacks a slot or KV cache
# A saturated engine is given enough requests beyond those that it runs to replace the ones that end
# in a quarter of a scrape's period, so that no slot stays empty while the next request travels.
cdef double SPARE_SHARE = 0.25
cdef double LEAST_SPARE = 3
cdef double FULL = 0.97  # the KV cache usage at which a node counts as full


@cython.final
cdef class Quotes:
    def __cinit__(self):
        self.fastest_ms_per_token = INFINITY

    def __dealloc__(self):
        free(self.rows)

    def forget_speeds(self):
        self.fastest_ms_per_token = INFINITY

    def set(self, size_t slot, load):
        cdef Quote* node
        cdef Py_ssize_t slots = (slot // BANK_SLOTS + 1) * BANK_SLOTS
        if slots > self.slots:
            node = <Quote*>realloc(self.rows, slots * sizeof(Quote))
            if not node:
                raise MemoryError()
            memset(node + self.slots, 0, (slots - self.slots) * sizeof(Quote))
            self.rows, self.slots = node, slots
        node = self.rows + slot
        node.tag, node.ms_per_token = load.tag, 1 / <double>load.prefill_tokens_per_ms
        node.decode_slowness = load.decode_slowness
        cdef int64_t foreign_waiting = load.foreign_waiting, foreign_running = load.foreign_running
        cdef int64_t held_tokens = load.held_tokens
        cdef double unreported_ms = UNTIL_REPORTED * <double>load.queued_work * node.ms_per_token
        cdef double foreign_tokens = foreign_waiting * FOREIGN_PROMPT_TOKENS
        node.waiting_ms = unreported_ms + foreign_tokens * node.ms_per_token
        node.ready_at_ms = <double>load.ready_at * 1000 - unreported_ms
        node.queued, node.running = <int64_t>load.queued, <int64_t>load.bookings + foreign_running
        node.held_tokens = held_tokens + foreign_running * FOREIGN_PROMPT_TOKENS
        cdef double unbooked_tokens = load.unbooked_tokens
        node.used_tokens = max(held_tokens - <int64_t>load.shared_tokens + unbooked_tokens, 0.0)
        engine = load.engine
        node.capacity_tokens = (engine and engine.capacity_tokens) or INFINITY
        node.used_share = min(node.used_tokens / node.capacity_tokens, 1.0)
        self.fastest_ms_per_token = min(self.fastest_ms_per_token, node.ms_per_token)
        node.engine_waiting = engine.waiting if engine else 0
        node.window = window(engine, foreign_waiting)
        node.has_no_slot = load.is_saturated and has_no_slot(node, load)
        node.stored_tokens = load.stored_tokens
        node.size = <double>load.size_tokens / node.ms_per_token

    def soonest_ms(
        self, bytes mask not None, double tokens, double now, double lead_ms, bint by_engine
    ):
        cdef Py_ssize_t slot
        cdef double ms, soonest = INFINITY
        for slot in range(min(len(mask), self.slots)):
            if (<const char*>mask)[slot]:
                ms = start_ms(self.rows + slot, tokens, now * 1000, lead_ms, by_engine)
                soonest = min(soonest, ms)
                if not soonest:
                    break
        return soonest

    def emptier_than(self, bytes mask not None, double share):
        cdef bytearray emptier = bytearray(len(mask))
        cdef Py_ssize_t slot
        for slot in range(min(len(mask), self.slots)):
            if self.rows[slot].used_share <= share:
                emptier[slot] = (<const char*>mask)[slot]
        return bytes(emptier)


cdef double window(engine, double foreign_waiting):
    """How many requests a node may be given, judging by its engine's metrics.

    An engine with a queue is full, so it gets one more than it runs. Otherwise its load may double
    with each scrape.
    """
    if not engine:
        return INFINITY
    cdef double running = engine.running
    return running + 1 - foreign_waiting if engine.waiting else 2 * running + 2


cdef bint has_no_slot(const Quote* node, load):
    """Whether a saturated node has its spare requests, by both its metrics and our own count."""
    cdef double spare = max(LEAST_SPARE, SPARE_SHARE * <int64_t>load.recently_ended)
    cdef double waiting = node.queued + <int64_t>load.foreign_waiting
    cdef double beyond = node.running + <int64_t>load.foreign_waiting
    if load.engine:
        beyond -= <int64_t>load.engine.running
    return min(waiting, beyond) >= spare


cdef double start_ms(
    const Quote* node, double tokens, double now_ms, double lead_ms, bint by_engine
) noexcept:
    cdef double room = FULL * node.capacity_tokens
    cdef bint lacks_room = node.running and tokens <= room < node.used_tokens + tokens
    cdef double ms = wait_ms(node, now_ms)
    if by_engine and node.running < node.window:
        ms = 0
    elif by_engine:
        ms = lead_ms + FULL_MS if node.engine_waiting else min(ms, lead_ms + FULL_MS)
    # Only one prefill is ahead. Once it is due to end, the next request may queue behind it.
    elif node.queued == 1 and not node.engine_waiting:
        ms = min(ms, node.waiting_ms + node.ready_at_ms - now_ms)
    return max(ms - lead_ms, FULL_MS if lacks_room or node.has_no_slot else 0.0)
