"""Stores that several nodes share, such as LMCache's. Each is one cache, with a slot of its own.

A node's external keys are copied to its store's slot, and every node of the store is credited with
them. A key is **owned** while some node claims it, and is dropped when its last owner reports its
removal. If its owners leave or restart instead, the store still has the block, so the key stays
until a request misses it or its TTL ends.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from kvatlas_core.fleet.node import Node
from kvatlas_core.index import Index
from kvatlas_core.index.planes import Group, Tier
from kvatlas_core.keys import stable_hash

_EXPIRED_BYTES: Final = 256 << 10  # how many bytes of keys one tick checks for expiry


class StoreId(NamedTuple):
    """Identifies a store. Nodes with different weights or block layouts cannot share keys."""

    name: str
    version: str
    groups: tuple[Group, ...]


class _Added(NamedTuple):
    at: float
    group: int
    keys: bytes


class Store:
    def __init__(self, index: Index, store_id: StoreId) -> None:
        self.id, self.slot = store_id, index.open()
        self.tag = stable_hash(*map(str, store_id))  # how servers name it to one another
        self.owners: set[Node] = set()
        self._index = index
        self._added: deque[_Added] = deque()
        self._ttl_s, self._chunk = 0.0, 0
        index.describe(self.slot, store_id.groups, True)

    def change(self, writer: Node, group: int, removed: bytes, added: bytes, now: float) -> None:
        """Apply a change of a node's external keys, after the node's own slot has been updated."""
        index, chunk = self._index, max(writer.info.chunk_grains, default=0)
        self._ttl_s = writer.info.shared_store_ttl_s
        if chunk > self._chunk:
            self._chunk = chunk
            index.describe(self.slot, self.id.groups, True, (chunk,) * len(Tier))
        self.drop_unowned(group, removed)
        if new := index.partition([self.slot], Tier.EXTERNAL, group, added)[1]:
            index.add(self.slot, Tier.EXTERNAL, group, new)
            self._added.append(_Added(now, group, new))

    def drop_unowned(self, group: int, keys: bytes) -> bytes:
        """Drop those of `keys` that no owner claims. Returns the keys that stay."""
        slots = [node.slot for node in self.owners] if keys else []
        owned, rest = self._index.partition(slots, Tier.EXTERNAL, group, keys)
        self._index.remove(self.slot, Tier.EXTERNAL, group, rest)
        return owned

    def drop_all_unowned(self) -> None:
        left = (each._replace(keys=self.drop_unowned(*each[1:])) for each in self._added)
        self._added = deque(each for each in left if each.keys)

    def expire(self, now: float) -> None:
        room = _EXPIRED_BYTES
        while room > 0 and self._added and self._added[0].at + self._ttl_s < now:
            _, group, keys = self._added.popleft()
            room -= len(keys) + len(self.owners)
            if owned := self.drop_unowned(group, keys):
                self._added.append(_Added(now, group, owned))

    def is_read_by(self, node: Node) -> bool:
        """Whether the node can load from this store. One that has stored nothing has no groups."""
        info = node.info
        named = (info.shared_store, info.version) == (self.id.name, self.id.version)
        return named and info.groups in ((), self.id.groups)

    def readers(self, nodes: Iterable[Node]) -> list[int]:
        credited = (n for n in nodes if n.health.trusted and (n.health.synced or n.health.remote))
        return [node.slot for node in credited if self.is_read_by(node)]

    def missed(self, keys: bytes) -> list[Node]:
        """Handle a reader's miss of these keys. Returns the owners that may still claim any."""
        owned = [(group, self.drop_unowned(group, keys)) for group in range(len(self.id.groups))]
        return [
            node
            for node in self.owners
            if node.health.remote
            or any(self._index.partition([node.slot], Tier.EXTERNAL, *each)[0] for each in owned)
        ]


class Stores:
    def __init__(self, index: Index) -> None:
        self._index = index
        self.by_id: dict[StoreId, Store] = {}
        self.by_owner: dict[Node, Store] = {}

    def __iter__(self) -> Iterator[Store]:
        return iter(self.by_id.values())

    def __len__(self) -> int:
        return len(self.by_id)

    def follow(self, node: Node) -> None:
        """Update which store a node owns keys in. Call it when its info or health has changed."""
        info, before = node.info, self.by_owner.get(node)
        owns = info.shared_store and info.groups and not node.health.stale
        store_id = StoreId(info.shared_store, info.version, info.groups) if owns else None
        if before and before.id != store_id:
            self.leave(node)
            if node.health.stale or info.version != before.id.version:
                # The store is about to be cleared, or to hold KV of two versions.
                before.drop_all_unowned()
        if store_id and node not in self.by_owner:
            if store_id not in self.by_id:
                self.by_id[store_id] = Store(self._index, store_id)
            self.by_owner[node] = self.by_id[store_id]
            self.by_owner[node].owners.add(node)

    def leave(self, node: Node) -> None:
        if store := self.by_owner.pop(node, None):
            store.owners.remove(node)

    def close_unread(self, nodes: Iterable[Node]) -> None:
        for store in [store for store in self if not store.owners]:
            if not any(store.is_read_by(node) and not node.health.stale for node in nodes):
                self._index.close(store.slot)
                del self.by_id[store.id]
