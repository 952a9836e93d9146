"""What every gRPC handler shares: the role check, error statuses, and two-way streams."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import grpc
from google.protobuf.message import DecodeError, Message

from kvatlas import InvalidRequestError, KvatlasError, OverloadedError, UnavailableError
from kvatlas.transport.protocol import PROTOCOL, PROTOCOL_HEADER, protocol_of
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_proto.v1.router_pb2 import RouteResponse
from kvatlas_proto.v1.uplink_pb2 import SyncResponse
from kvatlas_server.api.access import Access, AccessRole
from kvatlas_server.pools.expected_agents import ExpectedAgents
from kvatlas_server.registry.views import Views

Context = grpc.aio.ServicerContext[Any, Any]
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])
Response = TypeVar("Response", RouteResponse, SyncResponse)

_STEP_S = 0.002  # how long one stream may work before the others get a turn
# The time for agents' updates in each pass of the event loop. It is short because a query takes
# several passes, and may wait this long in each.
_BULK_STEP_S = 0.000_5
_MAX_UNSENT = 4096  # the most replies buffered for a caller that is not reading


@dataclass
class CallGuard:
    """The checks that every call must pass: its token, its protocol, and this server's state."""

    access: Access
    views: Views
    notice_stall: Callable[[], None]
    expected_agents: ExpectedAgents
    # Says why this server may have missed a change of the registry, if it may have.
    why_outdated: Callable[[], str] = lambda: ""
    serving: bool = False
    stopping: bool = False
    streams: "set[BidiStream[Any]]" = field(default_factory=set)

    def why_not_ready(self) -> str:
        return self.why_outdated() if self.serving else "starting or stopping"

    def require_current(self) -> None:
        if reason := self.why_outdated():
            raise UnavailableError(reason)

    def require_own_protocol(self, context: Context) -> None:
        if (theirs := protocol_of(context.invocation_metadata())) != PROTOCOL:
            self.expected_agents.note_mismatch(context.peer())
            age = "a newer" if theirs < PROTOCOL else "an older"
            raise UnavailableError(
                f"the server runs {age} kvatlas than its caller: upgrade them together"
            )

    def reload_tokens(self) -> None:
        if self.access.reload():
            for stream in self.streams:
                stream.check_token()

    def close(self) -> None:
        self.stopping = True
        for stream in self.streams:
            stream.wake.set()


@dataclass
class Service:
    call_guard: CallGuard
    internal: ClassVar[bool] = False  # only for programs of this server's own protocol version


class Unparsed(NamedTuple):
    """A request as it arrived. Parsing can be costly, so `open_to` admits the caller first."""

    kind: type[Message]
    raw: bytes

    def parse(self) -> Message:
        try:
            return self.kind.FromString(self.raw)
        except DecodeError:
            raise InvalidRequestError(f"not a valid {self.kind.__name__}") from None


def open_to(*roles: AccessRole) -> Callable[[Handler], Handler]:
    """Admit only these roles to a method of a Service, and turn its errors into statuses."""

    def guard(handler: Handler) -> Handler:
        @functools.wraps(handler)
        async def guarded(service: Service, request: Any, context: Context) -> Any:
            try:
                service.call_guard.access.check(authorization(context), *roles)
                if service.internal:
                    service.call_guard.require_own_protocol(context)
                service.call_guard.notice_stall()
                if isinstance(request, Unparsed):
                    request = request.parse()
                return await handler(service, request, context)
            except KvatlasError as error:
                if isinstance(error, OverloadedError):
                    context.set_trailing_metadata(
                        (("retry-after-s", f"{error.retry_after_s:.3f}"),)
                    )
                await context.abort(error.code, str(error)[:2000])

        return cast(Handler, guarded)

    return guard


def authorization(context: Context) -> str:
    return header(context, "authorization")


def header(context: Context, name: str) -> str:
    headers = context.invocation_metadata() or ()
    return next((str(value) for key, value in headers if key == name), "")


