"""One prompt against every slot of an index. match.pyi states the contract."""

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from kvatlas_core.index.promises cimport bucket_of
from kvatlas_core.index.table cimport (
    BANK_SLOTS, COMMON, LOOKAHEAD, Table, __builtin_ctzll, __builtin_popcountll, holders, prefetch
)
from kvatlas_core.keys.chain cimport KEY_BYTES, key_at, shared_keys

cdef enum:
    WORTH_SKIPPING = 8  # the fewest grains of a common prefix that are worth remembering

cdef struct Row:
    uint64_t tag
    Reach reach


@cython.final
cdef class Match:
    def __cinit__(self, list banks, Promises promises, bytes keys, Py_ssize_t grains):
        cdef Bank bank
        cdef Py_ssize_t number
        self.banks, self.promises, self.keys, self.grains = banks, promises, keys, grains
        self.packed = keys
        self.slots = len(banks) * BANK_SLOTS
        self.reaches = <Reach*>calloc(self.slots + 1, sizeof(Reach))
        if not self.reaches:
            raise MemoryError()
        for number, bank in enumerate(banks):
            for layout in bank.layouts.values():
                self.match_layout(bank, layout, self.reaches + number * BANK_SLOTS)

    def __dealloc__(self):
        free(self.reaches)
        free(self.expectations)

    def reach(self, Py_ssize_t slot):
        cdef uint32_t* grains = self.at(slot).grains
        return grains[0], grains[1], grains[2], grains[3]

    def expected(self, Py_ssize_t slot):
        self.at(slot)
        return self.expect()[slot]

    def longest(self, bytes mask not None):
        cdef Py_ssize_t slot
        cdef uint32_t longest = 0
        for slot in range(min(len(mask), self.slots)):
            if (<const uint8_t*>mask)[slot]:
                longest = max(longest, self.reaches[slot].grains[TIERS - 1])
        return longest

    def longest_expected(self, bytes mask not None):
        cdef Py_ssize_t slot
        cdef const uint8_t* considered = mask
        cdef const uint32_t* expected = self.expect()
        cdef uint32_t longest = 0
        for slot in range(min(len(mask), self.slots)):
            longest = max(longest, expected[slot] * (considered[slot] != 0))
        return longest

    def holders(self, uint32_t grains):
        cdef Py_ssize_t slot
        return [
            slot for slot in range(self.slots) if self.reaches[slot].grains[TIERS - 1] >= grains
        ]

    def hide(self, Py_ssize_t slot):
        self.at(slot).grains[:] = [0, 0, 0, 0]

    def guess(self, Py_ssize_t slot, Py_ssize_t grains):
        self.at(slot)
        self.expect()
        self.expectations[slot] = max(self.expectations[slot], min(grains, self.grains))

    def share(self, Py_ssize_t store, list readers not None):
        cdef uint32_t grains = self.at(store).grains[TIERS - 1]
        cdef Reach* reach
        self.hide(store)
        for slot in readers if grains else ():
            reach = self.at(slot)
            reach.grains[TIERS - 1] = max(reach.grains[TIERS - 1], grains)

    def extend(self, bytes rows not None, dict slots_by_tag):
        cdef Row row
        cdef Reach* reach
        cdef size_t number
        for number in range(len(rows) // sizeof(Row)):
            memcpy(&row, <const char*>rows + number * sizeof(Row), sizeof(Row))
            if row.reach.grains[TIERS - 1] <= self.grains and row.tag in slots_by_tag:
                reach = self.at(slots_by_tag[row.tag])
                if row.reach.grains[TIERS - 1] > reach.grains[TIERS - 1]:
                    reach[0] = row.reach

    def export(self, dict slots_by_tag):
        cdef bytearray rows = bytearray(len(slots_by_tag) * sizeof(Row))
        cdef Row* row = <Row*><char*>rows
        for tag, slot in slots_by_tag.items():
            row.tag, row.reach = tag, self.at(slot)[0]
            row += 1
        return bytes(rows)

    def merge(self, bytes rows not None, dict slots_by_tag):
        cdef Row row
        cdef size_t number
        for number in range(len(rows) // sizeof(Row)):
            memcpy(&row, <const char*>rows + number * sizeof(Row), sizeof(Row))
            if row.reach.grains[TIERS - 1] <= self.grains:
                if (slot := slots_by_tag.pop(row.tag, None)) is not None:
                    self.at(slot)[0] = row.reach

    cdef Reach* at(self, Py_ssize_t slot) except NULL:
        if not 0 <= slot < self.slots:
            raise IndexError(f"slot {slot} is not in this match")
        return self.reaches + slot

    cdef match_layout(self, Bank bank, Layout layout, Reach* reaches):
        cdef Py_ssize_t ends[BANK_SLOTS]
        cdef int tier, slower, group, bit
        cdef bint tier_used
        cdef uint64_t slots
        cdef bint plain = layout.groups == 1 and not layout.windows[0]
        cdef Py_ssize_t end, whole = self.grains - self.grains % layout.step
        for tier in range(TIERS):
            tier_used = False
            for group in range(layout.groups):
                tier_used |= bank.tables[group * TIERS + tier] != NULL
            if not tier_used:
                continue
            for bit in range(BANK_SLOTS):
                ends[bit] = whole
            for group in range(layout.groups):
                if not layout.windows[group]:
                    self.walk(bank, layout, group, tier, ends)
            slots = layout.slots
            while slots:
                bit = __builtin_ctzll(slots)
                slots &= slots - 1
                end = ends[bit]
                if layout.chunks[tier] > 1:
                    end = self.fit_chunks(bank, layout, tier, bit, end)
                if not plain or layout.chunks[tier] > 1:
                    end = self.fit_windows(bank, layout, tier, bit, end)
                if end > reaches[bit].grains[tier]:
                    for slower in range(tier, TIERS):
                        reaches[bit].grains[slower] = end

    cdef walk(self, Bank bank, Layout layout, int group, int tier, Py_ssize_t* ends):
        """Cut each slot's end at its first missing key in a full-attention group."""
        cdef Table** tables = &bank.tables[group * TIERS]
        cdef Py_ssize_t stride = layout.strides[group]
        cdef uint64_t lost, alive = layout.slots
        cdef bint remembers = not (group or tier) and __builtin_popcountll(alive) >= COMMON
        cdef Py_ssize_t start = 0
        if remembers and tables[0]:
            start = layout.skippable(tables[0], self.packed, self.grains)
        cdef Py_ssize_t end = start, common = start, ahead = start + stride
        cdef int bit, level
        while alive and end + stride <= self.grains:
            # Look further ahead as the match goes on: most banks drop out within a few keys.
            while ahead <= min(self.grains, end + min(end - start + stride, LOOKAHEAD * stride)):
                for level in range(tier + 1):
                    if tables[level]:
                        prefetch(tables[level], key_at(self.packed, ahead - 1), False)
                ahead += stride
            lost = alive & ~any_tier(tables, tier, key_at(self.packed, end + stride - 1))
            alive ^= lost
            while lost:
                bit = __builtin_ctzll(lost)
                lost &= lost - 1
                ends[bit] = min(ends[bit], end)
            end += stride
            common = end if alive == layout.slots else common
        if remembers and common >= start + WORTH_SKIPPING:
            layout.note_common(self.keys[:common * KEY_BYTES])

    cdef Py_ssize_t fit_chunks(
        self, Bank bank, Layout layout, int tier, int bit, Py_ssize_t end
    ) noexcept:
        """Round `end` down to whole chunks.

        The exception is a cached chunk that falls short only because a prompt's last token is
        always recomputed.
        """
        cdef Py_ssize_t over = end % layout.chunks[tier], whole = end - over + layout.chunks[tier]
        if end + layout.step > self.grains and whole <= len(self.keys) // KEY_BYTES:
            if any_tier(bank.tables, tier, key_at(self.packed, whole - 1)) >> bit & 1:
                return end
        return end - over

    cdef Py_ssize_t fit_windows(
        self, Bank bank, Layout layout, int tier, int bit, Py_ssize_t end
    ) noexcept:
        """The longest prefix up to `end` whose last keys every window group holds."""
        cdef Py_ssize_t at, first
        cdef Table** tables
        cdef int group = 0
        end -= end % layout.step
        while end and group < layout.groups:
            tables = &bank.tables[group * TIERS]
            first = max(0, end - layout.windows[group] * layout.strides[group])
            at = end
            while at > first and any_tier(tables, tier, key_at(self.packed, at - 1)) >> bit & 1:
                at -= layout.strides[group]
            if at > first:
                end = (at - 1) // layout.step * layout.step
                group = 0
            else:
                group += 1
        return end

    cdef const uint32_t* expect(self) except NULL:
        """Each slot's reach, continued by the promises that join on to it."""
        if self.expectations:
            return self.expectations
        cdef uint32_t* ends = <uint32_t*>malloc((self.slots + 1) * sizeof(uint32_t))
        cdef Py_ssize_t slot, longest = 0, position = 0
        cdef void* found
        if not ends:
            raise MemoryError()
        self.expectations = ends
        for slot in range(self.slots):
            ends[slot] = self.reaches[slot].grains[TIERS - 1]
            longest = max(longest, <Py_ssize_t>ends[slot])
        while position <= longest and position < self.grains:
            found = bucket_of(self.promises, key_at(self.packed, position))[0]
            while found:
                longest = max(longest, self.continue_by(<Promise>found, position))
                found = (<Promise>found).next
            position += 1
        return ends

    cdef Py_ssize_t continue_by(self, Promise promise, Py_ssize_t position) noexcept:
        """Extend a slot's match by a promise that starts at `position`, if the match gets that far.

        Returns where the prompt and the promise part, or 0 if the promise does not apply.
        """
        cdef Py_ssize_t end, slot = promise.slot
        if promise.start != position or promise.first_key != key_at(self.packed, position):
            return 0
        if slot >= self.slots or self.expectations[slot] < position:
            return 0
        end = min(self.grains, len(promise.keys) // KEY_BYTES)
        end = shared_keys(self.packed, promise.keys, position + 1, end)
        end -= end % (<Bank>self.banks[slot // BANK_SLOTS]).steps[slot % BANK_SLOTS]
        self.expectations[slot] = max(<Py_ssize_t>self.expectations[slot], end)
        return end


cdef inline uint64_t any_tier(Table** tables, int tier, uint64_t key) noexcept:
    cdef uint64_t mask = 0
    cdef int level
    for level in range(tier + 1):
        if tables[level]:
            mask |= holders(tables[level], key)
    return mask
