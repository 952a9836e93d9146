"""The keys that one attention group claims on each tier, and how they changed."""

from kvatlas_agent.mirror.table cimport AHEAD
from kvatlas_core.keys.chain cimport key_at

from kvatlas_core.index.planes import plane_digest


cdef class Claims:
    def __cinit__(self):
        self.table = Table(sizeof(Claim))
        self.touched = Buffer()

    def publish(self):
        cdef bytes touched = self.touched.take()
        cdef list changes = [None] * (2 * TIERS)  # per tier, the removed keys and the added
        cdef Py_ssize_t i, count = len(touched) // KEY_BYTES
        cdef Claim* claim
        cdef int tier, held
        for i in range(-AHEAD, count):  # the rounds below 0 only prefetch
            if i + AHEAD < count:
                self.table.prefetch(key_at(touched, i + AHEAD))
            claim = <Claim*>self.table.find(key_at(touched, i)) if i >= 0 else NULL
            if not claim:
                continue
            for tier in range(TIERS):
                held = claim.holders[tier] > 0
                if held != claim.published >> tier & 1:
                    claim.published ^= 1 << tier
                    self.folded[tier] ^= claim.key
                    self.counts[tier] += 1 if held else -1
                    if changes[2 * tier] is None:
                        changes[2 * tier], changes[2 * tier + 1] = Buffer(), Buffer()
                    (<Buffer>changes[2 * tier + held]).append(&claim.key, KEY_BYTES)
            if not claim.published:
                self.table.erase(claim)
        self.table.shrink()
        return [
            (tier, changes[2 * tier].take(), changes[2 * tier + 1].take())
            for tier in range(TIERS)
            if changes[2 * tier] is not None
        ]

    def change(self, int tier, bytes keys not None, int step):
        cdef Py_ssize_t i
        for i in range(len(keys) // KEY_BYTES):
            self.count_holder(key_at(keys, i), checked(tier), step)

    def holders(self, int tier, uint64_t key):
        cdef Claim* claim = <Claim*>self.table.find(key)
        return claim.holders[checked(tier)] if claim else 0

    def held(self, int tier, bytes keys not None):
        cdef Py_ssize_t i, held = 0
        cdef Claim* claim
        for i in range(len(keys) // KEY_BYTES):
            claim = <Claim*>self.table.find(key_at(keys, i))
            held += claim != NULL and claim.holders[checked(tier)] > 0
        return held

    def keys(self, int tier):
        cdef Buffer keys = Buffer()
        cdef Claim* claim
        cdef size_t slot
        for slot in range(self.table.slots if self.count(tier) else 0):
            claim = <Claim*>self.table.at(slot)
            if claim.published >> tier & 1:
                keys.append(&claim.key, KEY_BYTES)
        return keys.take()

    def count(self, int tier):
        return self.counts[checked(tier)]

    def digest(self, int group):
        cdef uint64_t digest = 0
        cdef int tier
        for tier in range(TIERS):
            if self.folded[tier]:
                digest ^= <uint64_t>plane_digest(tier, group, self.folded[tier])
        return digest
