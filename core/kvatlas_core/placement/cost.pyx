"""What running a request on each node would cost, in milliseconds. See cost.pyi.

`cost_of` is the whole formula, and each term is one function below it. docs/concepts/placement.md gives the
reasons.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc

from kvatlas_core.index.match cimport Match
from kvatlas_core.index.table cimport scatter
from kvatlas_core.placement.quotes cimport Quote, Quotes, wait_ms

from kvatlas_core.placement.offers import Cost

cdef double STEP_TOKENS = 8_192  # the tokens that an engine prefills in one step
cdef double UNKNOWN = -1
cdef double NEVER_MS = 3_600_000
# A node's queue that is this overdue has most likely finished without being reported.
cdef double OVERDUE_MS = 5_000
# These are in tokens of prefill, so that they scale with the hardware.
cdef double PER_RUNNING_REQUEST = 20
cdef double PER_HELD_TOKEN = 0.03
cdef double CROWDING_TOKENS = 8_192

cdef struct Ask:  # the inputs that are the same for every node
    double now_ms, tokens, grain, price, slack_tokens
    double typical_ms_per_token, slope, p90_ms, residual_ms
    double reply_ms  # the time that this reply should take on a typical node
    double cpu_ms_per_token, disk_ms_per_token, external_ms_per_token
    double decode_weight, crowding_weight, sharing_weight, tail_weight, balance_weight
    double fair_fill  # the pool's recently stored tokens per unit of node size
    bint decode_only

cdef struct Overlap:  # what one node has cached of the request, and how far away it is
    double cached_tokens, cpu_tokens, disk_tokens, external_tokens, network_ms

cdef struct Terms:
    double queue, prefill, reload, network, decode, recompute, tail, crowding, sharing, balance


cdef inline Terms cost_of(const Ask* ask, const Quote* node, const Overlap* overlap) noexcept:
    cdef double work = work_of(ask, overlap.cached_tokens)
    cdef Terms ms = Terms(
        queue=wait_for_room(ask, node, overlap),
        prefill=0,
        reload=reload(ask, overlap),
        network=overlap.network_ms,
        decode=decode(ask, node),
        recompute=0,
        tail=0,
        crowding=crowding(ask, node, work),
        sharing=0,
        balance=0,
    )
    if ask.decode_only:  # a decode node receives the KV by transfer, about as fast as from CPU
        ms.reload += (ask.tokens - overlap.cached_tokens) * ask.cpu_ms_per_token
    else:
        ms.queue += wait_ms(node, ask.now_ms)
        ms.prefill = work * node.ms_per_token
        ms.recompute = recompute(ask, work)
        ms.tail = tail(ask, ms.queue + ms.prefill + ms.reload)
        ms.sharing = sharing(ask, node, work)
        ms.balance = balance(ask, node)
    return ms


cdef inline double work_of(const Ask* ask, double cached_tokens) noexcept:
    """The prefill work: the uncached tokens, each weighted by its position in the context."""
    return (ask.tokens - cached_tokens) * (1 + ask.slope * (ask.tokens + cached_tokens) / 2)


cdef inline double wait_for_room(
    const Ask* ask, const Quote* node, const Overlap* overlap
) noexcept:
    """The wait for KV cache space, which is freed only as whole running requests end.

    What the GPU has cached needs no more room: on a node that is this full, it is in use already.
    """
    cdef double slower = overlap.cpu_tokens + overlap.disk_tokens + overlap.external_tokens
    cdef double needed = node.used_tokens + ask.tokens - overlap.cached_tokens + slower
    if max(needed, ask.tokens) <= node.capacity_tokens:
        return 0
    cdef double lacking = needed / node.capacity_tokens - 1
    cdef double one_request = 1 / max(node.running - node.queued, 1.0) if node.running else 0
    return max(lacking, one_request) * ask.residual_ms + NEVER_MS * (
        ask.tokens > node.capacity_tokens
    )


cdef inline double reload(const Ask* ask, const Overlap* overlap) noexcept:
    return (
        overlap.cpu_tokens * ask.cpu_ms_per_token
        + overlap.disk_tokens * ask.disk_ms_per_token
        + overlap.external_tokens * ask.external_ms_per_token
    )


cdef inline double decode(const Ask* ask, const Quote* node) noexcept:
    """Decoding is slower on a busy node, since each step reads the KV of all running requests.

    That load weighs more on a node that is slow at prefill or at decoding. A decode node's slowness
    also counts for the whole reply. Elsewhere it does not, since crowding the fast nodes would delay
    first tokens.
    """
    cdef double tokens = node.running * PER_RUNNING_REQUEST + node.held_tokens * PER_HELD_TOKEN
    cdef double ms = tokens * node.ms_per_token
    if node.decode_slowness > 1:
        ms = max(ms, tokens * ask.typical_ms_per_token * node.decode_slowness)
        ms += ask.decode_only * ask.reply_ms * (node.decode_slowness - 1)
    return ask.decode_weight * ms


cdef inline double recompute(const Ask* ask, double work) noexcept:
    """The cost of this prefill to other requests.

    It uses a typical node's speed, since the prefill term already penalizes a slow node.
    """
    return ask.price * work * ask.typical_ms_per_token


cdef inline double tail(const Ask* ask, double first_token_ms) noexcept:
    cdef double late_ms = first_token_ms - max(ask.p90_ms, STEP_TOKENS * ask.typical_ms_per_token)
    return ask.tail_weight * min(max(late_ms, 0.0), 3 * ask.p90_ms)


cdef inline double crowding(const Ask* ask, const Quote* node, double work) noexcept:
    """The cost of KV pressure: running requests displace the prefix cache and delay later turns."""
    cdef double tokens = node.used_share * node.used_share * (work + CROWDING_TOKENS)
    return ask.crowding_weight * tokens * node.ms_per_token


cdef inline double sharing(const Ask* ask, const Quote* node, double work) noexcept:
    """The delay to the node's queued requests, whose prefill shares a step with this one."""
    if ask.now_ms > node.ready_at_ms + node.waiting_ms + OVERDUE_MS:
        return 0
    return ask.sharing_weight * node.queued * min(work, STEP_TOKENS) * node.ms_per_token


