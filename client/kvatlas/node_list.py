"""The nodes of every pool, as the servers push them. Internal: kvatlas's own routers share it.

A client places requests by this list when no server answers, and routers look up models in it.
"""

import asyncio
import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping
from functools import cached_property, lru_cache, partial
from typing import NamedTuple
from urllib.parse import urlsplit

from kvatlas._results import NodeStatus, read_status
from kvatlas.transport.pushed_nodes import Listing, updated
from kvatlas.transport.views import scaled_to_zero, tenant_limits
from kvatlas_core.fleet.node import Role
from kvatlas_core.placement.eligibility import Candidate, Needs, context_sizes, eligible
from kvatlas_core.tenants.quota import TenantLimits
from kvatlas_proto.v1 import types_pb2 as wire
from kvatlas_proto.v1.registry_pb2 import Registry, ScaledToZero
from kvatlas_proto.v1.router_pb2 import NodeListUpdate

_BARRED = (wire.NODE_STATE_DRAINING, wire.NODE_STATE_STALE, wire.NODE_STATE_DOWN)
_FORGET_S = 60.0  # how long a pool is remembered after its last node has left
_FIRST_LIST_S = 1.0
_KEPT_NEEDS = 4096


class ListedNode(NamedTuple):
    """One node: its wire message, its public status, and its facts for eligibility."""

    message: wire.NodeStatus
    status: NodeStatus
    candidate: Candidate


class ListedPool:
    """One pool's nodes at one moment. A change makes a new object."""

    def __init__(self, nodes: Mapping[str, ListedNode]) -> None:
        self.nodes = nodes
        self.eligible: Callable[[Needs], list[Candidate]] = lru_cache(_KEPT_NEEDS)(
            lambda needs: eligible(self.candidates, needs)
        )

    @cached_property
    def candidates(self) -> list[Candidate]:
        return [self.nodes[name].candidate for name in sorted(self.nodes)]

    @cached_property
    def context_sizes(self) -> list[int]:
        return context_sizes(self.candidates)

    @cached_property
    def served_names(self) -> set[str]:
        return {name for node in self.nodes.values() for name in node.status.served_names}

    @cached_property
    def by_address(self) -> dict[str, list[NodeStatus]]:
        found = defaultdict(list)
        for name in sorted(self.nodes):
            status = self.nodes[name].status
            found[_address(status.endpoint)].append(status)
        return dict(found)


