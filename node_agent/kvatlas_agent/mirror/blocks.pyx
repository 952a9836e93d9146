"""The blocks of one attention group: engine hash to key, parent and copies.

blocks.pyi documents each method, and test_blocks.py has the same in plain Python.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

from kvatlas_agent.mirror.claims cimport Claim, Claims, checked
from kvatlas_agent.mirror.table cimport AHEAD, Table
from kvatlas_agent.mirror.tree cimport LONG, Block, Tree, is_held
from kvatlas_core.index.banks cimport TIERS
from kvatlas_core.keys.chain cimport GRAIN, KEY_BYTES, TOKEN_BYTES, key_at

cdef enum:
    GPU = 0
    # The keys of this many removed blocks are kept, for offloads that are announced late.
    REMEMBERED = 4096
    FEWEST_DOUBTS = 131072  # up to this many withdrawn blocks are always kept


@cython.final
cdef class Blocks(Tree):
    cdef readonly Claims claims
    cdef readonly Py_ssize_t doubts
    cdef public uint64_t clock
    cdef uint64_t doubted_at
    cdef bint repeats  # whether a block that was announced twice has ever been removed
    cdef Py_ssize_t most_withdrawn
    cdef uint64_t removed[REMEMBERED]
    cdef size_t removals

    def __cinit__(self, Py_ssize_t size):
        self.claims = Claims()

    @property
    def table_bytes(self):
        return self.table.slots * self.table.width + self.claims.table.slots * sizeof(Claim)

    def ending(self, uint64_t hash):
        cdef Block* block = self.find(hash)
        if not block:
            return None
        key, tail = block.key, b""
        while block and block.phase:
            tail = (<char*>block.tokens)[:self.token_bytes] + tail
            block = self.earlier_page(block)
        return key, tail

    def holds(self, int tier, bytes hashes not None):
        cdef Block* block
        cdef Py_ssize_t i
        checked(tier)
        for i in range(len(hashes) // 8):
            block = self.find(key_at(hashes, i))
            if not block or not block.copies[tier]:
                return False
        return True

    def is_empty(self):
        cdef size_t slot
        for slot in range(self.table.slots):
            if is_held(self.at(slot)):
                return False
        return not self.doubts

    def store(self, int tier, bytes hashes not None, chain, bint once):
        cdef bytes keys = chain.keys, tokens = chain.tokens
        cdef uint64_t seed = chain.seed
        cdef Py_ssize_t i, count = len(hashes) // 8, named = chain.named
        cdef Py_ssize_t end = len(tokens) // TOKEN_BYTES - count * self.size
        cdef Block* block
        cdef Block new
        if end < 0 or len(keys) // KEY_BYTES != len(tokens) // TOKEN_BYTES // GRAIN:
            raise ValueError("the chain does not cover the blocks")
        checked(tier)
        memset(&new, 0, sizeof(Block))
        new.hash, new.adapter = chain.parent, chain.adapter
        for i in range(-AHEAD, count):  # the rounds below 0 only prefetch
            if i + AHEAD < count and not self.paged:
                self.table.prefetch(key_at(hashes, i + AHEAD))
                self.claims.table.prefetch(key_at(keys, (i + AHEAD + 1) * self.size // GRAIN - 1))
            if i < 0:
                continue
            if self.paged:
                memcpy(new.tokens, <char*>tokens + TOKEN_BYTES * end, self.token_bytes)
            end += self.size
            new.parent, new.hash, new.phase = new.hash, key_at(hashes, i), end % GRAIN
            new.key = 0 if i >= named else key_at(keys, end // GRAIN - 1) if end >= GRAIN else seed
            block = self.define(&new)
            if block.key != new.key:
                # This hash is known with another key, so it and the blocks after it cannot be given
                # these keys.
                named = 0
            if once and tier == GPU and block.copies[GPU]:
                block.repeated = block.key == new.key
            self.hold(block, tier, once or (block.key and block.key != new.key))

    def store_known(self, int tier, bytes hashes not None, list groups not None, bint once):
        cdef Py_ssize_t i, unknown = 0
        cdef Block* block
        checked(tier)
        for i in range(len(hashes) // 8):
            block = self.find(key_at(hashes, i))
            if not block or not is_held(block):
                block = self.borrow(key_at(hashes, i), groups) or self.find(key_at(hashes, i))
            if block:
                self.hold(block, tier, once)
            else:
                unknown += 1
        return unknown

    def remove(self, int tier, bytes hashes not None):
        cdef Py_ssize_t i, due, count = len(hashes) // 8
        cdef Block* block
        checked(tier)
        # The loop is pipelined: it prefetches a block, later its claim, and later removes it. The
        # rounds below 0 only prefetch.
        for i in range(-2 * AHEAD, count):
            if i + 2 * AHEAD < count:
                self.table.prefetch(key_at(hashes, i + 2 * AHEAD))
            if 0 <= i + AHEAD < count:
                # The earlier removal that will be forgotten to make room for this one.
                due = (self.removals + 1 + min(i + AHEAD, AHEAD)) % REMEMBERED
                self.table.prefetch(self.removed[due])
                if block := self.find(key_at(hashes, i + AHEAD)):
                    self.claims.table.prefetch(block.key)
            block = self.find(key_at(hashes, i)) if i >= 0 else NULL
            if not block or not (block.copies[tier] or (tier == GPU and block.doubted)):
                continue
            if block.copies[tier]:
                block.copies[tier] -= 1
            if tier == GPU:
                self.doubt(block, False)
                if block.repeated:
                    self.repeats, self.doubted_at = True, self.clock
            self.changed(block, tier)
            if not is_held(block):
                self.removals = (self.removals + 1) % REMEMBERED
                self.forget(self.removed[self.removals])
                self.removed[self.removals] = key_at(hashes, i)

    def drop(self, int tier, bytes hashes not None):
        cdef Py_ssize_t i, dropped = 0
        cdef Block* block
        checked(tier)
        for i in range(len(hashes) // 8):
            block = self.find(key_at(hashes, i))
            if block != NULL and (block.copies[tier] or (tier == GPU and block.doubted)):
                block.copies[tier] = 0
                if tier == GPU:
                    self.doubt(block, False)
                self.changed(block, tier)
                dropped += 1
        for i in range(len(hashes) // 8):
            self.forget(key_at(hashes, i))
        return dropped

    def heal(self, uint64_t hash):
        cdef Block* block = self.find(hash) if self.doubts or self.repeats else NULL
        cdef size_t steps = self.table.count  # an engine's parents could form a loop
        while steps and block and block.proven_at <= self.doubted_at:
            if block.doubted or block.repeated:
                self.hold(block, GPU, True)
            elif not block.copies[GPU]:
                break
            block.proven_at = self.clock
            block = self.find(block.parent)
            steps -= 1

    def withdraw_all(self):
        cdef Block* block
        cdef size_t slot
        cdef Py_ssize_t withdrawn = 0
        self.limit_doubts()
        for slot in range(self.table.slots):
            block = self.at(slot)
            if block.copies[GPU]:
                self.doubt(block, True)
                withdrawn += 1
            memset(block.copies, 0, TIERS)
            block.whole = 0
        self.most_withdrawn = max(self.most_withdrawn, withdrawn)
        self.claims = Claims()
        self.forget_unused()

    def withdraw(self, bytes keys not None, uint64_t since):
        cdef Table wanted = Table(8)
        cdef Block* block
        cdef size_t slot
        cdef Py_ssize_t i, withdrawn = 0
        for i in range(len(keys) // KEY_BYTES):
            wanted.insert(key_at(keys, i) or 1)
        self.limit_doubts()
        for slot in range(self.table.slots):
            block = self.at(slot)
            if block.copies[GPU] and not block.phase and wanted.find(block.key):
                block.copies[GPU] = block.proven_at > since
                self.doubt(block, not block.copies[GPU])
                self.changed(block, GPU)
                withdrawn += block.doubted
        return withdrawn

    def ban(self, adapters):
        cdef Block* block
        cdef size_t slot
        cdef int tier
        for slot in range(self.table.slots):
            block = self.at(slot)
            if block.key and block.adapter and (adapters is None or block.adapter in adapters):
                for tier in range(TIERS):
                    if block.whole >> tier & 1 and not block.phase:
                        self.claims.count_holder(block.key, tier, -1)
                block.key = block.whole = 0
                block.form = LONG
                self.record(block)

    def changed_records(self):
        self.table.shrink()
        return self.journal.take()

    def all_records(self, size_t chunk_bytes):
        cdef list chunks = []
        cdef size_t slot
        self.journal.take()
        for slot in range(self.table.slots):
            if self.at(slot).hash:
                self.at(slot).form = LONG
                self.record(self.at(slot))
            if self.journal.size >= chunk_bytes:
                chunks.append(self.journal.take())
        return [*chunks, self.journal.take()]

    def restore(self, list chunks not None):
        cdef size_t slot
        cdef Py_ssize_t start
        cdef bytes chunk
        cdef Block* block
        cdef int tier
        for chunk in chunks:
            start = 0
            while start < len(chunk):
                start += self.load(<char*>chunk + start, len(chunk) - start)
        for slot in range(self.table.slots):
            if self.at(slot).hash:
                self.link(self.at(slot))
                self.doubts += self.at(slot).doubted
        self.forget_unused()
        for slot in range(self.table.slots):
            block = self.at(slot)
            for tier in range(TIERS if block.hash else 0):
                self.refresh(block, tier)

    cdef Block* define(self, Block* new) except NULL:
        """Find or create the block of `new.hash`. A block that is in use is not redefined."""
        cdef Block* block = self.find(new.hash)
        if block:
            if block.key == new.key or is_held(block) or (self.paged and block.child):
                return block
            if block.doubted and not block.key:
                return block
            self.doubt(block, False)
            self.unlink(block)
        else:
            block = <Block*>self.table.insert(new.hash)
        memcpy(block, new, self.table.width)
        block.form = LONG
        self.link(block)
        return block

    cdef Block* borrow(self, uint64_t hash, list groups) except? NULL:
        """Define a block by the same hash in another group, which ends at the same token."""
        cdef Blocks other
        cdef Block* known
        cdef Block new
        for other in groups:
            known = other.find(hash) if other is not self else NULL
            if known and (other.size == self.size or not (self.paged or known.phase)):
                memset(&new, 0, sizeof(Block))
                new.hash, new.key, new.adapter = hash, known.key, known.adapter
                new.parent = known.parent if other.size == self.size else 0
                if self.paged:
                    new.phase = known.phase
                    memcpy(new.tokens, known.tokens, self.token_bytes)
                return self.define(&new)
        return NULL

    cdef inline int hold(self, Block* block, int tier, bint once) except -1:
        if not (once and block.copies[tier]) and block.copies[tier] < 255:
            block.copies[tier] += 1
        block.age = 0
        if tier == GPU:
            block.proven_at = self.clock
            self.doubt(block, False)
        return self.changed(block, tier)

    cdef inline void doubt(self, Block* block, bint doubted) noexcept:
        self.doubts += doubted - block.doubted
        block.doubted = doubted
        if doubted:
            self.doubted_at = self.clock

    cdef inline int changed(self, Block* block, int tier) except -1:
        self.refresh(block, tier)
        return self.record(block)

    cdef int refresh(self, Block* block, int tier) except -1:
        """Update the claim on a block's key.

        For a page, update the later pages of its grain too.
        """
        cdef bint whole = block.copies[tier] and block.key
        cdef Block* page
        if whole and self.continues_grain(block):
            page = self.find(block.parent)
            whole = page and page.whole >> tier & 1
        if whole == block.whole >> tier & 1:
            return 0
        block.whole ^= 1 << tier
        if not block.phase:
            return self.claims.count_holder(block.key, tier, 1 if whole else -1)
        page = self.find(block.child)
        while page:
            self.refresh(page, tier)
            page = self.find(page.sibling)
        return 0

    cdef int limit_doubts(self) except -1:
        """Forget all withdrawn blocks once there are too many.

        A block whose removal event was lost would otherwise be kept for ever.
        """
        cdef size_t slot
        if self.doubts <= max(2 * self.most_withdrawn, FEWEST_DOUBTS):
            return 0
        for slot in range(self.table.slots):
            if self.at(slot).doubted:
                self.doubt(self.at(slot), False)
                self.record(self.at(slot))
        return self.forget_unused()
