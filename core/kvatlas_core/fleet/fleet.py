"""The nodes of one pool and their keys."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Final, TypeVar, cast

from kvatlas_core.arc import Arc
from kvatlas_core.fleet.node import Health, Node, NodeInfo
from kvatlas_core.fleet.request import Request
from kvatlas_core.fleet.stores import Store, Stores
from kvatlas_core.index import Index, Match
from kvatlas_core.index.planes import Tier, plane_digest
from kvatlas_core.keys import GRAIN

T = TypeVar("T")

_HEALTHY: Final = Health()
_PER_REQUEST_BYTES: Final = 64 << 20  # about the most that `derived_for_requests` keeps
_STORES_UNSAFE_S: Final = 10.0


class Fleet:
    """`grain` is the tokens per key. Only simulations of coarse traces change it."""

    def __init__(self, grain: int = GRAIN) -> None:
        self.grain = grain
        self.index = Index()
        self.stores = Stores(self.index)
        # Whether other servers hold some of the pool's keys. They are not told of cache misses.
        self.sharded = False
        self.nodes: dict[str, Node] = {}
        self.by_slot: dict[int, Node] = {}
        self.serving: frozenset[str] = frozenset()  # the serving versions; empty means all
        # The nodes that have just rejected a request because their queues are full.
        self.busy: frozenset[Node] = frozenset()
        self._adapter_revisions: Mapping[str, int] = {}
        self._unlisted_at = self._newest_ban = 0
        self._ticked_at: float | None = None
        self._age_s = 0.0
        # Until this age, an owner of a shared store may still claim keys of an invalidated adapter.
        self._stores_unsafe_until_s = -1.0
        self._derived: dict[Hashable, object] = {}
        self._derived_for_requests: Arc[Hashable, object] = Arc(_PER_REQUEST_BYTES, max_ghosts=0)

    def add(self, node_id: str, info: NodeInfo, health: Health = _HEALTHY) -> Node:
        node = self.nodes[node_id] = Node(node_id, self.index.open(), NodeInfo(), health)
        self.by_slot[node.slot] = node
        self._describe(node, info, health)
        return node

    def update(self, node: Node, info: NodeInfo, health: Health) -> None:
        if (info, health) != (node.info, node.health):
            self._describe(node, info, health)

    def clear(self, node: Node) -> None:
        """Drop all of a node's keys in constant time, by giving it a fresh slot."""
        store = self._unsafe_store_of(node)
        self.index.close(node.slot)
        del self.by_slot[node.slot]
        node.slot = self.index.open()
        self.by_slot[node.slot] = node
        self._describe(node, node.info, node.health)
        if store:
            store.drop_all_unowned()

    def remove(self, node: Node) -> None:
        store = self._unsafe_store_of(node)
        self.stores.leave(node)
        self.index.close(node.slot)
        del self.by_slot[node.slot], self.nodes[node.id]
        self._forget_all_derived()
        if store:
            store.drop_all_unowned()

    def change_keys(self, node: Node, tier: int, group: int, removed: bytes, added: bytes) -> None:
        self.index.remove(node.slot, tier, group, removed)
        self.index.add(node.slot, tier, group, added)
        if tier == Tier.EXTERNAL and (store := self.stores.by_owner.get(node)):
            store.change(node, group, removed, added, self._age_s)

    def tick(self, now: float) -> None:
        self._age_s += 0 if self._ticked_at is None else now - self._ticked_at
        self._ticked_at = now
        if not self.stores:
            return
        if any(node.info.applied_revision < self._newest_ban for node in self.stores.by_owner):
            self._stores_unsafe_until_s = self._age_s + _STORES_UNSAFE_S
        self.stores.close_unread(self.nodes.values())
        for store in self.stores:
            store.expire(self._age_s)

    def set_versions(
        self, serving: frozenset[str], adapter_revisions: Mapping[str, int], unlisted_at: int = 0
    ) -> None:
        """Set the serving versions, and the revision at which each adapter was last invalidated.

        An adapter that is not listed counts as invalidated at `unlisted_at`.
        """
        if adapter_revisions != self._adapter_revisions:
            # Promises and a store's keys do not show their adapter, so none of them can be trusted.
            self.index.void()
            self._newest_ban = max([unlisted_at, *adapter_revisions.values()])
            self._stores_unsafe_until_s = self._age_s + _STORES_UNSAFE_S
            for store in self.stores:
                store.drop_all_unowned()
        self.serving = serving
        self._adapter_revisions, self._unlisted_at = adapter_revisions, unlisted_at
        self._forget_all_derived()

    def set_busy(self, nodes: frozenset[Node]) -> None:
        if nodes != self.busy:
            self.busy = nodes
            self._derived.clear()  # results for requests have `busy` in their names instead

    def serves(self, node: Node, version: str) -> bool:
        """Whether a node has the pinned version or, if none is pinned, a serving one."""
        if version:
            return node.info.version == version
        return not self.serving or node.info.version in self.serving

    def reusable_grains(self, tokens: int) -> int:
        """How many grains of a prompt can be cache hits. Its last token is always recomputed."""
        return max(tokens - 1, 0) // self.grain

    def match(self, request: Request) -> Match:
        match = self.index.match(request.keys, self.reusable_grains(request.tokens))
        self.complete(match, request.lora)
        return match

    def complete(self, match: Match, lora: str) -> None:
        """Add the shared stores to a match, and hide what may belong to an invalidated adapter.

        Keys do not show their adapter, so a node gets no credit until its agent drops them.
        """
        revision = self._adapter_revisions.get(lora, self._unlisted_at) if lora else 0
        for store in self.stores.by_id.values():
            if revision and any(node.info.applied_revision < revision for node in store.owners):
                match.hide(store.slot)
            match.share(
                store.slot, self.derived(store, partial(store.readers, self.nodes.values()))
            )
        if revision:
            for slot in self.derived(("behind", revision), lambda: self._behind(revision)):
                match.hide(slot)

    def digest(self, node: Node) -> int:
        digest = 0
        for tier, group, _, folded in self.index.planes(node.slot):
            digest ^= plane_digest(tier, group, folded)
        return digest

    def key_count(self, node: Node) -> int:
        return sum(count for _, _, count, _ in self.index.planes(node.slot))

    def gpu_tokens(self, node: Node) -> int:
        """The tokens that a node has cached on its GPU, in the attention group with the most."""
        groups = node.info.groups
        held = (
            count * groups[group].stride * self.grain
            for tier, group, count, _ in self.index.planes(node.slot)
            if tier == 0 and group < len(groups)
        )
        return max(held, default=0)

    def derived(self, name: Hashable, compute: Callable[[], T]) -> T:
        """Remember a result until any node's slot, info or health changes."""
        if (found := self._derived.get(name)) is None:
            found = self._derived[name] = compute()
        return cast(T, found)

    def derived_for_requests(self, name: Hashable, compute: Callable[[], T], ids: int = 0) -> T:
        """The same under a name that callers choose, and that holds this many node ids.

        There is no end to such names, so the results that are least used make room.
        """
        if (found := self._derived_for_requests.get(name)) is None:
            size = 1_024 + 9 * self.index.slots + 128 * ids
            self._derived_for_requests.put(name, found := compute(), size)
        return cast(T, found)

    def forget_derived(self, name: Hashable) -> None:
        """For a result that also depends on something else, which has changed."""
        self._derived.pop(name, None)

    def _forget_all_derived(self) -> None:
        self._derived.clear()
        if len(self._derived_for_requests):
            self._derived_for_requests.clear()

    def _describe(self, node: Node, info: NodeInfo, health: Health) -> None:
        self._forget_all_derived()
        visible = health.synced and health.trusted
        self.index.describe(node.slot, info.groups, visible, info.chunk_grains)
        if info.version != node.info.version or (node.health.trusted and not health.trusted):
            self.index.void(node.slot)
        node.info, node.health = info, health
        node.block_grains = max((group.stride for group in info.groups), default=1)
        self.stores.follow(node)

    def _unsafe_store_of(self, node: Node) -> Store | None:
        """The node's shared store, if the keys that the node leaves there must be dropped."""
        unsafe = self.sharded or self._age_s <= self._stores_unsafe_until_s
        planes = self.index.planes(node.slot) if unsafe else ()
        has_keys = any(tier == Tier.EXTERNAL for tier, *_ in planes)
        return self.stores.by_owner.get(node) if has_keys else None

    def _behind(self, revision: int) -> list[int]:
        return [node.slot for node in self.nodes.values() if node.info.applied_revision < revision]
