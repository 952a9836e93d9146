"""Claims on prefixes whose blocks the agent never saw stored.

A GPU store event proves that its parent block is cached, along with every block before that. Only
the parent's hash is known, so the removal of an earlier block cannot be recognised. But an engine
evicts a prefix from its end. So the parent is an **anchor**: the whole prefix is claimed until that
block is removed.
"""

from array import array
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

from kvatlas_agent.mirror.blocks import Blocks
from kvatlas_core.index.planes import Tier


class Anchor(NamedTuple):
    key: int  # the last key of the prefix; 0 once its adapter is banned
    adapter: int
    exact: bool  # the block ends at that key, and not a few unknown tokens later


class _Record(IntEnum):
    """The kind of a saved record. A record is three 64-bit words: the kind, and two values."""

    LINK = 0  # a key, and the key before it
    RELEASE = 1  # a hash, and nothing
    ANCHOR = 2  # a hash, and its key; the adapter is in the upper half of the first word
    EXACT_ANCHOR = 3


class Anchors:
    """The anchors of one attention group."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._anchors: dict[int, Anchor] = {}
        self._before: dict[int, int] = {}  # each claimed key's parent, or 0
        # By key, how many anchors and child keys depend on it.
        self._users: Counter[int] = Counter()
        self._journal = array("Q")
        # How many anchors are not `exact`. A store under such an anchor needs a hint to get its
        # keys.
        self.inexact = 0

    def get(self, hash_id: int) -> Anchor | None:
        return self._anchors.get(hash_id)

    def ending(self, hash_id: int) -> tuple[int, bytes] | None:
        anchor = self._anchors.get(hash_id)
        return (anchor.key, b"") if anchor and (anchor.exact or not anchor.key) else None

    def seen_holders(self, key: int) -> int:
        """How many GPU blocks that the agent saw stored have this key."""
        return self._blocks.claims.holders(Tier.GPU, key) - (key in self._before)

    def add(self, hash_id: int, keys: list[int], adapter: int, *, exact: bool) -> None:
        if hash_id in self._anchors or not keys or 0 in keys:
            return
        known = next((n for n in range(len(keys), 0, -1) if keys[n - 1] in self._before), 0)
        for n in range(known, len(keys)):
            self._link(keys[n], keys[n - 1] if n else 0)
        self._set(hash_id, Anchor(keys[-1], adapter, exact))

    def release(self, hashes: bytes) -> None:
        if self._anchors:
            for hash_id in self._anchors.keys() & memoryview(hashes).cast("Q"):
                self._release(hash_id)

    def release_adapter(self, adapter: int) -> None:
        for hash_id in [h for h, anchor in self._anchors.items() if anchor.adapter == adapter]:
            self._release(hash_id)

    def withdraw(self, keys: bytes) -> int:
        """Release every anchor whose prefix has one of these keys. Returns how many keys went."""
        before = len(self._before)
        missed = dict.fromkeys(self._before.keys() & memoryview(keys).cast("Q"), True)
        for key, parent in self._before.items() if missed else ():  # parents come first
            missed.setdefault(key, missed.get(parent, False))
        for hash_id in [h for h, anchor in self._anchors.items() if missed.get(anchor.key)]:
            self._release(hash_id)
        return before - len(self._before)

    def ban(self, adapters: set[int] | None) -> None:
        for hash_id, anchor in list(self._anchors.items()):
            if anchor.key and anchor.adapter and (adapters is None or anchor.adapter in adapters):
                self._release(hash_id)
                self._set(hash_id, Anchor(0, anchor.adapter, exact=True))

    def changed_records(self) -> bytes:
        journal, self._journal = self._journal, array("Q")
        return journal.tobytes()

    def all_records(self) -> bytes:
        self._journal = array(
            "Q", (w for link in self._before.items() for w in (_Record.LINK, *link))
        )
        for hash_id, anchor in self._anchors.items():
            self._record(hash_id, anchor)
        return self.changed_records()

    def restore(self, records: bytes) -> None:
        """Raises ValueError if they are damaged."""
        words = array("Q", records)
        for head, name, key in zip(words[::3], words[1::3], words[2::3], strict=True):
            kind = _Record(head & 0xFFFFFFFF)
            names = self._before if kind is _Record.LINK else self._anchors
            if (key and key not in self._before) or (name in names) != (kind is _Record.RELEASE):
                raise ValueError("an anchor's record is malformed")
            if kind is _Record.LINK:
                self._link(name, key)
            elif kind is _Record.RELEASE:
                self._release(name)
            else:
                self._set(name, Anchor(key, head >> 32, kind is _Record.EXACT_ANCHOR))

    def _link(self, key: int, parent: int) -> None:
        self._before[key] = parent
        self._users[parent] += 1
        self._claim(key, 1)
        self._journal.extend((_Record.LINK, key, parent))

    def _set(self, hash_id: int, anchor: Anchor) -> None:
        self._anchors[hash_id] = anchor
        self._users[anchor.key] += 1
        self.inexact += not anchor.exact
        self._record(hash_id, anchor)

    def _release(self, hash_id: int) -> None:
        key, _, exact = self._anchors.pop(hash_id)
        self.inexact -= not exact
        self._journal.extend((_Record.RELEASE, hash_id, 0))
        self._users[key] -= 1
        while key and not self._users[key]:
            del self._users[key]
            self._claim(key, -1)
            key = self._before.pop(key)
            self._users[key] -= 1

    def _claim(self, key: int, step: int) -> None:
        self._blocks.claims.change(Tier.GPU, key.to_bytes(8, "little"), step)

    def _record(self, hash_id: int, anchor: Anchor) -> None:
        kind = _Record.EXACT_ANCHOR if anchor.exact else _Record.ANCHOR
        self._journal.extend((anchor.adapter << 32 | kind, hash_id, anchor.key))
