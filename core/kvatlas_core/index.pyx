"""Which nodes hold which keys. index.pyi states the contract.

A node has a slot, and 64 slots form a bank. A bank has one table for each plane (a tier of an
attention group), so one probe answers for 64 nodes.
"""

from math import lcm

cimport cython

include "_table.pxi"
include "_promises.pxi"

cdef enum:
    TIERS = 4
    MAX_GROUPS = 64
    PLANES = TIERS * MAX_GROUPS
    MAX_STEP = 1 << 20


@cython.final
cdef class Layout:
    """The slots of a bank whose nodes have the same attention groups."""

    cdef uint64_t slots
    cdef int groups
    cdef Py_ssize_t step  # a reusable prefix ends on a block of every group
    cdef Py_ssize_t strides[MAX_GROUPS]
    cdef Py_ssize_t windows[MAX_GROUPS]

    def __init__(self, tuple groups):
        strides = [stride for stride, _ in groups]
        if len(groups) > MAX_GROUPS:
            raise ValueError(f"{len(groups)} attention groups; at most {MAX_GROUPS} are supported")
        if not 0 < lcm(*strides) <= MAX_STEP:
            raise ValueError(f"strides of {strides} grains are out of range")
        self.groups = len(groups)
        self.step = lcm(*strides)
        for number, (stride, window) in enumerate(groups):
            self.strides[number], self.windows[number] = stride, window


@cython.final
cdef class Bank:
    cdef Table* tables[PLANES]
    cdef list planes  # those that have a table
    cdef dict layouts
    cdef Py_ssize_t steps[BANK_SLOTS]
    cdef uint64_t taken  # open, or closed and not swept yet
    cdef uint64_t closed
    cdef uint64_t sweeping
    cdef int cursor  # the next segment to tidy

    def __cinit__(self):
        self.planes = []
        self.layouts = {}

    def __dealloc__(self):
        cdef int plane
        for plane in range(PLANES):
            free_table(self.tables[plane])

    cdef Table* table(self, int plane) except NULL:
        if not self.tables[plane]:
            self.tables[plane] = <Table*>calloc(1, sizeof(Table))
            if not self.tables[plane]:
                raise MemoryError()
            self.planes.append(plane)
        return self.tables[plane]

    cdef hide(self, int bit):
        cdef Layout layout
        for groups, layout in list(self.layouts.items()):
            layout.slots &= ~(1ULL << bit)
            if not layout.slots:
                del self.layouts[groups]

    cdef Py_ssize_t tidy(self, Py_ssize_t budget) except? -1:
        cdef int plane
        if self.cursor == 0:
            self.sweeping = self.closed
        while self.cursor < SEGMENTS:
            if budget <= 0:
                return 0
            for plane in self.planes:
                budget -= tidy_segment(self.tables[plane], self.cursor, self.sweeping)
            self.cursor += 1
        self.cursor = 0
        self.taken &= ~self.sweeping
        self.closed &= ~self.sweeping
        return budget


@cython.final
cdef class Index:
    cdef list banks
    cdef Promises promises

    def __cinit__(self):
        self.banks = []
        self.promises = Promises()

    @property
    def slots(self):
        return len(self.banks) * BANK_SLOTS

    @property
    def nbytes(self):
        cdef Bank bank
        cdef size_t total = 0
        cdef int plane
        for bank in self.banks:
            for plane in bank.planes:
                total += sizeof(Table) + bank.tables[plane].capacity * sizeof(Entry)
        return total

    def open(self):
        cdef Bank bank
        cdef int bit
        for number, bank in enumerate(self.banks):
            if ~bank.taken:
                bit = __builtin_ctzll(~bank.taken)
                bank.taken |= 1ULL << bit
                bank.steps[bit] = 1
                return number * BANK_SLOTS + bit
        self.banks.append(Bank())
        return self.open()

    def close(self, Py_ssize_t slot):
        cdef Bank bank = self.bank(slot)
        cdef int plane, bit = slot % BANK_SLOTS
        bank.hide(bit)
        self.void(slot)
        for plane in bank.planes:
            if bank.tables[plane].counts[bit]:
                bank.closed |= 1ULL << bit
            bank.tables[plane].counts[bit] = bank.tables[plane].folds[bit] = 0
        if not bank.closed >> bit & 1:
            bank.taken &= ~(1ULL << bit)

    def describe(self, Py_ssize_t slot, tuple groups, bint visible):
        cdef Bank bank = self.bank(slot)
        cdef Layout layout = Layout(groups)
        bank.hide(slot % BANK_SLOTS)
        bank.steps[slot % BANK_SLOTS] = layout.step
        if visible and groups:
            layout = bank.layouts.setdefault(groups, layout)
            layout.slots |= 1ULL << slot % BANK_SLOTS

    def add(self, Py_ssize_t slot, tier, group, bytes keys not None):
        self.change(slot, plane_of(tier, group), keys, True)

    def remove(self, Py_ssize_t slot, tier, group, bytes keys not None):
        self.change(slot, plane_of(tier, group), keys, False)

    def promise(self, Py_ssize_t slot, bytes keys not None, size_t start):
        self.bank(slot)
        return self.promises.add(slot, keys, start) if start < <size_t>len(keys) // 8 else None

    def retract(self, Promise promise not None):
        self.promises.remove(promise)

    def void(self, slot=None):
        first, end = (0, self.slots) if slot is None else (slot, slot + 1)
        self.promises.void_slots(first, end)

    def planes(self, Py_ssize_t slot):
        cdef Bank bank = self.bank(slot)
        cdef int plane, bit = slot % BANK_SLOTS
        held = []
        for plane in bank.planes:
            if bank.tables[plane].counts[bit]:
                count, folded = bank.tables[plane].counts[bit], bank.tables[plane].folds[bit]
                held.append((plane % TIERS, plane // TIERS, count, folded))
        return held

    def match(self, bytes keys not None, size_t grains):
        return Match(self.banks, self.promises, keys, min(grains, <size_t>len(keys) // 8))

    def tidy(self, Py_ssize_t budget):
        cdef Bank bank
        for bank in self.banks:
            budget = bank.tidy(budget)
            if budget <= 0 or bank.closed:
                return True
        return False

    cdef Bank bank(self, Py_ssize_t slot):
        cdef Bank bank
        if 0 <= slot < len(self.banks) * BANK_SLOTS:
            bank = self.banks[slot // BANK_SLOTS]
            if (bank.taken & ~bank.closed) >> slot % BANK_SLOTS & 1:
                return bank
        raise IndexError(f"slot {slot} is not open")

    cdef change(self, Py_ssize_t slot, int plane, bytes keys, bint adding):
        if len(keys) % 8:
            raise ValueError(f"{len(keys)} bytes are not a whole number of keys")
        cdef Table* table = self.bank(slot).table(plane)
        cdef const uint8_t* packed = keys
        cdef Py_ssize_t at, count = len(keys) // 8
        for at in range(min(LOOKAHEAD, count)):
            prefetch(table, key_at(packed, at), True)
        for at in range(count):
            if at + LOOKAHEAD < count:
                prefetch(table, key_at(packed, at + LOOKAHEAD), True)
            if adding:
                insert(table, slot % BANK_SLOTS, key_at(packed, at))
            else:
                discard(table, slot % BANK_SLOTS, key_at(packed, at))


cdef int plane_of(tier, group) except -1:
    if not (0 <= tier < TIERS and 0 <= group < MAX_GROUPS):
        raise ValueError(f"there is no plane for tier {tier} and group {group}")
    return group * TIERS + tier


include "_match.pxi"
include "_survey.pxi"
