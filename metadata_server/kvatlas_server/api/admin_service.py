"""The Admin service."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from kvatlas import InvalidRequestError, NotFoundError
from kvatlas_proto.v1 import admin_pb2 as pb
from kvatlas_proto.v1.peer_pb2 import Holding
from kvatlas_proto.v1.registry_pb2 import PoolSettings, Registry
from kvatlas_proto.v1.router_pb2 import PlaceRequest
from kvatlas_proto.v1.types_pb2 import NODE_STATE_SILENT, NODE_STATE_STALE
from kvatlas_server.api.access import AccessRole
from kvatlas_server.api.streams import Context, Service, open_to
from kvatlas_server.cluster.commit import Committer
from kvatlas_server.cluster.holdings import Holdings
from kvatlas_server.cluster.homes import Homes
from kvatlas_server.convert import required_name
from kvatlas_server.pools.directory import unknown_model
from kvatlas_server.pools.rules import invalidated_at, rules_of, settings_in_force, versions_of
from kvatlas_server.queries.dispatcher import QueryDispatcher
from kvatlas_server.registry import config, edits
from kvatlas_server.registry.format import changed


@dataclass
class AdminService(Service):
    committer: Committer
    dispatcher: QueryDispatcher
    holdings: Holdings
    homes: Homes

    @open_to(AccessRole.VIEWER, AccessRole.ADMIN)
    async def ListVersions(
        self, request: pb.ListVersionsRequest, _: Context
    ) -> pb.ListVersionsResponse:
        model = request.model
        nodes = await (self._pool(model) if model else self.holdings.nodes(""))
        registry = self.call_guard.views.current.registry
        ruled = (
            (pool, name)
            for pool, rules in registry.pools.items()
            for name in (*rules.serving_versions, *rules.invalidated_versions)
            if model in ("", pool)
        )
        versions = versions_of(registry, (holding.status for holding in nodes), ruled)
        return pb.ListVersionsResponse(versions=versions)

    @open_to(AccessRole.ADMIN)
    async def MoveVersion(self, request: pb.MoveVersionRequest, _: Context) -> pb.ChangeResponse:
        required_name(request.version, "the version")
        nodes = {holding.status.node: holding for holding in await self._pool(request.model)}
        if missing := [node for node in request.nodes if node not in nodes]:
            raise NotFoundError(f"{request.model!r} has no node {missing[0]!r}")
        moved = {name: nodes[name] for name in request.nodes} or nodes
        if not moved:
            raise NotFoundError(f"{request.model!r} has no nodes to move")
        return await self.committer.commit(
            request.model,
            moved,
            lambda rules, revision: edits.move(
                rules, revision, request, list(moved.values()), nodes.keys()
            ),
        )

    @open_to(AccessRole.ADMIN)
    async def ServeVersions(
        self, request: pb.ServeVersionsRequest, _: Context
    ) -> pb.ChangeResponse:
        nodes, registry = await self._pool(request.model), self.call_guard.views.current.registry
        return await self.committer.commit(
            request.model,
            _would_serve(registry, request.model, nodes, request.versions),
            lambda rules, _: edits.serve(rules, request.versions, request.shares),
        )

    @open_to(AccessRole.ADMIN)
    async def Invalidate(self, request: pb.InvalidateRequest, _: Context) -> pb.ChangeResponse:
        statuses = [holding.status for holding in await self._pool(request.model)]
        hit = [s.node for s in statuses if request.adapter or s.version == request.version]
        return await self.committer.commit(
            request.model, hit, lambda rules, revision: edits.invalidate(rules, revision, request)
        )

    @open_to(AccessRole.ADMIN)
    async def DrainNode(self, request: pb.NodeRequest, _: Context) -> pb.ChangeResponse:
        model = (await self._node(request)).status.model
        present = {holding.status.node for holding in await self._pool(model)}
        return await self.committer.commit(
            model, [request.node], lambda rules, _: edits.drain(rules, request.node, present)
        )

    @open_to(AccessRole.ADMIN)
    async def UndrainNode(self, request: pb.NodeRequest, _: Context) -> pb.ChangeResponse:
        # A drain outlives its node, so that it holds across restarts. It can be lifted meanwhile.
        pools = self.call_guard.views.current.registry.pools
        drained = [model for model, rules in pools.items() if request.node in rules.drained_nodes]
        drained = [model for model in drained if request.model in ("", model)]
        model = drained[0] if len(drained) == 1 else (await self._node(request)).status.model
        return await self.committer.commit(
            model, [request.node], lambda rules, _: edits.undrain(rules, request.node)
        )

    @open_to(AccessRole.ADMIN)
    async def RemoveNode(self, request: pb.NodeRequest, _: Context) -> pb.ChangeResponse:
        holding = await self._node(request)
        model = holding.status.model
        return await self.committer.commit(
            model, [request.node], lambda rules, _: edits.remove(rules, holding)
        )

    @open_to(AccessRole.VIEWER, AccessRole.ADMIN)
    async def GetPoolSettings(self, request: pb.GetPoolSettingsRequest, _: Context) -> PoolSettings:
        model = await self._pool_name(request.model)
        await self._pool(model)
        return settings_in_force(rules_of(self.call_guard.views.current.registry, model).settings)

    @open_to(AccessRole.ADMIN)
    async def ConfigurePool(
        self, request: pb.ConfigurePoolRequest, _: Context
    ) -> pb.ChangeResponse:
        model = await self._pool_name(request.model)  # it need not have nodes yet
        nodes = [holding.status.node for holding in await self.holdings.nodes(model)]
        return await self.committer.commit(
            model, nodes, lambda rules, _: edits.configure(rules, request)
        )

    @open_to(AccessRole.ADMIN)
    async def ForgetPool(self, request: pb.ForgetPoolRequest, _: Context) -> pb.ChangeResponse:
        model = await self._pool_name(request.model)
        nodes = await self._pool(model)
        if heard := [h.status.node for h in nodes if h.status.state != NODE_STATE_SILENT]:
            raise InvalidRequestError(f"{model!r} still has nodes; stop the agent of {heard[0]!r}")
        return await self.committer.commit(model, (), partial(edits.forget, nodes))

    @open_to(AccessRole.ADMIN)
    async def ConfigureTenant(
        self, request: pb.ConfigureTenantRequest, _: Context
    ) -> pb.ChangeResponse:
        return await self.committer.commit_change((), partial(edits.configure_tenant, request))

    @open_to(AccessRole.VIEWER, AccessRole.ADMIN)
    async def ExportConfig(self, request: pb.ExportConfigRequest, _: Context) -> pb.FleetConfig:
        return config.export(self.call_guard.views.current.registry)

    @open_to(AccessRole.ADMIN)
    async def ApplyConfig(
        self, request: pb.ApplyConfigRequest, _: Context
    ) -> pb.ApplyConfigResponse:
        for model in request.config.pools:
            if (pool := await self._pool_name(model)) != model:
                raise InvalidRequestError(
                    f"{model!r} is another name of the pool {pool!r}; use that"
                )
        registry, change = self.call_guard.views.current.registry, partial(config.apply, request)
        draft = changed(registry, change)
        response = pb.ApplyConfigResponse(
            before=config.export(registry), after=config.export(draft)
        )
        for model in request.config.pools:
            old, new = rules_of(registry, model), rules_of(draft, model)
            ended = new.invalidated_versions.keys() - old.invalidated_versions.keys()
            if ended or new.serving_versions != old.serving_versions:
                nodes = await self.holdings.nodes(model)
                _would_serve(registry, model, nodes, new.serving_versions, ended)
        if response.before != response.after and not request.dry_run:
            response.change.CopyFrom(await self.committer.commit_change((), change))
        return response

    @open_to(AccessRole.ADMIN)
    async def Explain(self, request: PlaceRequest, _: Context) -> pb.ExplainResponse:
        request.model = await self.dispatcher.names.find(request.model)
        ask = self.homes.ask(request.model, lambda stub, **o: stub.Explain(request, **o))
        return await ask or await self.dispatcher.explain(request)

    @open_to(AccessRole.VIEWER, AccessRole.ADMIN)
    async def Rank(self, request: pb.RankRequest, _: Context) -> pb.RankResponse:
        return await self._rank(request)

    @open_to(AccessRole.AGENT)
    async def RankNodes(self, request: pb.RankRequest, _: Context) -> pb.RankResponse:
        return pb.RankResponse(nodes=(await self._rank(request)).nodes)

    async def _rank(self, request: pb.RankRequest) -> pb.RankResponse:
        request.model = await self.dispatcher.names.find(request.model)
        ask = self.homes.ask(request.model, lambda stub, **o: stub.Rank(request, **o))
        return await ask or await self.dispatcher.rank(request)

    async def _pool_name(self, model: str) -> str:
        """The pool that a name refers to. A name in the registry wins over an engine's alias."""
        if required_name(model, "the model") in self.call_guard.views.current.registry.pools:
            return model
        return await self.dispatcher.names.find(model)

    async def _pool(self, model: str) -> list[Holding]:
        """A pool's nodes.

        An unknown model is an error, so that a typo does not silently do nothing.
        """
        holdings, registry = self.holdings, self.call_guard.views.current.registry
        nodes = await holdings.nodes(required_name(model, "the model"))
        if not nodes and model not in registry.pools:
            raise unknown_model(model, {h.status.model for h in await holdings.nodes("")})
        return nodes

    async def _node(self, request: pb.NodeRequest) -> Holding:
        node = required_name(request.node, "the node")
        found = [h for h in await self.holdings.nodes(request.model) if h.status.node == node]
        if not found:
            raise NotFoundError(f"there is no node {node!r}; `kvatlas status` lists them")
        if len(found) > 1:
            models = ", ".join(repr(holding.status.model) for holding in found)
            raise InvalidRequestError(f"{models} each have a node {node!r}; name the model")
        return found[0]


def _would_serve(
    registry: Registry,
    model: str,
    nodes: list[Holding],
    versions: Collection[str],
    about_to_end: Collection[str] = (),
) -> list[str]:
    """The nodes that would serve with these versions. It is an error if that leaves none."""
    statuses = [holding.status for holding in nodes]
    in_use = {status.version for status in statuses}
    barred = {name for name in in_use if invalidated_at(registry, model, name)}
    running = [status for status in statuses if status.version in versions or not versions]
    valid = [status for status in running if status.version not in about_to_end]
    serving = [s.node for s in valid if s.state != NODE_STATE_STALE or s.version not in barred]
    if statuses and (versions or about_to_end) and not serving:
        names = " or ".join(map(repr, sorted(set(versions) or in_use)))
        cause = f"the nodes on {names} are invalidated" if running else f"no node runs {names}"
        raise NotFoundError(f"{cause}, so none of {model!r} would serve")
    return serving
