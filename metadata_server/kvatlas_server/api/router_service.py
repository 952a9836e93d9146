"""The Router service."""

import time
from dataclasses import dataclass
from typing import Any

from kvatlas.transport.errors import read_error
from kvatlas_proto.v1 import router_pb2 as pb
from kvatlas_server.api.access import AccessRole
from kvatlas_server.api.streams import BidiStream, CallGuard, Context, Service, header, open_to
from kvatlas_server.cluster.holdings import Holdings
from kvatlas_server.cluster.node_feed import NodeFeed, Watcher
from kvatlas_server.queries.deadlines import CallerClock
from kvatlas_server.queries.dispatcher import Later, QueryDispatcher, QuerySource

_BATCH = 64


@dataclass
class RouterService(Service):
    dispatcher: QueryDispatcher
    feed: NodeFeed
    holdings: Holdings

    @open_to(AccessRole.ROUTER)
    async def Place(self, request: pb.PlaceRequest, context: Context) -> pb.PlaceResponse:
        return (await self._answer(pb.Query(place=request), context)).place

    @open_to(AccessRole.ROUTER)
    async def Overlap(self, request: pb.OverlapRequest, context: Context) -> pb.OverlapResponse:
        return (await self._answer(pb.Query(overlap=request), context)).overlap

    @open_to(AccessRole.ROUTER)
    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        for report in request.reports:
            self.dispatcher.report(report, QuerySource(context.peer()), time.monotonic())
        return pb.ReportResponse()

    @open_to(AccessRole.ROUTER, AccessRole.VIEWER, AccessRole.ADMIN)
    async def ListNodes(self, request: pb.ListNodesRequest, _: Context) -> pb.ListNodesResponse:
        self.call_guard.require_current()
        holdings = await self.holdings.nodes(await self.dispatcher.names.find(request.model))
        self.feed.push_new_nodes()
        statuses = [holding.status for holding in holdings]
        return pb.ListNodesResponse(nodes=statuses, stamp=self.call_guard.views.stamp)

    @open_to(AccessRole.ROUTER)
    async def Route(self, _: Any, context: Context) -> None:
        self.call_guard.require_current()
        await serve_route(
            self.call_guard, self.dispatcher, self.feed, context, QuerySource(context.peer())
        )

    async def _answer(self, query: pb.Query, context: Context) -> pb.Answer:
        self.call_guard.require_current()
        query.traceparent = header(context, "traceparent")
        answer = self.dispatcher.answer(query, QuerySource(context.peer()), time.monotonic())
        if not isinstance(answer, pb.Answer):
            answer = await answer
        if answer.HasField("error"):
            raise read_error(answer.error)
        return answer


async def serve_route(
    call_guard: CallGuard,
    dispatcher: QueryDispatcher,
    feed: NodeFeed,
    context: Context,
    source: QuerySource,
) -> None:
    role = AccessRole.ADMIN if source.server else AccessRole.ROUTER
    stream = BidiStream(call_guard, context, pb.RouteResponse, role)
    clock = CallerClock()

    def notify_queued(notice: pb.Held) -> None:
        stream.queued_ids.add(notice.id)
        stream.respond().held.append(notice)

    def next_node_update() -> pb.NodeListUpdate | None:
        if stream.unwritten is not None and stream.unwritten.HasField("nodes"):
            return None
        update = stream.respond().nodes
        update.SetInParent()
        return update

    source = source._replace(notify_queued=notify_queued)
    watcher = Watcher(source.server, next_node_update)

    async def respond_later(later: Later) -> None:
        answer = await later
        stream.queued_ids.discard(answer.id)
        stream.respond().answers.append(answer)

    async def answer_together(queries: list[pb.Query]) -> None:
        """Answer a batch in one response if possible.

        Partial responses make the client send smaller batches, which cost more.
        """
        answers = []
        for query in queries:
            if (now := time.monotonic()) > stream.turn_ends_at:
                now = await stream.next_turn()
            late = clock.has_passed(query.deadline_ms, now)
            answer = dispatcher.skip(query) if late else dispatcher.answer(query, source, now)
            if isinstance(answer, pb.Answer):
                answers.append(answer)
            else:
                stream.spawn(respond_later(answer))
        if answers:
            feed.push_new_nodes()
            stream.respond(len(answers)).answers.extend(answers)

    async def handle(request: pb.RouteRequest) -> None:
        # Other servers are exempt, since hearing from them is how this one becomes current again.
        if not source.server:
            call_guard.require_current()
        clock.hear(request.clock_ms, time.monotonic())
        if request.watch_nodes and watcher not in feed.watchers:
            feed.add(watcher)
        if request.ping:
            stream.respond()
        for report in request.reports:
            if (now := time.monotonic()) > stream.turn_ends_at:
                now = await stream.next_turn()
            dispatcher.report(report, source, now)
        for start in range(0, len(request.queries), _BATCH):
            await answer_together(request.queries[start : start + _BATCH])

    try:
        await stream.run(handle)
    finally:
        feed.watchers.discard(watcher)
