"""The models that callers may name, and their nodes, from the list that the servers push."""

import statistics
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from kvatlas import NodeState, NodeStatus
from kvatlas.node_list import ListedPool, NodeList
from kvatlas_core.placement.eligibility import Needs, exclusions
from kvatlas_proto.v1.registry_pb2 import ScaledToZero
from kvatlas_routing.errors import ApiError

# An agent asks its engine for its adapters every second, so a new one is listed within this time.
_NEW_NAME_S = 2.0


class Model(NamedTuple):
    pool: str
    lora: str | None = None


class Build(NamedTuple):
    """Nodes of one build should render a request alike, and know the same routes."""

    engine: str
    release: str
    version: str  # of the weights
    tokenizer: str
    rendering: int  # as in the proto's `Engine`


class PoolSummary:
    """What requests need to know of a pool, worked out once for each change of its nodes."""

    def __init__(self, source: ListedPool, note: ScaledToZero | None = None) -> None:
        """`note` has the names of a pool without nodes."""
        self.source = source
        self.listed = listed = {name: source.nodes[name].status for name in sorted(source.nodes)}
        self.adapters = {adapter for node in listed.values() for adapter in node.adapters}
        self.aliases = source.served_names
        if note:
            self.adapters, self.aliases = set(note.adapters), set(note.served_names)
        valid = [node for node in listed.values() if node.state != NodeState.STALE]
        self.valid_versions = {node.version for node in valid}
        self.serving_versions = {node.version for node in valid if node.serving}
        eligible = [each for each in source.eligible(Needs()) if listed[each.id].endpoint]
        self.nodes = [listed[each.id] for each in eligible]  # those that take traffic
        self._healthy = [listed[each.id] for each in eligible if not (each.silent or each.ejected)]
        self.engines = {node.engine for node in listed.values()}
        self.engine = statistics.mode(
            [node.engine for node in self.nodes or listed.values()] or [""]
        )
        reasons = zip(source.candidates, exclusions(source.candidates, Needs()), strict=True)
        roles = {listed[each.id].role for each, excluded in reasons if not excluded}
        self.is_disaggregated = {"prefill", "decode"} <= roles
        self.can_serve = self.is_disaggregated or "both" in roles

    @cached_property
    def by_build(self) -> dict[Build, list[NodeStatus]]:
        grouped: dict[Build, list[NodeStatus]] = {}
        for message, node, _ in self.source.nodes.values():
            engine = message.engine
            build = Build(
                node.engine, engine.release, node.version, engine.tokenizer, engine.rendering
            )
            grouped.setdefault(build, []).append(node)
        return grouped

    @property
    def builds(self) -> set[Build]:
        return set(self.by_build)

    @cached_property
    def _shares_token_ids(self) -> bool:
        """While builds differ, as in a rollout, one node's ids may mean nothing to another."""
        return len(self.by_build) == 1 and min(self.by_build).rendering != 0

    def takers_of_ids(self) -> Mapping[str, NodeStatus]:
        """The nodes that may be handed the token ids that were found for this pool."""
        return self.listed if self._shares_token_ids else {}

    @cached_property
    def one_node_per_endpoint(self) -> dict[str, list[NodeStatus]]:
        """By kind of engine, of the nodes that take traffic."""
        distinct = {node.endpoint: node for node in self.nodes}.values()
        return {kind: [node for node in distinct if node.engine == kind] for kind in self.engines}

    @cached_property
    def tokenizer(self) -> str:
        """The folder or hub id that most of its engines name, if any does."""
        named = [build.tokenizer for build, nodes in self.by_build.items() for _ in nodes]
        return statistics.mode(list(filter(None, named)) or [""])

    def nodes_at(self, version: str) -> list[NodeStatus]:
        """Those that take the requests which ask for this version."""
        return [self.listed[each.id] for each in self.source.eligible(Needs(version=version))]

    def fitness(self, name: str) -> tuple[bool, bool]:
        """How sure we are that it can serve an adapter or an alias."""

        def has_it(node: NodeStatus) -> bool:
            return name in node.adapters or name in node.served_names

        return any(map(has_it, self._healthy)), any(map(has_it, self.nodes))


