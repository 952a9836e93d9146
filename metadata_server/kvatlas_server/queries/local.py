"""Answers routers from the pools held here."""

import math
import time
from asyncio import CancelledError, Future
from collections.abc import Awaitable
from typing import NamedTuple

from kvatlas import KvatlasError, LimitError
from kvatlas_core.admission import queue
from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.request import (
    MAX_HELD_PREFIXES,
    MAX_PROMPT_TOKENS,
    GaveWay,
    Request,
    TokenCounts,
)
from kvatlas_core.index import Match
from kvatlas_core.placement import filters
from kvatlas_core.placement.offers import PlacementResult
from kvatlas_core.tenants.quota import QuotaExceededError
from kvatlas_proto.v1 import router_pb2 as pb
from kvatlas_server.cluster.remote_match import Rematch
from kvatlas_server.config import Limits
from kvatlas_server.convert import (
    MAX_NAME,
    read_lease,
    refusal,
    write_node,
    write_overlap,
    write_placement,
)
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.pool import ServedPool
from kvatlas_server.queries.waiting import QueueWaiters
from kvatlas_server.registry.views import Views


class Pending(NamedTuple):
    notice: pb.Held
    written: Awaitable[None]


class LocalQueries:
    def __init__(self, pools: Pools, waiting: QueueWaiters, views: Views, limits: Limits) -> None:
        self._pools, self._waiting = pools, waiting
        self._views, self._limits = views, limits

    def place(
        self,
        out: pb.PlaceResponse,
        pool: ServedPool,
        request: Request,
        match: Match,
        rows: bytes,
        now: float,
    ) -> Pending | None:
        """Fill `out` now, or return Pending if the request is queued. `rows` are remote matches."""
        if limit := self._past_limit(pool, request.router):
            pool.refuse(request, limit, now)
            raise limit
        if pool.queue.waiting:
            self._waiting.withdraw(pool, request.booking_id)
        pool.placed_at = now
        if request.tenant or request.rivals:
            pool.apply_rules(request)
        try:
            if request.wait_s or request.may_give_way:
                outcome = pool.admit(request, match, Rematch(pool, request, rows), now)
            else:
                outcome = pool.place(request, match, now)
        except (filters.NoCandidatesError, queue.QueueRejectedError, QuotaExceededError) as error:
            raise refusal(pool.model, error) from None
        if isinstance(outcome, PlacementResult):
            self._write(out, pool, request, outcome)
            return None
        if isinstance(outcome, GaveWay):
            way = out.gave_way
            way.rival, way.version = outcome.rival, outcome.version
            way.score_ms, way.wait_ms = outcome.score_s * 1000, outcome.wait_s * 1000
            self._write_booking(out, pool, request)
            return None
        notice = pb.Held(expected_ms=min(int(outcome.expected_s * 1000), 2**31), term=pool.term)
        released = self._waiting.enter(pool, outcome)
        return Pending(notice, self._write_later(out, pool, request, released))

    def overlap(
        self, out: pb.OverlapResponse, pool: ServedPool, request: Request, match: Match
    ) -> None:
        nodes = out.nodes
        for node in pool.fleet.nodes.values():
            if pool.fleet.serves(node, request.version):
                write_overlap(nodes.add(), node, match)
        out.stamp.CopyFrom(self._views.stamp)

    def renewals(
        self, out: pb.RenewalsResponse, pool: ServedPool, asked: pb.RenewalsRequest, now: float
    ) -> None:
        if len(asked.held) > MAX_HELD_PREFIXES:
            raise LimitError(f"a router may hold at most {MAX_HELD_PREFIXES:,} marked prefixes")
        due, released = pool.keeper.renewals(asked.held, pool.estimates.turnover_s(now), now)
        for prefix_id, node, lora, lead_s in due:
            renewal = out.due.add(id=prefix_id, lora=lora)
            write_node(renewal.target, node, pool.clock.read(now) + int(lead_s * 1000))
        out.released.extend(released)
        out.stamp.CopyFrom(self._views.stamp)

    def match_shards(self, request: pb.MatchRequest) -> bytes:
        """For a pool's home: how far the nodes of these shards match, if their keys are here."""
        pool = self._pools.get(request.model)
        if not pool:
            return b""
        keys = request.keys
        match = pool.fleet.index.match(keys, len(keys))
        held = pool.slots_by_shard(request.shard_count, synced=True)
        rows = [match.export(held[shard]) for shard in held.keys() & set(request.shards)]
        return b"".join([*rows, match.export({s.tag: s.slot for s in pool.fleet.stores})])

    def report(self, pool: ServedPool, report: pb.BookingReport, router: str, now: float) -> None:
        kind, booking_id = report.WhichOneof("event"), report.booking_id
        if kind == "still_open":
            pool.extend_lease(booking_id, now)
            return
        if pool.queue.waiting:
            self._waiting.load_fell(pool)
            self._waiting.withdraw(pool, booking_id)
        if kind == "first_token":
            first_token = report.first_token
            self._audit(pool, booking_id, first_token, now)
            elapsed_ms: float = first_token.elapsed_ms
            pool.first_token(booking_id, now, elapsed_ms if 0 < elapsed_ms < math.inf else None)
        elif kind == "finish":
            end = report.finish
            self._audit(pool, booking_id, end, now)
            usage = end.usage if end.HasField("usage") else None
            pool.finish(
                booking_id,
                now,
                end.failed,
                failed_node=end.failed_node,
                busy=end.busy,
                cancelled=end.cancelled,
                output_tokens=end.output_tokens,
                usage=TokenCounts(usage.prompt, usage.cached, usage.output) if usage else None,
            )
        elif kind == "rebook":
            self._rebook(pool, booking_id, report.rebook, router, now)
        elif kind == "degraded":
            pool.accounts.count_degraded(report.degraded)

    def _write(
        self, out: pb.PlaceResponse, pool: ServedPool, request: Request, placement: PlacementResult
    ) -> None:
        write_placement(out, placement)
        self._write_booking(out, pool, request)
        if placement.retention is not None:
            out.retention_clock = pool.clock.read(pool.placed_at)

    def _write_booking(self, out: pb.PlaceResponse, pool: ServedPool, request: Request) -> None:
        out.booking_id, out.term = request.booking_id, pool.term
        out.stamp.CopyFrom(self._views.stamp)
        if allowance := pool.tenancy.allowance(request.tenant, pool.placed_at):
            out.MergeFrom(pb.PlaceResponse(allowance=allowance._asdict()))

    async def _write_later(
        self,
        out: pb.PlaceResponse,
        pool: ServedPool,
        request: Request,
        released: Future[PlacementResult],
    ) -> None:
        try:
            placement = await released
        except CancelledError:
            # The caller left just as the request was placed, so the booking must be ended.
            if not released.cancelled() and not released.exception():
                pool.finish(request.booking_id, time.monotonic(), failed=True, cancelled=True)
            raise
        pool.placed_at = time.monotonic()
        self._write(out, pool, request, placement)

    def _audit(
        self, pool: ServedPool, booking_id: str, event: pb.FirstToken | pb.Finish, now: float
    ) -> None:
        counted = event.HasField("cached_tokens")
        if counted and (dispute := pool.report_cached(booking_id, event.cached_tokens, now)):
            pool.dispute(dispute)

    def _rebook(
        self, pool: ServedPool, booking_id: str, rebook: pb.Rebook, router: str, now: float
    ) -> None:
        node = pool.fleet.nodes.get(rebook.node)
        if not node or len(booking_id) > MAX_NAME or self._past_limit(pool, router):
            return pool.abandon(booking_id, now)
        request = Request(b"", min(rebook.prompt_tokens, MAX_PROMPT_TOKENS), booking_id=booking_id)
        request.session, request.router = rebook.session[:MAX_NAME], router
        request.tenant = rebook.tenant[:MAX_NAME]
        request.lease_s, request.stream = read_lease(rebook.lease_ms), rebook.stream
        booking = Booking(request, node, now, min(rebook.cached_tokens, request.tokens))
        booking.decode_node = pool.fleet.nodes.get(rebook.decode_node)
        pool.rebook(booking, rebook.failed_node, rebook.busy)
        if rebook.decoding:
            pool.first_token(booking_id, now)
        return None

    def _past_limit(self, pool: ServedPool, router: str) -> KvatlasError | None:
        most = self._limits.bookings
        if pool.bookings.weight_by_router.get(router, 0) * 4 >= most:
            return LimitError(f"this router holds {most // 4:,} unfinished bookings, its limit")
        if pool.bookings.weight >= most:
            return LimitError(f"the pool holds {most:,} unfinished bookings (--max-bookings)")
        return None