class TimeSlicer:
    """Limits the time that many streams together take in each pass of the event loop.

    This keeps queries from waiting behind bulk work. Work under `async with` must not await
    anything.
    """

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._began = self._spent_s = 0.0

    async def __aenter__(self) -> None:
        await self._queue.acquire()
        self._began = time.monotonic()

    async def __aexit__(self, *_: object) -> None:
        self._spent_s += time.monotonic() - self._began
        try:
            if self._spent_s > _BULK_STEP_S:
                self._spent_s = 0.0
                await asyncio.sleep(0)
        finally:
            self._queue.release()


class BidiStream(Generic[Response]):
    """Reads requests and writes responses. Replies added during a write share the next response."""

    def __init__(
        self, call_guard: CallGuard, context: Context, kind: type[Response], role: AccessRole
    ) -> None:
        self._call_guard = call_guard
        self._context = context
        self._kind: type[Response] = kind
        self._role = role
        self._next: Response | None = None
        self._unsent = 0
        # Queries in an admission queue. They do not count as congestion, since that queue has its
        # own limit.
        self.queued_ids: set[int] = set()
        self.wake = asyncio.Event()
        self._written = asyncio.Event()
        self.turn_ends_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self._reader: asyncio.Task[None] | None = None
        self._token_withdrawn = False

    def respond(self, replies: int = 1) -> Response:
        """The next response, to add to. It will be sent even if it stays empty."""
        if self._next is None:
            self._next = self._kind()
            self.wake.set()
        self._unsent += replies
        return self._next

    @property
    def unwritten(self) -> Response | None:
        return self._next

    @property
    def congested(self) -> bool:
        return self._unsent + len(self._tasks) - len(self.queued_ids) >= _MAX_UNSENT

    def spawn(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def check_token(self) -> None:
        """End the stream if its token no longer counts, even if its caller is sending nothing."""
        try:
            self._call_guard.access.check(authorization(self._context), self._role)
        except KvatlasError:
            self._token_withdrawn = True
            if self._reader:
                self._reader.cancel()

    async def next_turn(self) -> float:
        """Yield to other streams and wait out any congestion. Returns when the new turn begins."""
        await asyncio.sleep(0)
        while self.congested:
            self._written.clear()
            await self._written.wait()
        self.turn_ends_at = (now := time.monotonic()) + _STEP_S
        return now

    async def run(self, handle: Callable[[Any], Awaitable[None]]) -> None:
        call_guard, views = self._call_guard, self._call_guard.views
        reader = self._reader = asyncio.create_task(self._read(handle))
        reader.add_done_callback(lambda _: self.wake.set())
        views.listeners[self._show] = None
        call_guard.streams.add(self)
        self._show(views.current)
        try:
            await self._context.send_initial_metadata((PROTOCOL_HEADER,))
            while self._next is not None or not (reader.done() or call_guard.stopping):
                await self.wake.wait()
                self.wake.clear()
                if self._next is not None:
                    response, self._next, self._unsent = self._next, None, 0
                    await self._context.write(response)
                    self._written.set()
            if self._token_withdrawn:
                # UNAVAILABLE makes the caller reconnect, and so read its token file again.
                raise UnavailableError("the token of this stream was withdrawn")
            if not reader.done():
                raise UnavailableError("the server is stopping")
            reader.result()
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            return  # the caller has gone
        finally:
            del views.listeners[self._show]
            call_guard.streams.remove(self)
            for task in (reader, *self._tasks):
                task.cancel()

    async def _read(self, handle: Callable[[Any], Awaitable[None]]) -> None:
        while (request := await self._next_request()) is not grpc.aio.EOF:
            self._call_guard.notice_stall()
            self.turn_ends_at = time.monotonic() + _STEP_S
            if self.congested:
                await self.next_turn()
            await handle(request)
            if self._next is not None:
                await asyncio.sleep(0)  # starting the next read would hold up this response
        await asyncio.gather(*self._tasks)

    async def _next_request(self) -> Any:
        try:
            return await self._context.read()
        except DecodeError:
            raise InvalidRequestError("the request is not a valid protobuf message") from None

    def _show(self, view: View) -> None:
        self.respond().view.CopyFrom(view)
