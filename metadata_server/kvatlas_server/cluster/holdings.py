"""Every node in the cluster, pieced together from what each server holds."""

import asyncio
from collections.abc import Collection

from kvatlas_core.shards import HOME_SHARD
from kvatlas_proto.v1 import types_pb2
from kvatlas_proto.v1.peer_pb2 import Holding, HoldingsRequest, HoldingsResponse
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.pools.directory import Pools

_NODES_PER_STEP = 64
_TIMEOUT_S = 2.0
_CREDITED = (types_pb2.NODE_STATE_READY, types_pb2.NODE_STATE_INCOMPLETE)


class Holdings:
    def __init__(self, pools: Pools, servers: Servers) -> None:
        self._pools = pools
        self._servers = servers

    async def here(self, model: str, ready_models: Collection[str] = ()) -> HoldingsResponse:
        response = HoldingsResponse(ready_models=ready_models)
        for pool in list(self._pools.values()):
            for holding in pool.holdings() if model in ("", pool.model) else ():
                response.nodes.append(holding)
                if len(response.nodes) % _NODES_PER_STEP == 0:
                    await asyncio.sleep(0)
        return response

    async def elsewhere(self, model: str) -> dict[str, HoldingsResponse]:
        request = HoldingsRequest(model=model)
        return await self._servers.call_all(
            lambda stub, **o: stub.Holdings(request, **o), _TIMEOUT_S
        )

    async def nodes(self, model: str) -> list[Holding]:
        """Of one pool, or of all if `model` is empty; sorted by model and node."""
        responses = await self.elsewhere(model)
        responses[self._servers.address] = await self.here(model)
        copies: dict[tuple[str, str], dict[str, Holding]] = {}
        for address, response in responses.items():
            for holding in response.nodes:
                name = holding.status.model, holding.status.node
                copies.setdefault(name, {})[address] = holding
        return [self._merge(copies[name]) for name in sorted(copies)]

    def _merge(self, copies: dict[str, Holding]) -> Holding:
        """Combine the copies of a node: load from the home, and keys from the shard's owner."""
        first = next(iter(copies.values()))
        if len(copies) == 1 and first.synced:
            return first
        status = first.status

        def ranked(shard: int) -> list[Holding]:
            order = self._servers.order(status.model, shard)
            listed = [copies[address] for address in order if address in copies]
            heard = [c for c in listed if c.status.state != types_pb2.NODE_STATE_SILENT]
            return heard or listed or list(copies.values())

        home = ranked(HOME_SHARD)[0]
        if home.synced:
            return home
        if keys := next((copy.status for copy in ranked(status.shard) if copy.synced), None):
            home.status.blocks, home.status.cached_tokens = keys.blocks, keys.cached_tokens
            if keys.HasField("engine_sequence"):
                home.status.engine_sequence = keys.engine_sequence
            if home.status.state == types_pb2.NODE_STATE_SYNCING:
                home.status.state, home.status.reason = keys.state, keys.reason
        elif home.status.state in _CREDITED:
            home.status.state = types_pb2.NODE_STATE_SYNCING
            home.status.reason = "no server that answers has its keys yet"
        return home
