from libc.stdint cimport uint64_t

cdef struct Quote:
    uint64_t tag  # the hash of the node's id, for rendezvous hashing
    double ms_per_token
    double decode_slowness  # its time for an output token, to that of a typical node
    double waiting_ms  # the part of its prefill queue that counts until it is reported done
    double ready_at_ms  # when the rest of that queue should be done
    double queued, running  # numbers of requests; `running` includes `queued`
    double engine_waiting
    double window  # how many requests it may be given, judging by its engine's last metrics
    bint has_no_slot  # its engine has a lasting queue, and enough requests in it
    double held_tokens  # the total prompt length of its running requests
    double used_tokens, capacity_tokens  # KV cache; the capacity is infinite if unknown
    double used_share
    double stored_tokens
    double size  # cache size times speed; its fair share of stored tokens is proportional

cdef class Quotes:
    cdef Quote* rows
    cdef Py_ssize_t slots
    cdef double fastest_ms_per_token  # no slot is faster


cdef inline double wait_ms(const Quote* node, double now_ms) noexcept:
    return node.waiting_ms + max(node.ready_at_ms - now_ms, 0.0)