class NodeList:
    """Thread-safe. Every server pushes every pool, and the latest update of a pool wins."""

    def __init__(
        self,
        why_unheard: Callable[[], str] = lambda: "",
        removed_nodes: Callable[[str], Container[str]] = lambda _: (),
    ) -> None:
        self._removed_nodes = removed_nodes  # of a pool, by an operator
        self.why_unheard = why_unheard  # empty while a server is heard
        # The pools of which no node is heard. It is the same object until they change.
        self.scaled_to_zero: Mapping[str, ScaledToZero] = {}
        self.tenants: Mapping[str, TenantLimits] = {}  # those that have settings
        self._registry = Registry()
        self._arrived, self._first_due_at = threading.Event(), 0.0
        self._pools: Mapping[str, ListedPool] = {}
        self._copies: dict[Hashable, Listing[ListedNode]] = {}  # by server
        self._provisional = False
        self._missing_since: dict[str, float] = {}  # pools that no server lists any more
        self._lock = threading.Lock()
        self._wakers: set[Callable[[], object]] = set()

    @property
    def pools(self) -> Mapping[str, ListedPool]:
        """By name. It is the same object until something changes."""
        if self._missing_since:
            self._forget_missing(time.monotonic())
        return self._pools

    def is_current(self, pool: str) -> bool:
        """False if we only remember the pool, or no server is heard."""
        return pool not in self._missing_since and not self.why_unheard()

    def pool_of(self, model: str) -> str:
        """The pool's own name, given any name that its engines serve."""
        pools = self._pools
        if model in pools:
            return model
        serving = [name for name in pools if model in pools[name].served_names]
        idle = (name for name, note in self.scaled_to_zero.items() if model in note.served_names)
        return min(serving or idle, default=model)

    def at(self, url: str) -> list[NodeStatus]:
        """The nodes behind a URL or a `HOST:PORT`: several if the engine has ranks."""
        address = _address(url)
        current = (pool for name, pool in self.pools.items() if name not in self._missing_since)
        for pools in (current, self._pools.values()):
            if nodes := [node for pool in pools for node in pool.by_address.get(address, ())]:
                return nodes
        return []

    async def wait_for(self, condition: Callable[[], object], timeout_s: float) -> None:
        """Return once `condition`, which depends on this list, holds or the time is up."""
        changed = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
        with self._lock:
            self._wakers.add(wake)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while not condition():
                        await changed.wait()
                        changed.clear()
        finally:
            with self._lock:
                self._wakers.remove(wake)

    async def wait_for_first(self) -> None:
        if not self._arrived.is_set():
            await self.wait_for(self._arrived.is_set, self._first_due_in_s())

    def block_for_first(self) -> None:
        self._arrived.wait(self._first_due_in_s())

    def hear(self, server: Hashable, update: NodeListUpdate, first: bool) -> None:
        """`first` says that the update starts from an empty list."""
        before = self._copies.get(server, {})
        after = updated({} if first else before, update, _read_node)
        changed = {m: ListedPool(nodes) for m, nodes in after.items() if nodes is not before.get(m)}
        with self._lock:
            self._copies[server] = after
            pools = {**self._pools, **changed}
            for name in pools.keys() - after:
                self._drop_removed_nodes(pools, name)
            self._pools = pools
            self._note_missing(after, update.provisional)
            self._arrived.set()
            for wake in self._wakers:
                with contextlib.suppress(RuntimeError):  # its loop was closed while it waited
                    wake()

    def hear_registry(self, registry: Registry) -> None:
        self._registry, self.tenants = registry, tenant_limits(registry)
        if (notes := scaled_to_zero(registry)) != self.scaled_to_zero:
            self.scaled_to_zero = notes

    def may_queue(self, pool: str) -> bool:
        """Whether the pool has admission control."""
        record = self._registry.pools.get(pool)
        return not (record and record.settings.admission == "off")

    def forget(self, server: Hashable) -> None:
        with self._lock:
            self._copies.pop(server, None)

    def _first_due_in_s(self) -> float:
        """Only calls in the first second wait, so that an outage delays no later request."""
        self._first_due_at = self._first_due_at or time.monotonic() + _FIRST_LIST_S
        return self._first_due_at - time.monotonic()

    def _drop_removed_nodes(self, pools: dict[str, ListedPool], name: str) -> None:
        """A pool that is no longer listed is remembered, but not with nodes that were removed."""
        nodes, removed = pools[name].nodes, self._removed_nodes(name)
        if not (kept := {each: node for each, node in nodes.items() if each not in removed}):
            del pools[name]
        elif len(kept) < len(nodes):
            pools[name] = ListedPool(kept)

    def _note_missing(self, listed: Listing[ListedNode], provisional: bool) -> None:
        """Note which pools the server no longer lists.

        They do not start to expire while its list is provisional, since their agents may have yet
        to connect.
        """
        now, since = time.monotonic(), {} if self._provisional else self._missing_since
        self._missing_since = {name: since.get(name, now) for name in self._pools.keys() - listed}
        self._provisional = provisional

    def _forget_missing(self, now: float) -> None:
        with self._lock:
            gone = {name for name, since in self._missing_since.items() if now - since > _FORGET_S}
            gone = set() if self._provisional else gone
            if gone := gone | (self._missing_since.keys() & self.scaled_to_zero):
                self._pools = {n: pool for n, pool in self._pools.items() if n not in gone}
                self._missing_since = {
                    n: at for n, at in self._missing_since.items() if n not in gone
                }


def _read_node(node: wire.NodeStatus) -> ListedNode:
    candidate = Candidate(
        id=node.node,
        role=Role(node.role),
        version=node.version,
        serving=node.serving,
        adapters=frozenset(node.adapters) if node.adapters or node.adapters_known else None,
        context_tokens=node.engine.context_tokens,
        barred="barred" if node.also_barred or node.state in _BARRED else "",
        ejected=node.also_ejected or node.state == wire.NODE_STATE_EJECTED,
        silent=node.state == wire.NODE_STATE_SILENT,
    )
    return ListedNode(node, read_status(node), candidate)


def _address(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        return f"{parts.hostname}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
    return url
