"""The Peer service: what the servers of a cluster ask one another."""

from dataclasses import dataclass
from typing import Any

from kvatlas_proto.v1.admin_pb2 import ExplainResponse, RankRequest, RankResponse
from kvatlas_proto.v1.peer_pb2 import HoldingsRequest, HoldingsResponse, NamesRequest, NamesResponse
from kvatlas_proto.v1.registry_pb2 import Registry
from kvatlas_proto.v1.router_pb2 import PlaceRequest
from kvatlas_proto.v1.types_pb2 import Stamp
from kvatlas_server.api.access import AccessRole
from kvatlas_server.api.router_service import serve_route
from kvatlas_server.api.streams import Context, Service, open_to
from kvatlas_server.cluster.holdings import Holdings
from kvatlas_server.cluster.homes import Homes
from kvatlas_server.cluster.node_feed import NodeFeed
from kvatlas_server.queries.dispatcher import QueryDispatcher, QuerySource


@dataclass
class PeerService(Service):
    internal = True

    dispatcher: QueryDispatcher
    feed: NodeFeed
    holdings: Holdings
    homes: Homes
    clustered: bool

    @open_to(AccessRole.ADMIN)
    async def Relay(self, _: Any, context: Context) -> None:
        source = QuerySource(context.peer(), server=True)
        await serve_route(self.call_guard, self.dispatcher, self.feed, context, source)

    @open_to(AccessRole.ADMIN)
    async def Explain(self, request: PlaceRequest, _: Context) -> ExplainResponse:
        self.homes.require_ready(request.model)
        return await self.dispatcher.explain(request)

    @open_to(AccessRole.ADMIN)
    async def Rank(self, request: RankRequest, _: Context) -> RankResponse:
        self.homes.require_ready(request.model)
        return await self.dispatcher.rank(request)

    @open_to(AccessRole.ADMIN)
    async def Holdings(self, request: HoldingsRequest, _: Context) -> HoldingsResponse:
        return await self.holdings.here(request.model, self.homes.ready_models)

    @open_to(AccessRole.ADMIN)
    async def Names(self, request: NamesRequest, _: Context) -> NamesResponse:
        return NamesResponse(pools=self.dispatcher.names.here())

    @open_to(AccessRole.ADMIN)
    async def Adopt(self, registry: Registry, _: Context) -> Stamp:
        if self.clustered:
            self.call_guard.views.adopt_registry(registry)
        return self.call_guard.views.stamp
