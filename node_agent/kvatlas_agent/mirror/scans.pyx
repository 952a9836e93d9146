"""Searches of a table of blocks, for the rare occasions that need one. See scans.pyi."""

from libc.stdint cimport uint32_t, uint64_t

from kvatlas_agent.mirror.claims cimport Claim, Claims, checked
from kvatlas_agent.mirror.table cimport Buffer, Table
from kvatlas_agent.mirror.tree cimport Block, Tree
from kvatlas_core.keys.chain cimport KEY_BYTES, key_at

cdef enum:
    GPU = 0

cdef struct Verdict:
    uint64_t hash
    bint below


def lineage(Tree tree, uint64_t hash, Py_ssize_t count):
    cdef list keys = []
    cdef Block* block = NULL if tree.paged else tree.find(hash)
    cdef uint32_t adapter = block.adapter if block else 0
    while block and len(keys) < count:
        keys.append(block.key)
        block = tree.find(block.parent)
    return keys[::-1], adapter


def descendants(Tree tree, set roots):
    """The hashes of all blocks below `roots`. A root is included only if it is below another."""
    cdef Table verdicts = Table(sizeof(Verdict))
    cdef Buffer found = Buffer()
    cdef Verdict* verdict
    cdef Block* block
    cdef size_t slot
    cdef uint64_t hash
    cdef bint below
    cdef Table is_root = Table(8)
    for hash in roots:
        is_root.insert(hash)
    for slot in range(tree.table.slots):
        path, hash, below = [], tree.at(slot).hash, False
        while hash and not below and not verdicts.find(hash):
            # Mark the block as visited at once, since an engine's parents could form a loop.
            verdicts.insert(hash)
            path.append(hash)
            block = tree.find(hash)
            hash = block.parent if block else 0
            below = hash != 0 and is_root.find(hash) != NULL
        verdict = <Verdict*>verdicts.find(hash) if hash else NULL
        below = below or (verdict != NULL and verdict.below)
        for hash in path if below else ():
            (<Verdict*>verdicts.find(hash)).below = True
            found.append(&hash, 8)
    return found.take()


def of_adapter(Tree tree, uint32_t adapter):
    cdef Buffer found = Buffer()
    cdef size_t slot
    for slot in range(tree.table.slots):
        if tree.at(slot).key and tree.at(slot).adapter == adapter:
            found.append(&tree.at(slot).hash, 8)
    return found.take()


def on_tier(Tree tree, int tier, bytes keys=None):
    cdef Table wanted = Table(8)
    cdef Buffer found = Buffer()
    cdef Block* block
    cdef size_t slot
    cdef Py_ssize_t i
    checked(tier)
    for i in range(len(keys or b"") // KEY_BYTES):
        wanted.insert(key_at(keys, i) or 1)
    for slot in range(tree.table.slots):
        block = tree.at(slot)
        if block.copies[tier] and (keys is None or (not block.phase and wanted.find(block.key))):
            found.append(&block.hash, 8)
    return found.take()


def aged(Tree tree, Claims claims, int oldest):
    cdef Buffer found = Buffer()
    cdef Block* block
    cdef Claim* claim
    cdef size_t slot
    for slot in range(tree.table.slots):
        block = tree.at(slot)
        if not (block.copies[1] or block.copies[2] or block.copies[3]):
            continue
        claim = <Claim*>claims.table.find(block.key) if block.key else NULL
        if claim and claim.holders[GPU]:
            block.age = 0
        elif block.age < oldest:
            block.age += 1
        else:
            found.append(&block.hash, 8)
    return found.take()
