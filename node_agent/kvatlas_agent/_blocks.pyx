"""The blocks of one attention group: engine hash to key, parent and copies. See _blocks.pyi."""

from kvatlas_core.planes import plane_digest

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

cdef enum:
    GRAIN = 16
    TIERS = 4
    GPU = 0
    AHEAD = 8  # how many blocks ahead to prefetch
    REMEMBERED = 4096  # removed blocks whose keys are kept, for offloads that are announced late
    FEWEST_DOUBTS = 131072  # so many withdrawn blocks are always kept
    BLOCK_BYTES = 48  # of a record up to `child`
    PAGE_BYTES = 64  # of a record up to `tokens`

include "_table.pxi"
include "_claims.pxi"

cdef struct Block:
    uint64_t hash
    uint8_t copies[TIERS]
    uint8_t doubted  # its GPU claim was withdrawn, though it may be resident
    uint8_t form  # whether the next record must be long
    uint8_t phase  # tokens past the last whole grain
    uint8_t whole  # a bit per tier that holds it and the earlier pages of its grain
    uint64_t parent  # 0 at the start of a prompt
    uint64_t key  # of the last whole grain; 0 if no router may match the block
    uint32_t adapter
    uint64_t proven_at  # the clock when the engine last showed it to be on the GPU
    # Only pages smaller than a grain have the rest. The links stay inside one grain.
    uint64_t child
    uint64_t sibling
    uint32_t tokens[8]  # the largest page is half a grain

# A saved record is the start of its Block, so the order above is part of the store's format.
cdef enum:
    SHORT = 14  # through `form`: only the copies changed
    LONG = 36  # through `adapter`, followed by a page's tokens


cdef inline bint is_held(Block* block) noexcept:
    return block.copies[0] or block.copies[1] or block.copies[2] or block.copies[3]


