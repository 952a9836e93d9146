from libc.stdint cimport uint8_t, uint32_t, uint64_t

from kvatlas_agent.mirror.table cimport Buffer, Table
from kvatlas_core.index.banks cimport TIERS

cdef struct Block:
    uint64_t hash
    uint8_t copies[TIERS]
    uint8_t doubted  # its GPU claim was withdrawn, though it may be resident
    uint8_t form  # SHORT or LONG: the form of this block's next saved record
    uint8_t phase  # tokens past the last whole grain
    uint8_t whole  # a bit per tier that holds it and the earlier pages of its grain
    uint64_t parent  # 0 at the start of a prompt
    uint64_t key  # of the last whole grain; 0 if no router may match the block
    uint32_t adapter
    uint8_t repeated  # it was announced again on the GPU, perhaps as a real copy
    uint8_t age  # calls of `aged` since the block was last seen in use
    uint64_t proven_at  # the clock when the engine last showed it to be on the GPU
    # Only pages, the blocks smaller than a grain, have the fields below. `child` and `sibling` link
    # pages within one grain.
    uint64_t child
    uint64_t sibling
    uint32_t tokens[8]  # the largest page is half a grain

cdef enum:
    BLOCK_BYTES = 48  # up to `child`
    PAGE_BYTES = 64  # up to `tokens`

# A saved record is the start of its Block, so the order above is part of the store's format.
cdef enum:
    SHORT = 14  # through `form`: only the copies changed
    LONG = 36  # through `adapter`, followed by a page's tokens


cdef inline bint is_held(Block* block) noexcept:
    return block.copies[0] or block.copies[1] or block.copies[2] or block.copies[3]


cdef class Tree:
    cdef Table table
    cdef Buffer journal
    cdef readonly Py_ssize_t size
    cdef bint paged
    cdef Py_ssize_t token_bytes  # the bytes of tokens in a record; 0 unless blocks are pages
    cdef void link(self, Block* block) noexcept
    cdef void unlink(self, Block* block) noexcept
    cdef void forget(self, uint64_t hash) noexcept
    cdef int forget_unused(self) except -1
    cdef Py_ssize_t load(self, const char* record, Py_ssize_t room) except -1

    cdef inline Block* at(self, size_t slot) noexcept:
        return <Block*>self.table.at(slot)

    cdef inline Block* find(self, uint64_t hash) noexcept:
        return <Block*>self.table.find(hash)

    cdef inline bint continues_grain(self, Block* block) noexcept:
        return self.paged and block.phase != self.size

    cdef inline Block* earlier_page(self, Block* block) noexcept:
        return self.find(block.parent) if self.continues_grain(block) else NULL

    cdef inline int record(self, Block* block) except -1:
        if block.form == SHORT:
            return self.journal.append(block, SHORT)
        self.journal.append(block, LONG)
        block.form = SHORT
        return self.journal.append(block.tokens, self.token_bytes)
