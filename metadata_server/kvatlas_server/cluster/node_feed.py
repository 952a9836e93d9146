"""Pushes the node list to routers, and this server's part of it to the other servers."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvatlas.transport.pushed_nodes import Listing, difference
from kvatlas_core.shards import HOME_SHARD
from kvatlas_proto.v1.router_pb2 import NodeListUpdate
from kvatlas_proto.v1.types_pb2 import NODE_STATE_SILENT, NodeStatus
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.pools.directory import Pools

_LOOK_S = 0.05  # changes within this time travel together

_Nodes = Mapping[str, NodeStatus]


@dataclass(eq=False)
class Watcher:
    """One stream that has asked for the list."""

    is_server: bool
    # Returns the update to fill in, or None while the last one has yet to be written. So a caller
    # that stops reading costs no memory, and later gets all that it missed in one update.
    next_update: Callable[[], NodeListUpdate | None]
    sent: Listing[NodeStatus] = field(default_factory=dict)
    provisional: bool | None = None


class NodeFeed:
    def __init__(self, pools: Pools, servers: Servers, expects_agents: Callable[[], bool]) -> None:
        self.watchers: set[Watcher] = set()
        self._pools = pools
        self._servers = servers
        self._expects_agents = expects_agents
        self._here: Listing[NodeStatus] = {}
        self._everywhere: Listing[NodeStatus] = {}
        self._merged_from: dict[str, list[_Nodes]] = {}
        self._pushed_joins = 0

    def add(self, watcher: Watcher) -> None:
        """Add a watcher, and send it the whole list at once, ahead of any answer to its queries."""
        self.watchers.add(watcher)
        self._push()

    def push_new_nodes(self) -> None:
        """Call it before answering, so that a client can fall back on any node it was told of."""
        if self.watchers and self._pushed_joins != self._pools.joins:
            self._push()

    async def keep_pushing(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_S)
            if self.watchers:
                self._push()

    def listing(self) -> Listing[NodeStatus]:
        """The nodes of the whole cluster."""
        here = {model: pool.listing() for model, pool in self._pools.items() if pool.replicas}
        self._here = _unless_same(self._here, here)
        self._everywhere = _unless_same(self._everywhere, self._merge())
        return self._everywhere

    def _push(self) -> None:
        self._pushed_joins, everywhere = self._pools.joins, self.listing()
        provisional = self._expects_agents()
        updates: dict[tuple[int, int], NodeListUpdate] = {}  # most watchers need the same one
        for watcher, sent in [(watcher, watcher.sent) for watcher in self.watchers]:
            listing = self._here if watcher.is_server else everywhere
            if sent is listing and watcher.provisional == provisional:
                continue
            if (step := (id(sent), id(listing))) not in updates:
                updates[step] = difference(sent, listing)
                updates[step].provisional = provisional
            update = updates[step]
            if update.changed or update.removed or watcher.provisional != provisional:
                if (out := watcher.next_update()) is None:
                    continue
                out.CopyFrom(update)
            watcher.sent, watcher.provisional = listing, provisional

    def _merge(self) -> Listing[NodeStatus]:
        if not self._servers.links:
            self._merged_from = {}
            return self._here
        listings = self._servers.listings() | {self._servers.address: self._here}
        earlier, self._merged_from, merged = self._merged_from, {}, {}
        for model in {model for listing in listings.values() for model in listing}:
            order = self._servers.order(model, HOME_SHARD)
            copies = [listings[at][model] for at in order if model in listings.get(at, ())]
            self._merged_from[model] = copies
            unchanged = list(map(id, copies)) == list(map(id, earlier.get(model, ())))
            merged[model] = self._everywhere.get(model, {}) if unchanged else _first_heard(copies)
        return merged


def _first_heard(copies: list[_Nodes]) -> _Nodes:
    """Take each node from the first server that hears its agent, usually the pool's home."""
    nodes: dict[str, NodeStatus] = {}
    for copy in copies:
        for name, node in copy.items():
            known = nodes.setdefault(name, node)
            if known.state == NODE_STATE_SILENT and node.state != NODE_STATE_SILENT:
                nodes[name] = node
    return nodes


def _unless_same(old: Listing[NodeStatus], new: Listing[NodeStatus]) -> Listing[NodeStatus]:
    same = old.keys() == new.keys() and all(old[model] is new[model] for model in new)
    return old if same else new
