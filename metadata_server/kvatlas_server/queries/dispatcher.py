"""Gets each query answered: here at once, here after asking other shards, or by the pool's home."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from grpc import StatusCode

from kvatlas import (
    InvalidRequestError,
    KvatlasError,
    NotFoundError,
    OverloadedError,
    RateLimitError,
    UnavailableError,
)
from kvatlas.transport.errors import error_for
from kvatlas.transport.queue_wait import QueueWait
from kvatlas.transport.tracing import answering, describe_placement, mark_failed
from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match
from kvatlas_proto.v1.admin_pb2 import ExplainResponse, RankRequest, RankResponse
from kvatlas_proto.v1.router_pb2 import Answer, BookingReport, Held, PlaceRequest, Query
from kvatlas_proto.v1.types_pb2 import Error
from kvatlas_server.cluster.homes import Homes
from kvatlas_server.cluster.names import Names
from kvatlas_server.cluster.remote_match import has_remote_keys, match_everywhere
from kvatlas_server.cluster.servers import PATIENCE_S, Servers
from kvatlas_server.convert import MAX_NAME, checked_name, read_overlap, read_place
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.expected_agents import ExpectedAgents
from kvatlas_server.pools.pool import ServedPool
from kvatlas_server.queries.explain import explain
from kvatlas_server.queries.local import LocalQueries, Pending
from kvatlas_server.queries.meter import QueryMeter
from kvatlas_server.queries.ranking import rank_pool

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_RELAY_WAIT_S: Final = 1.5 * PATIENCE_S  # the home may itself be waiting for a silent shard

_TOO_LATE: Final = Error(
    code=StatusCode.DEADLINE_EXCEEDED.value[0],
    message="the server was too busy to answer in time",
    transient=True,
)

Later = Coroutine[Any, Any, Answer]


class QuerySource(NamedTuple):
    name: str
    server: bool = False  # what another server sends is never relayed again
    notify_queued: Callable[[Held], None] = lambda notice: None


class _Call:
    queued_s = 0.0  # time in the admission queue, which is left out of the query's duration

    def __init__(self, query: Query, source: QuerySource, now: float) -> None:
        self.query, self.source, self.began = query, source, now
        # The field that is set in the query, and will be in its answer.
        self.kind: str = query.WhichOneof("request") or ""
        self.message: Any = getattr(query, self.kind) if self.kind else None
        self.span: Span | None = None
        if query.traceparent:
            self.span = answering(f"kvatlas.server.{self.kind}", query)

    def notify_queued(self, notice: Held) -> None:
        self.source.notify_queued(
            Held(id=self.query.id, expected_ms=notice.expected_ms, term=notice.term)
        )


class QueryDispatcher:
    def __init__(
        self,
        pools: Pools,
        local: LocalQueries,
        servers: Servers,
        homes: Homes,
        names: Names,
        expected_agents: ExpectedAgents,
        secret: bytes,
    ) -> None:
        self.meter, self.names = QueryMeter(), names
        self._pools, self._local, self._servers, self._homes = pools, local, servers, homes
        self._secret = secret
        self._expected_agents = expected_agents
        self._answered_by: dict[str, str] = {}
        # By booking id, the requests that are waiting for other shards' matches.
        self._matching: dict[str, Request] = {}

    def answer(self, query: Query, source: QuerySource, now: float) -> Answer | Later:
        """Never raises: a failure is an answer too. A lone server always answers at once."""
        call = _Call(query, source, now)
        try:
            answer = self._answer(call, now)
        except KvatlasError as error:
            return self._observe(call, self._failure(query, error), failed=True)
        if isinstance(answer, Answer):
            return self._observe(call, answer, failed=False)
        return self._finish_later(call, answer)

    def skip(self, query: Query) -> Answer:
        """Answer a query with an error and no work, because its deadline has passed."""
        self.meter.skipped += 1
        return Answer(id=query.id, error=_TOO_LATE)

    def report(self, report: BookingReport, source: QuerySource, now: float) -> None:
        model = report.model
        if (pool := self._pools.get(model)) is None and not source.server:
            model = report.model = self.names.pool_of(model)
            if (pool := self._pools.get(model)) is None:
                self.names.when_found(model, partial(self._report_again, report, source))
        if self._matching and report.HasField("finish"):
            self._matching.pop(report.booking_id, None)
        relay = not (source.server or self._is_home(model))
        if relay and (ahead := list(self._homes.ahead(model))):
            home = self._answered_by.get(model)
            self._servers.links[home if home in ahead else ahead[0]].report(report)
            # A finish is also applied here, in case this server made the booking.
            if not report.HasField("finish"):
                return
        if pool is not None:
            self._local.report(pool, report, source.name, now)

    async def explain(self, place: PlaceRequest) -> ExplainResponse:
        request = read_place(place, self._secret, router="")
        return await explain(self._pools.require(place.model), request, self._servers)

    async def rank(self, request: RankRequest) -> RankResponse:
        return await rank_pool(self._pools.require(request.model), self._servers, request.limit)

    def _report_again(self, report: BookingReport, source: QuerySource, model: str) -> None:
        """Send a report again under its pool's own name, since servers ignore a relayed alias."""
        renamed = BookingReport()
        renamed.CopyFrom(report)
        renamed.model = model
        self.report(renamed, source, time.monotonic())

    def _is_home(self, model: str) -> bool:
        """Like `Homes.is_here`, but spares a lone server the call into uncompiled code."""
        return not self._servers.links or self._homes.is_here(model)

    def _answer(self, call: _Call, now: float) -> Answer | Later:
        if call.kind == "match" and call.source.server:
            return Answer(id=call.query.id, match={"rows": self._local.match_shards(call.message)})
        if call.kind not in ("place", "overlap", "renewals"):
            raise InvalidRequestError("a query must be a place, overlap or renewals request")
        model: str = call.message.model
        if call.source.server:
            # Aliases are not resolved here: the relaying server chose this one by the name that it
            # sent, which is right only for the pool's own name.
            self._homes.require_ready(model)
            return self._answer_here(call, model, now)
        if model not in self._pools:
            model = call.message.model = self.names.pool_of(checked_name(model, "model"))
        if not self._is_home(model):
            return self._relay(call, model)
        return self._answer_here(call, model, now)

    def _answer_here(self, call: _Call, model: str, now: float) -> Answer | Later:
        if call.kind == "renewals":
            answer = Answer(id=call.query.id)
            self._local.renewals(answer.renewals, self._pools.require(model), call.message, now)
            return answer
        if call.kind == "place":
            request = read_place(call.message, self._secret, call.source.name)
        else:
            request = read_overlap(call.message, self._secret)
        pool = self._pools.require(model)
        if self._servers.links and has_remote_keys(pool, self._servers):
            return self._answer_with_shards(call, pool, request)
        return self._decide(call, pool, request, pool.fleet.match(request), b"", now)

    async def _answer_with_shards(self, call: _Call, pool: ServedPool, request: Request) -> Answer:
        self._matching[request.booking_id] = request
        try:
            found = await match_everywhere(pool, request, self._servers, call.query.traceparent)
        finally:
            if awaited := self._matching.get(request.booking_id) is request:
                del self._matching[request.booking_id]
        if request.booking_id and not awaited:
            raise UnavailableError("the request was finished or placed again meanwhile")
        decided = self._decide(call, pool, request, found.match, found.rows, time.monotonic())
        answer = decided if isinstance(decided, Answer) else await decided
        getattr(answer, call.kind).partial = found.partial
        return answer

    def _decide(
        self, call: _Call, pool: ServedPool, request: Request, match: Match, rows: bytes, now: float
    ) -> Answer | Later:
        answer = Answer()
        answer.id = call.query.id
        if call.kind == "overlap":
            self._local.overlap(answer.overlap, pool, request, match)
        elif pending := self._local.place(answer.place, pool, request, match, rows, now):
            call.notify_queued(pending.notice)
            return _once_written(answer, pending)
        return answer

    async def _relay(self, call: _Call, model: str) -> Answer:
        query, queue_wait = call.query, None
        if query.place.wait_ms:
            query.place.booking_id = query.place.booking_id or os.urandom(12).hex()
            queue_wait = QueueWait(query.place, call.notify_queued)
        for address in self._homes.ahead(model):
            try:
                answer = await self._servers.ask(address, query, _RELAY_WAIT_S, queue_wait)
            except asyncio.CancelledError:
                self._take_back(address, query.place, model)
                raise
            if answer and not answer.error.transient:
                if not answer.HasField("error"):
                    self._answered_by[model] = address
                answer.id = query.id
                return answer
            if not answer:
                self._take_back(address, query.place, model)
        if (pool := await self.names.find(model)) != model:
            call.message.model = pool
            here = self._answer(call, time.monotonic())
        else:
            here = self._answer_here(call, model, time.monotonic())
        self._answered_by.pop(model, None)
        return here if isinstance(here, Answer) else await here

    def _take_back(self, address: str, place: PlaceRequest, model: str) -> None:
        """Cancel a booking on a server that did not answer, since it may still make it late."""
        if place.booking_id and (link := self._servers.links.get(address)):
            finish = {"failed": True, "cancelled": True}
            link.report(BookingReport(model=model, booking_id=place.booking_id, finish=finish))

    async def _finish_later(self, call: _Call, later: Later) -> Answer:
        waited_ms = call.query.place.waited_ms  # time that it was already queued on another server
        try:
            answer = await later
        except KvatlasError as error:
            answer = self._failure(call.query, error)
        call.queued_s = max(answer.place.waited_ms - waited_ms, 0) / 1000
        return self._observe(call, answer, answer.HasField("error"))

    def _observe(self, call: _Call, answer: Answer, failed: bool) -> Answer:
        # A relayed query is counted by the server that its router asked.
        if not call.source.server or call.kind == "match":
            if failed:
                self.meter.failures[answer.error.code] += 1
            else:
                busy_s = time.monotonic() - call.began - call.queued_s
                self.meter.durations[call.kind].add(max(busy_s, 0.0))
        if span := call.span:
            _describe(span, call, answer)
            span.set_attribute("kvatlas.member", self._servers.address)
            span.end()
        return answer

    def _failure(self, query: Query, error: KvatlasError) -> Answer:
        if isinstance(error, NotFoundError) and (causes := self._servers.unreachable()):
            error = UnavailableError(f"no server that answers holds this pool; {causes[0]}")
        may_exist = self._expected_agents.any() or bool(self._servers.links)
        transient = isinstance(error, UnavailableError) or (
            isinstance(error, NotFoundError) and may_exist
        )
        failure = {"code": error.code.value[0], "message": str(error), "transient": transient}
        if isinstance(error, OverloadedError):
            failure["retry_after_s"] = error.retry_after_s
        if isinstance(error, RateLimitError):
            failure["allowance"] = error.allowance._asdict()
        return Answer(id=query.id, error=failure)


async def _once_written(answer: Answer, pending: Pending) -> Answer:
    await pending.written
    return answer


def _describe(span: "Span", call: _Call, answer: Answer) -> None:
    if call.kind:
        span.set_attribute("kvatlas.model", call.message.model[:MAX_NAME])
    if answer.HasField("error"):
        mark_failed(span, type(error_for(answer.error.code, "")).__name__)
    elif answer.HasField("place"):
        prompt = call.message.prompt
        describe_placement(span, prompt.length or len(prompt.tokens), answer.place)
