"""One status for the whole cluster, from each server's own part."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from kvatlas.transport.views import scaled_to_zero, shard_count
from kvatlas_core.shards import COPIES, HOME_SHARD
from kvatlas_proto.v1 import status_pb2 as pb
from kvatlas_proto.v1.status_pb2_grpc import StatusStub
from kvatlas_proto.v1.types_pb2 import NodeStatus
from kvatlas_server.cluster.holdings import Holdings
from kvatlas_server.cluster.homes import Homes
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.pools.directory import Pools, unknown_model
from kvatlas_server.pools.rules import versions_of
from kvatlas_server.registry.views import Views
from kvatlas_server.status.pool_status import home_status

_TIMEOUT_S = 3.0


@dataclass
class ClusterStatus:
    pools: Pools
    views: Views
    servers: Servers
    homes: Homes
    holdings: Holdings

    async def whole(self, model: str = "") -> pb.StatusResponse:
        """A server that does not answer is named as such, and its pools come without traffic."""
        view, here = self.views.current, self.servers.address
        statuses = [holding.status for holding in await self.holdings.nodes(model)]
        at_zero = scaled_to_zero(view.registry)
        by_pool: dict[str, list[NodeStatus]] = {m: [] for m in at_zero if model in ("", m)}
        by_pool |= {name: list(nodes) for name, nodes in groupby(statuses, attrgetter("model"))}
        if model and not by_pool:
            raise unknown_model(model, self.pools)
        request = pb.StatusRequest(model=model, local=True)
        parts = await self.servers.call_all(
            lambda stub, **options: stub.GetStatus(request, **options), _TIMEOUT_S, StatusStub
        )
        parts[here] = await self.part(model)
        response = pb.StatusResponse(stamp=self.views.stamp)
        leaving = {server.address: server.leaving for server in view.members}
        for address in leaving | {here: False}:
            answered = address in parts
            response.members.add(address=address, leaving=leaving.get(address), answered=answered)
        homes = {(pool.model, pool.home): pool for part in parts.values() for pool in part.pools}
        for name in sorted(by_pool):
            await asyncio.sleep(0)
            pool = response.pools.add(model=name)
            # While a home moves, two servers may each take themselves for it.
            candidates = (homes.get((name, a)) for a in self.servers.order(name, HOME_SHARD))
            if from_home := next(filter(None, candidates), None):
                pool.MergeFrom(from_home)
            pool.nodes.extend(by_pool[name])
            await asyncio.sleep(0)
            sizes = Counter(node.shard for node in pool.nodes)
            for shard in range(shard_count(view, name)):
                owners = self.servers.order(name, shard)[:COPIES]
                pool.shards.add(shard=shard, owners=owners, nodes=sizes[shard])
            pool.versions.extend(versions_of(view.registry, pool.nodes))
        return response

    async def part(self, model: str) -> pb.StatusResponse:
        """The status of the pools whose home is this server."""
        response = pb.StatusResponse(stamp=self.views.stamp)
        for pool in list(self.pools.values()):
            if model in ("", pool.model) and self.homes.is_here(pool.model):
                response.pools.append(await home_status(pool, self.servers))
        return response
