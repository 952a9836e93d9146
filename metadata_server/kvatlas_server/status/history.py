"""The last hour of a pool or of one of its nodes, from the pool's home."""

import time
from dataclasses import dataclass

from kvatlas import UnavailableError
from kvatlas_core.accounting.timeline import INTERVAL_S, POOL, Timeline
from kvatlas_core.shards import HOME_SHARD
from kvatlas_proto.v1 import status_pb2 as pb
from kvatlas_proto.v1.status_pb2_grpc import StatusStub
from kvatlas_server.cluster.homes import Homes
from kvatlas_server.cluster.names import Names
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.pools.directory import Pools, unknown_model
from kvatlas_server.pools.pool import ServedPool

_TIMEOUT_S = 3.0
_NAMED = 16  # of an event's nodes


@dataclass
class PoolHistories:
    pools: Pools
    servers: Servers
    homes: Homes
    names: Names

    async def find(self, query: pb.HistoryRequest) -> pb.HistoryResponse:
        query.model = await self.names.find(query.model)
        if (pool := self.pools.get(query.model)) is not None and self.homes.is_here(query.model):
            return _history(pool, query.node, self.servers.address)
        if query.local:
            return pb.HistoryResponse()
        query.local = True
        parts = await self.servers.call_all(
            lambda stub, **options: stub.GetHistory(query, **options), _TIMEOUT_S, StatusStub
        )
        for address in self.servers.order(query.model, HOME_SHARD):
            if address in parts and parts[address].home:
                found: pb.HistoryResponse = parts[address]
                return found
        if len(parts) < len(self.servers.links):
            raise UnavailableError("the server that places this pool's requests did not answer")
        raise unknown_model(query.model, self.pools)


def unix_s(at: float) -> int:
    """Of a time on the pools' clock."""
    return round(time.time() - time.monotonic() + at)


def _history(pool: ServedPool, node: str, home: str) -> pb.HistoryResponse:
    now = time.monotonic()
    response = pb.HistoryResponse(
        home=home,
        now_s=unix_s(now),
        interval_s=int(INTERVAL_S),
        pool=_series(pool.timeline, POOL),
        node=_series(pool.timeline, node) if node else None,
        nodes=pool.timeline.nodes(),
    )
    for event in pool.journal.events(now):
        if not (node and event.nodes) or node in event.nodes:
            response.events.add(
                kind=event.kind,
                message=event.message,
                nodes=event.nodes[:_NAMED],
                began_s=unix_s(event.began_at),
                ended_s=None if event.ended_at is None else unix_s(event.ended_at),
                outage=event.outage,
            )
    return response


def _series(timeline: Timeline, node: str) -> pb.Series:
    columns, began_s = timeline.columns(node), unix_s(timeline.end_of(0))
    ended_s = [began_s + int(number * INTERVAL_S) for number in columns.pop("interval")]
    return pb.Series(ended_s=ended_s, **columns)