@cython.final
cdef class Blocks:
    cdef Table table
    cdef Buffer journal
    cdef readonly Claims claims
    cdef readonly Py_ssize_t size, doubts
    cdef public uint64_t clock
    cdef uint64_t doubted_at
    cdef Py_ssize_t most_withdrawn
    cdef bint paged
    cdef uint64_t removed[REMEMBERED]
    cdef size_t removals

    def __cinit__(self, Py_ssize_t size):
        if size <= 0 or (size % GRAIN and GRAIN % size):
            raise ValueError(f"blocks of {size} tokens neither divide a grain nor are whole grains")
        self.size, self.paged = size, size < GRAIN
        self.table = Table(PAGE_BYTES + max(8, 4 * size) if self.paged else BLOCK_BYTES)
        self.claims, self.journal = Claims(), Buffer()

    def __len__(self):
        return self.table.count

    @property
    def table_bytes(self):
        return self.table.slots * self.table.width + self.claims.table.slots * sizeof(Claim)

    def ending(self, uint64_t hash):
        cdef Block* block = self.find(hash)
        if not block:
            return None
        key, tail = block.key, b""
        while block and block.phase:
            tail = (<char*>block.tokens)[:4 * self.size] + tail
            block = self.earlier_page(block)
        return key, tail

    def holds(self, int tier, bytes hashes not None):
        cdef Block* block
        cdef Py_ssize_t i
        checked(tier)
        for i in range(len(hashes) // 8):
            block = self.find(words(hashes)[i])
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
        cdef Py_ssize_t end = len(tokens) // 4 - count * self.size
        cdef Block* block
        cdef Block new
        if end < 0 or len(keys) // 8 != len(tokens) // 4 // GRAIN:
            raise ValueError("the chain does not cover the blocks")
        checked(tier)
        memset(&new, 0, sizeof(Block))
        new.hash, new.adapter = chain.parent, chain.adapter
        for i in range(count):
            if i + AHEAD < count and not self.paged:
                self.table.prefetch(words(hashes)[i + AHEAD])
                self.claims.table.prefetch(words(keys)[(i + AHEAD + 1) * self.size // GRAIN - 1])
            if self.paged:
                memcpy(new.tokens, PyBytes_AS_STRING(tokens) + 4 * end, 4 * self.size)
            end += self.size
            new.parent, new.hash, new.phase = new.hash, words(hashes)[i], end % GRAIN
            new.key = 0 if i >= named else words(keys)[end // GRAIN - 1] if end >= GRAIN else seed
            block = self.define(&new)
            if block.key != new.key:
                # The hash already stands for something else, and so does all that follows it.
                named = 0
            self.hold(block, tier, once or (block.key and block.key != new.key))

    def store_known(self, int tier, bytes hashes not None, list groups not None, bint once):
        cdef Py_ssize_t i, unknown = 0
        cdef Block* block
        checked(tier)
        for i in range(len(hashes) // 8):
            block = self.find(words(hashes)[i])
            if not block or not is_held(block):
                block = self.borrow(words(hashes)[i], groups) or self.find(words(hashes)[i])
            if block:
                self.hold(block, tier, once)
            else:
                unknown += 1
        return unknown

    def remove(self, int tier, bytes hashes not None):
        cdef Py_ssize_t i, count = len(hashes) // 8
        cdef Block* block
        checked(tier)
        for i in range(count):
            if i + 2 * AHEAD < count:
                self.table.prefetch(words(hashes)[i + 2 * AHEAD])
                if block := self.find(words(hashes)[i + AHEAD]):
                    self.claims.table.prefetch(block.key)
            block = self.find(words(hashes)[i])
            if not block or not (block.copies[tier] or (tier == GPU and block.doubted)):
                continue
            if block.copies[tier]:
                block.copies[tier] -= 1
            if tier == GPU:
                self.doubt(block, False)
            self.changed(block, tier)
            if not is_held(block):
                self.removals = (self.removals + 1) % REMEMBERED
                self.forget(self.removed[self.removals])
                self.removed[self.removals] = words(hashes)[i]

    def heal(self, uint64_t hash):
        cdef Block* block = self.find(hash)
        cdef size_t steps = self.table.count  # an engine's parents could form a loop
        while self.doubts and steps and block and block.proven_at <= self.doubted_at:
            if block.doubted:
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
        for i in range(len(keys) // 8):
            wanted.insert(words(keys)[i] or 1)
        self.limit_doubts()
        for slot in range(self.table.slots):
            block = self.at(slot)
            if block.copies[GPU] and not block.phase and wanted.find(block.key):
                block.copies[GPU] = block.proven_at > since
                self.doubt(block, not block.copies[GPU])
                self.changed(block, GPU)
                withdrawn += block.doubted
        return withdrawn

    def ban(self, uint32_t adapter):
        cdef Block* block
        cdef size_t slot
        cdef int tier
        for slot in range(self.table.slots):
            block = self.at(slot)
            if block.key and block.adapter == adapter:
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
                start += self.load(PyBytes_AS_STRING(chunk) + start, len(chunk) - start)
        for slot in range(self.table.slots):
            if self.at(slot).hash:
                self.link(self.at(slot))
                self.doubts += self.at(slot).doubted
        self.forget_unused()
        for slot in range(self.table.slots):
            block = self.at(slot)
            for tier in range(TIERS if block.hash else 0):
                self.refresh(block, tier)

    cdef inline Block* at(self, size_t slot) noexcept:
        return <Block*>self.table.at(slot)

    cdef inline Block* find(self, uint64_t hash) noexcept:
        return <Block*>self.table.find(hash)

    cdef inline bint continues_grain(self, Block* block) noexcept:
        return self.paged and block.phase != self.size

    cdef inline Block* earlier_page(self, Block* block) noexcept:
        return self.find(block.parent) if self.continues_grain(block) else NULL

    cdef Block* define(self, Block* new) except NULL:
        """The block of `new.hash`. What is known of one that is in use stays as it is."""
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
                    memcpy(new.tokens, known.tokens, 4 * self.size)
                return self.define(&new)
        return NULL

    cdef inline int hold(self, Block* block, int tier, bint once) except -1:
        if not (once and block.copies[tier]) and block.copies[tier] < 255:
            block.copies[tier] += 1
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

    cdef inline int record(self, Block* block) except -1:
        if block.form == SHORT:
            return self.journal.append(block, SHORT)
        self.journal.append(block, LONG)
        block.form = SHORT
        return self.journal.append(block.tokens, 4 * self.size) if self.paged else 0

    cdef Py_ssize_t load(self, const char* record, Py_ssize_t room) except -1:
        """Apply one saved record, and return its length."""
        cdef Block saved
        cdef Py_ssize_t tokens = 4 * self.size if self.paged else 0
        memset(&saved, 0, sizeof(Block))
        memcpy(&saved, record, min(room, LONG))
        if saved.form == SHORT and self.find(saved.hash):
            memcpy(self.find(saved.hash), &saved, SHORT)
            return SHORT
        if saved.form != LONG or room < LONG + tokens or not saved.hash or saved.phase % self.size:
            raise ValueError("a block's record is malformed")
        memcpy(saved.tokens, record + LONG, tokens)
        saved.whole = 0
        memcpy(self.table.insert(saved.hash), &saved, self.table.width)
        return LONG + tokens

    cdef int refresh(self, Block* block, int tier) except -1:
        """Claim or give up the block's key, or those of the pages that finish its grain."""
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

    cdef void link(self, Block* block) noexcept:
        cdef Block* earlier = self.earlier_page(block)
        if earlier and (earlier.phase + self.size) % GRAIN == block.phase:
            block.sibling, earlier.child = earlier.child, block.hash
        elif self.continues_grain(block):
            block.key = block.parent = 0

    cdef void unlink(self, Block* block) noexcept:
        cdef Block* earlier = self.earlier_page(block)
        if not earlier:
            return
        cdef uint64_t* link = &earlier.child
        while link[0] != block.hash:
            link = &self.find(link[0]).sibling
        link[0] = block.sibling

    cdef void forget(self, uint64_t hash) noexcept:
        """Erase a block if it is not in use, and the earlier pages that only it needed."""
        cdef Block* block = self.find(hash)
        while block and not (is_held(block) or block.doubted or (self.paged and block.child)):
            hash = block.parent if self.continues_grain(block) else 0
            self.unlink(block)
            self.table.erase(block)
            block = self.find(hash) if hash else NULL

    cdef int forget_unused(self) except -1:
        cdef Buffer unused = Buffer()
        cdef size_t i
        for i in range(self.table.slots):
            if self.at(i).hash and not (is_held(self.at(i)) or self.at(i).doubted):
                unused.append(self.at(i), 8)
        for i in range(unused.size // 8):
            self.forget((<uint64_t*>unused.content)[i])
        return self.table.shrink()

    cdef int limit_doubts(self) except -1:
        """Blocks whose removal was lost stay doubted for ever, so now and then all are let go."""
        cdef size_t slot
        if self.doubts <= max(2 * self.most_withdrawn, FEWEST_DOUBTS):
            return 0
        for slot in range(self.table.slots):
            if self.at(slot).doubted:
                self.doubt(self.at(slot), False)
                self.record(self.at(slot))
        return self.forget_unused()
