"""Matches a prompt against a whole pool, asking other servers for the keys that are not here."""

import asyncio
import time
from typing import NamedTuple

from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match
from kvatlas_core.keys import KEY_BYTES
from kvatlas_proto.v1.router_pb2 import MatchRequest, Query
from kvatlas_server.cluster.servers import PATIENCE_S, Servers
from kvatlas_server.pools.pool import ServedPool

_FRESH_S = 0.1
_ROUNDS = 3  # primary, standby, and a former owner while a shard moves


class RemoteMatch(NamedTuple):
    match: Match  # good only until the next `await`, since nodes change slots
    partial: bool
    rows: bytes


class Rematch:
    """Matches a queued request again, reusing the other servers' last results for it."""

    def __init__(self, pool: ServedPool, request: Request, rows: bytes) -> None:
        self._pool, self._request = pool, request
        self._rows, self._asked_at = rows, time.monotonic()

    def __call__(self) -> Match:
        return merged_match(self._pool, self._request, self._rows)[0]

    async def refresh(self, servers: Servers) -> None:
        if time.monotonic() - self._asked_at > _FRESH_S:
            self._rows = (await match_everywhere(self._pool, self._request, servers)).rows
            self._asked_at = time.monotonic()


def has_remote_keys(pool: ServedPool, servers: Servers) -> bool:
    return bool(servers.links and pool.slots_by_shard(pool.shards, synced=False))


async def match_everywhere(
    pool: ServedPool, request: Request, servers: Servers, traceparent: str = ""
) -> RemoteMatch:
    keys = request.keys[: pool.fleet.reusable_grains(request.tokens) * KEY_BYTES]
    lacking = list(pool.slots_by_shard(pool.shards, synced=False))
    asked: set[tuple[str, int]] = set()
    rows = b""
    for _ in range(_ROUNDS):
        plan: dict[str, list[int]] = {}
        for shard in lacking:
            asking = filter(servers.responsive, servers.order(pool.model, shard))
            if address := next((a for a in asking if (a, shard) not in asked), None):
                asked.add((address, shard))
                plan.setdefault(address, []).append(shard)
        questions = []
        for address, shards in plan.items():
            ask = MatchRequest(model=pool.model, keys=keys, shard_count=pool.shards, shards=shards)
            query = Query(match=ask, traceparent=traceparent)
            questions.append(servers.ask(address, query, PATIENCE_S))
        answers = await asyncio.gather(*questions)
        rows += b"".join(answer.match.rows for answer in answers if answer)
        match, lacking = merged_match(pool, request, rows)
        if not (lacking and plan):
            break
    return RemoteMatch(match, bool(lacking and servers.links), rows)


async def remote_rows(pool: ServedPool, requests: list[Request], servers: Servers) -> list[bytes]:
    """What other servers hold of each prompt, for `merged_match`."""
    if not has_remote_keys(pool, servers):
        return [b""] * len(requests)
    matching = (match_everywhere(pool, request, servers) for request in requests)
    return [found.rows for found in await asyncio.gather(*matching)]


def merged_match(pool: ServedPool, request: Request, rows: bytes) -> tuple[Match, list[int]]:
    """The local match with other servers' rows, and the shards that still lack a node."""
    fleet = pool.fleet
    match = fleet.index.match(request.keys, fleet.reusable_grains(request.tokens))
    elsewhere = pool.slots_by_shard(pool.shards, synced=False)
    wanted: dict[int, int] = {}
    for slots in elsewhere.values():
        wanted.update(slots)
    match.merge(rows, wanted)
    if fleet.stores:
        match.extend(rows, {store.tag: store.slot for store in fleet.stores})
    fleet.complete(match, request.lora)
    return match, [s for s, slots in elsewhere.items() if not wanted.keys().isdisjoint(slots)]