class Catalog:
    def __init__(self, node_list: NodeList, only: Iterable[str] = ()) -> None:
        self.node_list = node_list
        self._only = set(only)  # pools, each by any of its names
        self._source: Mapping[str, ListedPool] = {}
        self._notes: Mapping[str, ScaledToZero] = {}
        self._pools: dict[str, PoolSummary] = {}

    @property
    def pools(self) -> dict[str, PoolSummary]:
        source, notes = self.node_list.pools, self.node_list.scaled_to_zero
        if source is not self._source or notes is not self._notes:
            earlier, self._source, self._notes = self._pools, source, notes
            pools = {name: PoolSummary(ListedPool({}), note) for name, note in notes.items()}
            for name, pool in source.items():
                known = earlier.get(name)
                pools[name] = known if known and known.source is pool else PoolSummary(pool)
            self._pools = {
                name: pool
                for name, pool in pools.items()
                if not self._only or self._only & {name, *pool.aliases}
            }
        return self._pools

    def pool(self, name: str) -> PoolSummary:
        if not (pool := self.pools.get(name)):
            raise ApiError(503, f"No node can take the request: {name} has none.")
        return pool

    def names(self) -> dict[str, Model]:
        """What a request may give as its model."""
        names = {n for pool in self.pools.values() for n in (*pool.aliases, *pool.adapters)}
        return {n: model for n in sorted(names | self.pools.keys()) if (model := self._find(n))}

    async def resolve(self, name: str | None) -> Model:
        await self.node_list.wait_for_first()
        if name is None:
            self.require_listing()
            pools = [name for name, pool in self.pools.items() if pool.listed] or list(self.pools)
            if len(pools) != 1:
                raise ApiError(400, "`model` is required.", param="model")
            return Model(*pools)
        if not (model := self._find(name)) and not self.node_list.why_unheard():
            await self.node_list.wait_for(lambda: self._find(name), _NEW_NAME_S)
            model = self._find(name)
        if model:
            return model
        self.require_listing()
        message = f"The model `{name[:200]}` does not exist."
        raise ApiError(404, message, code="model_not_found", param="model")

    def allows(self, tenant: str, pool: str, lora: str | None) -> bool:
        """The server checks this too, but only for requests that it places."""
        limits, known = self.node_list.tenants.get(tenant), self.pools.get(pool)
        return not limits or limits.allows({pool, *(known.aliases if known else ())}, lora or "")

    def require_access(self, tenant: str, model: Model) -> None:
        if not self.allows(tenant, *model):
            message = f"This tenant may not use the model `{model.lora or model.pool}`."
            raise ApiError(403, message, code="model_not_allowed", param="model")

    def require_listing(self) -> None:
        """Tells a server that cannot be asked from one that has no models."""
        if not self.pools and (problem := self.node_list.why_unheard()):
            raise ApiError(503, f"No model is known yet: {problem}")

    def why_not_ready(self) -> str:
        """A router is ready without a server, for as long as it knows a node to send to.

        It is also ready without a node while a server can queue its requests, or else a pool at
        zero replicas would never see the demand that starts one.
        """
        if any(pool.nodes for pool in self.pools.values()):
            return ""
        return self.node_list.why_unheard() or ("" if self.pools else "no node is ready")

    def nodes(self, pool: str) -> list[NodeStatus]:
        """Those that take traffic."""
        return known.nodes if (known := self.pools.get(pool)) else []

    def versions(self, pool: str, pinned: str | None) -> set[str]:
        """Those that may answer a request. Empty unless a server says so now."""
        known = self.pools.get(pool)
        if not (known and self.node_list.is_current(pool)):
            return set()
        return known.valid_versions & {pinned} if pinned else known.serving_versions

    def _find(self, name: str) -> Model | None:
        """Of several pools with an alias or adapter, the first by name that can serve it."""
        pools = self.pools
        if name in pools:
            return Model(name)
        if having := [n for n, p in pools.items() if name in p.aliases or name in p.adapters]:
            pool = min(having)
            if len(having) > 1:
                pool = max(sorted(having), key=lambda each: pools[each].fitness(name))
            return Model(pool, None if name in pools[pool].aliases else name)
        for pool, known in sorted(pools.items()):  # the spelling BASE:ADAPTER
            for base in (pool, *known.aliases):
                lora = name.removeprefix(f"{base}:")
                if lora != name and lora in known.adapters:
                    return Model(pool, lora)
        return None
