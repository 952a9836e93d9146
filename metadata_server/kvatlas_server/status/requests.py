"""The recent requests of the whole cluster, from the log of each server's pools."""

import asyncio
import heapq
import time
from collections.abc import Iterable
from dataclasses import dataclass

from kvatlas_core.accounting.request_log import LoggedRequest, RequestEnd
from kvatlas_proto.v1 import status_pb2 as pb
from kvatlas_proto.v1.status_pb2_grpc import StatusStub
from kvatlas_server.cluster.names import Names
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.convert import write_miss
from kvatlas_server.pools.directory import Pools

_TIMEOUT_S = 3.0
_USUAL_LIMIT = 20
_MOST = 1_000
_READ_AT_ONCE = 1_000


@dataclass
class RecentRequests:
    pools: Pools
    servers: Servers
    names: Names

    async def find(self, query: pb.ListRequestsRequest) -> pb.ListRequestsResponse:
        """Every server is asked, since a pool's earlier home still has its own part."""
        query.model = await self.names.find(query.model)
        found = await self._here(query)
        response = pb.ListRequestsResponse()
        if not query.local:
            query.local = True
            parts = await self.servers.call_all(
                lambda stub, **options: stub.ListRequests(query, **options), _TIMEOUT_S, StatusStub
            )
            found += [each for part in parts.values() for each in part.requests]
            response.unanswered.extend(sorted(self.servers.links.keys() - parts.keys()))
        response.requests.extend(_first(found, query))
        return response

    async def _here(self, query: pb.ListRequestsRequest) -> list[pb.RequestRecord]:
        found: list[pb.RequestRecord] = []
        for pool in [pool for pool in self.pools.values() if query.model in ("", pool.model)]:
            now, matching = time.monotonic(), []
            for count, logged in enumerate(pool.requests.recent(), 1):
                if _matches(logged, query, now):
                    matching.append(
                        (logged.waited_s(now) if query.slowest else -count, count, logged)
                    )
                if count % _READ_AT_ONCE == 0:
                    await asyncio.sleep(0)
            first = heapq.nlargest(_limit(query), matching)
            found += [_record(pool.model, logged, time.monotonic()) for *_, logged in first]
        return found


def _limit(query: pb.ListRequestsRequest) -> int:
    return min(query.limit or _USUAL_LIMIT, _MOST)


def _first(
    records: Iterable[pb.RequestRecord], query: pb.ListRequestsRequest
) -> list[pb.RequestRecord]:
    return heapq.nsmallest(
        _limit(query), records, key=lambda each: -each.waited_s if query.slowest else each.age_s
    )


def _matches(logged: LoggedRequest, query: pb.ListRequestsRequest, now: float) -> bool:
    return (
        query.id in ("", logged.id)
        and query.node in ("", logged.node, logged.chosen)
        and query.tenant in ("", logged.tenant)
        and logged.waited_s(now) >= query.slower_than_s
    )


def _record(model: str, logged: LoggedRequest, now: float) -> pb.RequestRecord:
    record = pb.RequestRecord(
        id=logged.id,
        model=model,
        tenant=logged.tenant,
        router=logged.router,
        age_s=now - logged.began_at,
        outcome=logged.end.value,
        node=logged.node,
        chosen_node=logged.chosen,
        reason=logged.reason,
        runner_up=logged.runner_up,
        runner_up_cached_tokens=logged.runner_up_tokens,
        prompt_tokens=logged.tokens,
        predicted_tokens=logged.expected_tokens,
        cached_tokens=logged.found_tokens,
        output_tokens=logged.output_tokens,
        waited_s=logged.waited_s(now),
        tokenize_s=logged.tokenize_s,
        queued_s=logged.router_wait_s + logged.placed_at - logged.arrived_at,
    )
    if miss := logged.miss:
        write_miss(record.miss, miss)
    if logged.end is not RequestEnd.REFUSED:
        record.engine_s = (logged.ended_at or now) - logged.placed_at
    if logged.prefilled_at is not None:
        record.prefill_s = logged.prefilled_at - logged.placed_at
    return record
