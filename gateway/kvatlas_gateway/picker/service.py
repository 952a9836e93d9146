"""The `ext_proc` service: each stream is a request, or an observer of a request's response."""

import contextlib
import secrets
from dataclasses import dataclass
from typing import Any

from kvatlas_gateway.picker import contract
from kvatlas_gateway.picker.chooser import Chooser, Pick
from kvatlas_gateway.picker.stream import (
    Context,
    ProxyLeftError,
    Response,
    Stream,
    read_headers,
    read_message,
    read_metadata,
)
from kvatlas_gateway.picker.watch import Watch
from kvatlas_gateway.routing.apis import style_of
from kvatlas_gateway.routing.calls import Call
from kvatlas_gateway.routing.dispatcher import Dispatcher
from kvatlas_gateway.routing.errors import ApiError
from kvatlas_gateway.routing.metrics import CALLER_LEFT
from kvatlas_gateway.routing.tracing import traced
from kvatlas_proto.v1.ext_proc_pb2 import FromProxy

# In a stream's gRPC metadata, this says that the proxy has an observer.
_OBSERVED = "x-kvatlas-observed"
_FAILS_OPEN = "x-kvatlas-fail-open"
# Where in the proxy's metadata we leave the name by which the observer finds its request.
_NAMESPACE, _WATCH = "kvatlas", "watch"


@dataclass(slots=True)
class _Outcome:
    tenant: str = ""
    call: Call | None = None
    status: int = CALLER_LEFT


class Service:
    def __init__(self, dispatcher: Dispatcher, chooser: Chooser, max_body_bytes: int) -> None:
        self._metrics, self._bearer = dispatcher.metrics, dispatcher.engines.bearer
        self._chooser = chooser
        self._max_body_bytes = max_body_bytes
        self._watches: dict[str, Watch] = {}

    async def process(self, _: Any, context: Context) -> None:
        with contextlib.suppress(ProxyLeftError):
            first = await read_message(context)
            if first.observing:
                await self._observe(context, first)
            else:
                said = [tuple(entry) for entry in context.invocation_metadata() or ()]
                stream = Stream(context, first)
                stream.request.fails_open = (_FAILS_OPEN, "true") in said
                await self._serve(stream, any(name == _OBSERVED for name, _ in said))

    async def _serve(self, stream: Stream, observed: bool) -> None:
        outcome = _Outcome()
        self._metrics.in_flight += 1
        try:
            await self._route(stream, outcome, observed)
        except ApiError as error:
            outcome.status = error.status
            challenge = {"www-authenticate": "Bearer"} if error.status == 401 else {}
            content = error.body(style_of(stream.request.path))
            await stream.respond(Response(error.status, content, error.headers | challenge))
        finally:
            self._metrics.in_flight -= 1
            self._metrics.count_request(outcome.tenant, outcome.call, outcome.status)

    async def _route(self, stream: Stream, outcome: _Outcome, observed: bool) -> None:
        chooser, request = self._chooser, stream.request
        caller = chooser.identify(request)
        outcome.tenant = caller.tenant
        await stream.read_body(self._max_body_bytes)
        outcome.call = call = await chooser.read(caller, request)
        if not call:
            choice = await chooser.without_prompt(caller, request)
            if isinstance(choice, Response):
                outcome.status = choice.status
                await stream.respond(choice)
            else:
                await self._carry(stream, choice, outcome)
            return
        sees_body = observed or stream.carries_response
        with traced(call), contextlib.suppress(ProxyLeftError):
            trip, name = await chooser.place(call, request, sees_body), secrets.token_hex(12)
            watch = self._watches[name] = Watch(trip, lambda: self._watches.pop(name))
            try:
                pick = await chooser.pick(trip, request)
                if observed:
                    pick.forward.metadata[_NAMESPACE] = {_WATCH: name}
                await self._carry(stream, pick, outcome, watch)
            finally:
                if observed:
                    watch.close_after_observer()
                else:
                    if not stream.carries_response:
                        watch.stop_reading()
                    watch.close()

    async def _carry(
        self, stream: Stream, pick: Pick, outcome: _Outcome, watch: Watch | None = None
    ) -> None:
        """Until the proxy ends the stream. Ending it ourselves would lose chunks on their way."""
        await stream.forward(pick.forward)
        while True:
            message = await stream.next()
            if message.HasField("response_headers"):
                headers = read_headers(message.response_headers)
                outcome.status = int(headers.get(":status", 200))
                ours = {"x-kvatlas-node": pick.node}
                if watch:
                    ours = self._begin(watch, pick, message, outcome.status, headers)
                await stream.add_response_headers(ours)
                continue
            if watch and message.HasField("response_body"):
                watch.feed(message.response_body.content, message.response_body.end)
            elif watch and message.HasField("response_trailers") and stream.carries_response:
                watch.feed(b"", True)
            await stream.pass_on(message)

    def _begin(
        self, watch: Watch, pick: Pick, message: FromProxy, status: int, headers: dict[str, str]
    ) -> dict[str, str]:
        """Returns our headers for the caller."""
        served = read_metadata(message.metadata, contract.BALANCER, contract.SERVED)
        if not watch.served_by(served, pick.addresses):
            return {}
        # If we have no key for the engines, the one that was refused is the caller's own.
        if status not in (401, 403) or self._bearer.headers:
            watch.begin(status, headers)
        return watch.trip.answer.headers()

    async def _observe(self, context: Context, message: FromProxy) -> None:
        watch = self._watches.get(read_metadata(message.metadata, _NAMESPACE, _WATCH))
        while watch and watch.reading:
            watch.observe(message.response_body.content, message.response_body.end)
            if watch.reading:
                message = await read_message(context)
