"""The last known models and nodes, so that the gateway works on while no server answers."""

import asyncio
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kvatlas import AsyncClient, KvatlasError, NodeState, NodeStatus
from kvatlas_gateway.routing.errors import ApiError

_UNFIT = (NodeState.DOWN, NodeState.STALE, NodeState.DRAINING)
_LAST_RESORT = (NodeState.SILENT, NodeState.EJECTED)
_FORGET_S = 60.0  # a server that has just restarted lists nothing until its agents are back
_CURRENT_S = 10.0

log = logging.getLogger("kvatlas.gateway")


class Model(NamedTuple):
    pool: str
    lora: str | None = None


class Pool:
    def __init__(self, nodes: list[NodeStatus], listed_at: float) -> None:
        self.listed_at = listed_at
        self.listed = {node.node: node for node in nodes}
        self.adapters = {adapter for node in nodes for adapter in node.adapters}
        self.aliases = {name for node in nodes for name in node.served_names}
        serving = [node for node in nodes if node.serving]
        self.versions = {node.version for node in serving if node.state != NodeState.STALE}
        fit = [node for node in serving if node.state not in _UNFIT and node.endpoint]
        self.heard = [node for node in fit if node.state not in _LAST_RESORT]
        self.nodes = self.heard or fit
        self.engines = {node.engine for node in nodes}
        # The kind of engine that most of them are, if their agents say.
        self.engine = statistics.mode(node.engine for node in self.nodes or nodes)
        self.is_split = {"prefill", "decode"} <= {node.role for node in fit}

    def fitness(self, name: str) -> tuple[bool, bool]:
        """How sure we are that it can serve an adapter or an alias."""

        def has_it(node: NodeStatus) -> bool:
            return name in node.adapters or name in node.served_names

        return any(map(has_it, self.heard)), any(map(has_it, self.nodes))


class Catalog:
    def __init__(self, atlas: AsyncClient, only: Iterable[str] = ()) -> None:
        self._only = set(only)  # pools, each by any of its names
        self.pools: dict[str, Pool] = {}
        self.problem = ""  # why the latest refresh failed
        self._atlas = atlas
        self._refreshed = asyncio.Event()
        self._missing_since: dict[str, float] = {}

    def names(self) -> dict[str, Model]:
        """What a request may give as its model."""
        names = {n for pool in self.pools.values() for n in (*pool.aliases, *pool.adapters)}
        return {n: model for n in sorted(names | self.pools.keys()) if (model := self._find(n))}

    async def resolve(self, name: str | None) -> Model:
        if name is None:
            self.require_listing()
            if len(self.pools) != 1:
                raise ApiError(400, "`model` is required.", param="model")
            return Model(*self.pools)
        if not (model := self._find(name)) and not self.problem:
            await self._refreshed.wait()  # it may have been loaded a moment ago
            model = self._find(name)
        if model:
            return model
        self.require_listing()
        message = f"The model `{name[:200]}` does not exist."
        raise ApiError(404, message, code="model_not_found", param="model")

    def require_listing(self) -> None:
        """Tells a server that cannot be asked from one that has no models."""
        if self.problem and not self.pools:
            raise ApiError(503, f"No model is known yet: {self.problem}")

    def why_not_ready(self) -> str:
        """A router is ready without a server too, for as long as it knows a node to send to."""
        ready = any(pool.nodes for pool in self.pools.values())
        return "" if ready else self.problem or "no node is ready"

    def nodes(self, pool: str) -> list[NodeStatus]:
        """Those that take traffic."""
        return self.pools[pool].nodes if pool in self.pools else []

    def serving_versions(self, pool: str) -> set[str]:
        """Empty unless a server has said so lately."""
        known = self.pools.get(pool)
        current = known and time.monotonic() - known.listed_at < _CURRENT_S
        return known.versions if known and current else set()

    async def refresh(self) -> None:
        try:
            nodes = await self._atlas.nodes()
            for pool in {node.model for node in nodes} - self.pools.keys():
                # The client can place without a server only in pools that it has asked about.
                await self._atlas.nodes(pool)
        except KvatlasError as error:
            if not self.problem:
                log.warning("cannot list the nodes: %s", error)
            self.problem = str(error)
        else:
            self.problem = ""
            self._remember(nodes, time.monotonic())
        self._refreshed.set()
        self._refreshed.clear()

    def _find(self, name: str) -> Model | None:
        """Of several pools with an alias or adapter, the first by name that can serve it."""
        if name in self.pools:
            return Model(name)
        having = [n for n, p in self.pools.items() if name in p.aliases or name in p.adapters]
        if having:
            pool = max(sorted(having), key=lambda each: self.pools[each].fitness(name))
            return Model(pool, None if name in self.pools[pool].aliases else name)
        for pool, known in sorted(self.pools.items()):  # SGLang's spelling, BASE:ADAPTER
            for base in (pool, *known.aliases):
                lora = name.removeprefix(f"{base}:")
                if lora != name and lora in known.adapters:
                    return Model(pool, lora)
        return None

    def _remember(self, nodes: Iterable[NodeStatus], now: float) -> None:
        listed = defaultdict(list)
        for node in nodes:
            listed[node.model].append(node)
        for name in self.pools.keys() - listed.keys():
            if now - self._missing_since.setdefault(name, now) > _FORGET_S:
                del self.pools[name], self._missing_since[name]
        for name, of_pool in listed.items():
            pool = Pool(of_pool, now)
            if not self._only or self._only & {name, *pool.aliases}:
                self.pools[name] = pool
            self._missing_since.pop(name, None)
