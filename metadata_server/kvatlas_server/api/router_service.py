"""The Router service."""

import time
from dataclasses import dataclass
from typing import Any

from kvatlas.transport.errors import read_error
from kvatlas_proto.v1 import router_pb2 as pb
from kvatlas_server.api.access import Caller
from kvatlas_server.api.streams import Context, Door, Duplex, Service, header, open_to
from kvatlas_server.cluster.holdings import Holdings
from kvatlas_server.cluster.node_feed import NodeFeed, Watcher
from kvatlas_server.queries.deadlines import CallerClock
from kvatlas_server.queries.dispatch import Asker, Dispatch, Later

_BATCH = 64


@dataclass
class RouterService(Service):
    dispatch: Dispatch
    feed: NodeFeed
    holdings: Holdings

    @open_to(Caller.ROUTER)
    async def Place(self, request: pb.PlaceRequest, context: Context) -> pb.PlaceResponse:
        return (await self._answer(pb.Query(place=request), context)).place

    @open_to(Caller.ROUTER)
    async def Overlap(self, request: pb.OverlapRequest, context: Context) -> pb.OverlapResponse:
        return (await self._answer(pb.Query(overlap=request), context)).overlap

    @open_to(Caller.ROUTER)
    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        for report in request.reports:
            self.dispatch.report(report, Asker(context.peer()), time.monotonic())
        return pb.ReportResponse()

    @open_to(Caller.ROUTER, Caller.VIEWER, Caller.ADMIN)
    async def ListNodes(self, request: pb.ListNodesRequest, _: Context) -> pb.ListNodesResponse:
        self.door.require_current()
        holdings = await self.holdings.nodes(await self.dispatch.names.find(request.model))
        statuses = [holding.status for holding in holdings]
        return pb.ListNodesResponse(nodes=statuses, stamp=self.door.views.stamp)

    @open_to(Caller.ROUTER)
    async def Route(self, _: Any, context: Context) -> None:
        self.door.require_current()
        await serve_route(self.door, self.dispatch, self.feed, context, Asker(context.peer()))

    async def _answer(self, query: pb.Query, context: Context) -> pb.Answer:
        self.door.require_current()
        query.traceparent = header(context, "traceparent")
        answer = self.dispatch.answer(query, Asker(context.peer()), time.monotonic())
        if not isinstance(answer, pb.Answer):
            answer = await answer
        if answer.HasField("error"):
            raise read_error(answer.error)
        return answer


async def serve_route(
    door: Door, dispatch: Dispatch, feed: NodeFeed, context: Context, asker: Asker
) -> None:
    role = Caller.ADMIN if asker.server else Caller.ROUTER
    stream = Duplex(door, context, pb.RouteResponse, role)
    clock = CallerClock()

    def tell_held(notice: pb.Held) -> None:
        stream.held.add(notice.id)
        stream.respond().held.append(notice)

    def next_node_update() -> pb.NodeListUpdate | None:
        if stream.unwritten is not None and stream.unwritten.HasField("nodes"):
            return None
        update = stream.respond().nodes
        update.SetInParent()
        return update

    asker = asker._replace(tell_held=tell_held)
    watcher = Watcher(asker.server, next_node_update)

    async def respond_later(later: Later) -> None:
        answer = await later
        stream.held.discard(answer.id)
        stream.respond().answers.append(answer)

    async def answer_together(queries: list[pb.Query]) -> None:
        """A batch that is answered in parts comes back as smaller batches, which cost more."""
        answers = []
        for query in queries:
            if (now := time.monotonic()) > stream.turn_ends_at:
                now = await stream.next_turn()
            late = clock.has_passed(query.deadline_ms, now)
            answer = dispatch.skip(query) if late else dispatch.answer(query, asker, now)
            if isinstance(answer, pb.Answer):
                answers.append(answer)
            else:
                stream.spawn(respond_later(answer))
        if answers:
            stream.respond(len(answers)).answers.extend(answers)

    async def handle(request: pb.RouteRequest) -> None:
        if not asker.server:  # hearing one another is how servers come to be current again
            door.require_current()
        clock.hear(request.clock_ms, time.monotonic())
        if request.watch_nodes and watcher not in feed.watchers:
            feed.add(watcher)
        if request.ping:
            stream.respond()
        for report in request.reports:
            if (now := time.monotonic()) > stream.turn_ends_at:
                now = await stream.next_turn()
            dispatch.report(report, asker, now)
        for start in range(0, len(request.queries), _BATCH):
            await answer_together(request.queries[start : start + _BATCH])

    try:
        await stream.run(handle)
    finally:
        feed.watchers.discard(watcher)