cdef inline double balance(const Ask* ask, const Quote* node) noexcept:
    """The penalty for a node that has stored more than its fair share.

    Caches that turn over at the same pace keep as much as a single large cache would.
    """
    cdef double excess = node.stored_tokens - 1.15 * ask.fair_fill * node.size - ask.slack_tokens
    return imbalance_ms(ask, node, excess) if excess > 0 else 0


cdef inline double imbalance_ms(const Ask* ask, const Quote* node, double tokens) noexcept:
    """The price of an imbalance. It rises faster for a small cache, which thrashes sooner."""
    cdef double growth = 1 + 20 * tokens / (node.size * node.ms_per_token)
    return ask.balance_weight * tokens * growth * ask.typical_ms_per_token


cdef inline double ms_per_token(double measured_per_ms, double assumed_per_s) noexcept:
    return 1 / measured_per_ms if measured_per_ms else 1000 / assumed_per_s


cdef inline double total(Terms ms) noexcept:
    return (
        ms.queue + ms.prefill + ms.reload + ms.network + ms.decode + ms.recompute + ms.tail
        + ms.crowding + ms.sharing + ms.balance
    )


@cython.final
cdef class Costs:
    cdef Ask ask
    cdef Quotes quotes
    cdef Match match
    cdef const uint32_t* expected  # expected grains by slot; owned by `match`
    cdef bytes mask, network_ms
    cdef Py_ssize_t slots, best
    cdef double* totals  # by slot; UNKNOWN until needed

    def __cinit__(
        self,
        Quotes quotes not None,
        Match match not None,
        bytes mask not None,
        bytes network_ms not None,
        demand,
        estimates,
        settings,
        double now,
        bint decode_only,
    ):
        cdef Ask* ask = &self.ask
        weights, averages = settings.weights, estimates.averages
        ask.now_ms, ask.decode_only = now * 1000, decode_only
        ask.tokens, ask.grain, ask.price = demand.tokens, demand.grain, demand.price
        ask.slack_tokens = 2 * demand.new_tokens
        ask.typical_ms_per_token = 1 / <double>averages.tokens_per_ms
        ask.slope, ask.p90_ms = averages.slope, averages.p90_ms
        ask.residual_ms = averages.residual_ms
        if decode_only:
            decoding = estimates.decoding
            ask.reply_ms = min(decoding.output_tokens, demand.most_output) * decoding.ms_per_token
        _, cpu, disk, external = estimates.reloads.tokens_per_ms
        ask.cpu_ms_per_token = ms_per_token(cpu, settings.cpu_tokens_per_s)
        ask.disk_ms_per_token = ms_per_token(disk, settings.disk_tokens_per_s)
        ask.external_ms_per_token = ms_per_token(external, settings.external_tokens_per_s)
        ask.decode_weight, ask.crowding_weight = weights.decode, weights.crowding
        ask.sharing_weight = weights.sharing
        ask.tail_weight, ask.balance_weight = demand.tail, demand.balance
        self.quotes, self.match, self.mask, self.network_ms = quotes, match, mask, network_ms
        self.expected = match.expect()
        self.slots = min(len(mask), quotes.slots, match.slots)
        assert len(network_ms) >= self.slots * <Py_ssize_t>sizeof(double)
        self.totals = <double*>malloc((self.slots + 1) * sizeof(double))
        if not self.totals:
            raise MemoryError()
        if demand.opens_conversation:
            self.find_fair_fill()
        self.find_cheapest()

    def __dealloc__(self):
        free(self.totals)

    def terms(self, Py_ssize_t slot):
        cdef Terms ms = self.terms_of(self.checked(slot))
        return Cost(
            queue_ms=ms.queue,
            prefill_ms=ms.prefill,
            reload_ms=ms.reload,
            network_ms=ms.network,
            decode_ms=ms.decode,
            recompute_ms=ms.recompute,
            tail_ms=ms.tail,
            crowding_ms=ms.crowding,
            sharing_ms=ms.sharing,
            balance_ms=ms.balance,
        )

    def total_ms(self, Py_ssize_t slot):
        return self.total_of(self.checked(slot))

    def cheapest(self, Py_ssize_t count):
        cdef const uint8_t* mask = self.mask
        cdef Py_ssize_t slot, rank
        cdef list best = []
        cdef double limit = INFINITY
        if count == 1:
            return [self.best]
        for slot in range(self.slots):
            if mask[slot] and self.least_ms(slot) <= limit and self.total_of(slot) <= limit:
                rank = len(best)
                while rank and self.before(slot, best[rank - 1]):
                    rank -= 1
                if rank < count:
                    best.insert(rank, slot)
                    del best[count:]
                    if len(best) == count:
                        limit = self.totals[<Py_ssize_t>best[count - 1]]
        return best

    def by_hash(self, uint64_t family, double tolerance_ms):
        cdef const uint8_t* mask = self.mask
        cdef Terms ms, best = self.terms_of(self.best)
        cdef Py_ssize_t slot, chosen = self.best
        cdef uint64_t score, highest = 0
        family = scatter(family)
        for slot in range(self.slots):
            if not mask[slot] or self.expected[slot] < self.expected[self.best]:
                continue
            score = scatter(self.quotes.rows[slot].tag ^ family)
            if score >= highest and self.total_of(slot) <= self.totals[self.best] + tolerance_ms:
                ms = self.terms_of(slot)
                if not ms.balance and ms.reload <= best.reload and ms.network <= best.network:
                    chosen, highest = slot, score
        return chosen

    def underused(self):
        cdef const uint8_t* mask = self.mask
        cdef const double* network_ms = <const double*><const char*>self.network_ms
        cdef Py_ssize_t slot, chosen = self.best
        cdef double fair, ms, lowest = self.totals[self.best]
        cdef Quote* node
        for slot in range(self.slots):
            node = self.quotes.rows + slot
            fair = self.ask.fair_fill * node.size - self.ask.slack_tokens
            if mask[slot] and 2 * node.stored_tokens < fair:
                ms = self.total_of(slot) - imbalance_ms(&self.ask, node, fair - node.stored_tokens)
                if ms < lowest and network_ms[slot] <= network_ms[self.best]:
                    if self.expected[slot] < self.expected[self.best]:
                        chosen, lowest = slot, ms
        return chosen

    cdef Py_ssize_t checked(self, Py_ssize_t slot) except -1:
        if not 0 <= slot < self.slots:
            raise IndexError(f"slot {slot} has no cost")
        return slot

    cdef inline Terms terms_of(self, Py_ssize_t slot) noexcept:
        cdef const uint32_t* reach = self.match.reaches[slot].grains
        cdef double grain = self.ask.grain
        cdef Overlap overlap = Overlap(
            cached_tokens=self.expected[slot] * grain,
            cpu_tokens=(reach[1] - reach[0]) * grain,
            disk_tokens=(reach[2] - reach[1]) * grain,
            external_tokens=(reach[3] - reach[2]) * grain,
            network_ms=(<const double*><const char*>self.network_ms)[slot],
        )
        return cost_of(&self.ask, self.quotes.rows + slot, &overlap)

    cdef void find_fair_fill(self) noexcept:
        """Compute the fair share of stored tokens among the nearest eligible nodes.

        Nodes further away are left out, so that an empty cache draws no traffic to another zone.
        """
        cdef const uint8_t* mask = self.mask
        cdef const double* network_ms = <const double*><const char*>self.network_ms
        cdef double stored = 0, size = 1, nearest = INFINITY
        cdef Py_ssize_t slot
        for slot in range(self.slots):
            if mask[slot] and network_ms[slot] <= nearest:
                if network_ms[slot] < nearest:
                    stored, size, nearest = 0, 0, network_ms[slot]
                stored += self.quotes.rows[slot].stored_tokens
                size += self.quotes.rows[slot].size
        self.ask.fair_fill = stored / size

    cdef find_cheapest(self):
        """Find the cheapest slot without costing them all.

        The node with the longest cached prefix is costed first. Most others could not beat it even
        if they were idle, so they are skipped.
        """
        cdef const uint8_t* mask = self.mask
        cdef const uint32_t* expected = self.expected
        cdef Py_ssize_t slot, best = -1, longest = -1, too_short = -1
        for slot in range(self.slots):
            self.totals[slot] = UNKNOWN
            if mask[slot] and expected[slot] > longest:
                best, longest = slot, expected[slot]
        self.total_of(self.checked(best))
        for slot in range(self.slots):
            if expected[slot] <= too_short or not mask[slot]:
                continue
            if self.least_ms(slot) > self.totals[best]:
                too_short = expected[slot]  # any shorter prefix has a still higher lower bound
                continue
            self.total_of(slot)
            if self.before(slot, best):
                best = slot
        self.best = best

    cdef inline double least_ms(self, Py_ssize_t slot) noexcept:
        """A lower bound on the slot's cost: that of the fastest node, idle, with the same prefix.
        """
        cdef double work = work_of(&self.ask, self.expected[slot] * self.ask.grain)
        if self.ask.decode_only:
            return 0
        return work * self.quotes.fastest_ms_per_token + recompute(&self.ask, work)

    cdef inline double total_of(self, Py_ssize_t slot) noexcept:
        if self.totals[slot] == UNKNOWN:
            self.totals[slot] = total(self.terms_of(slot))
        return self.totals[slot]

    cdef inline bint before(self, Py_ssize_t slot, Py_ssize_t other) noexcept:
        if self.totals[slot] != self.totals[other]:
            return self.totals[slot] < self.totals[other]
        cdef double stored = self.quotes.rows[slot].stored_tokens
        cdef double other_stored = self.quotes.rows[other].stored_tokens
        return stored < other_stored or (stored == other_stored and slot < other)
