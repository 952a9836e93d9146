"""The `ext_proc` service: each stream is a request, or an observer of a request's response."""

import contextlib
import secrets
from functools import partial
from typing import Any

from kvatlas_gateway.access_log import RequestFacts
from kvatlas_gateway.ext_proc import contract
from kvatlas_gateway.ext_proc.chooser import Chooser, Pick
from kvatlas_gateway.ext_proc.stream import (
    Context,
    DirectResponse,
    ProcessingStream,
    ProxyLeftError,
    read_headers,
    read_message,
    read_metadata,
)
from kvatlas_gateway.ext_proc.tracker import ResponseTracker
from kvatlas_gateway.runtime import Runtime
from kvatlas_gateway.tracing import traced
from kvatlas_proto.v1.ext_proc_pb2 import FromProxy
from kvatlas_routing.apis import api_of
from kvatlas_routing.errors import ApiError
from kvatlas_routing.request import request_id_of

# In a stream's gRPC metadata, this says that the proxy has an observer.
_OBSERVED = "x-kvatlas-observed"
_FAILS_OPEN = "x-kvatlas-fail-open"
# Where in the proxy's metadata we leave the name by which the observer finds its request.
_NAMESPACE, _TRACKER = "kvatlas", "tracker"


class ExtProcService:
    def __init__(self, runtime: Runtime, chooser: Chooser, max_body_bytes: int) -> None:
        self._pipeline, self._metrics = runtime.pipeline, runtime.metrics
        self._engine_key, self._account_for = runtime.engine_key, runtime.account_for
        self._chooser = chooser
        self._max_body_bytes = max_body_bytes
        self._trackers: dict[str, ResponseTracker] = {}

    async def process(self, _: Any, context: Context) -> None:
        with contextlib.suppress(ProxyLeftError):
            first = await read_message(context)
            if first.observing:
                await self._observe(context, first)
            else:
                said = [tuple(entry) for entry in context.invocation_metadata() or ()]
                stream = ProcessingStream(context, first)
                stream.request.fails_open = (_FAILS_OPEN, "true") in said
                await self._serve(stream, any(name == _OBSERVED for name, _ in said))

    async def _serve(self, stream: ProcessingStream, observed: bool) -> None:
        facts = RequestFacts(request_id_of(stream.request.headers))
        self._metrics.in_flight.inc()
        try:
            await self._route(stream, facts, observed)
        except ApiError as error:
            facts.status = error.status
            challenge = {"www-authenticate": "Bearer"} if error.status == 401 else {}
            content = api_of(stream.request.path).error_body(error)
            headers = error.headers | challenge | {"x-request-id": facts.request_id}
            await stream.respond(DirectResponse(error.status, content, headers))
        finally:
            self._metrics.in_flight.dec()
            self._account_for(facts)

    async def _route(self, stream: ProcessingStream, facts: RequestFacts, observed: bool) -> None:
        chooser, request = self._chooser, stream.request
        caller = chooser.identify(request)._replace(request_id=facts.request_id)
        facts.tenant = caller.tenant
        await stream.read_body(self._max_body_bytes)
        facts.request = parsed = await chooser.parse(caller, request)
        if not parsed:
            choice = await chooser.without_prompt(caller, request)
            if isinstance(choice, DirectResponse):
                facts.status = choice.status
                await stream.respond(choice)
            else:
                await self._carry(stream, choice, facts)
            return
        sees_stream = observed or stream.carries_response
        with traced(parsed, facts), contextlib.suppress(ProxyLeftError):
            exchange, name = (
                await chooser.place(parsed, request, sees_stream),
                secrets.token_hex(12),
            )
            tracker = self._trackers[name] = ResponseTracker(exchange, partial(self._report, name))
            try:
                pick = await chooser.pick(exchange, request)
                if observed:
                    pick.forward.metadata[_NAMESPACE] = {_TRACKER: name}
                await self._carry(stream, pick, facts, tracker)
            finally:
                if observed:
                    tracker.close_after_observer()
                else:
                    if not stream.carries_response:
                        tracker.stop_reading()
                    tracker.close()

    def _report(self, name: str) -> None:
        self._pipeline.report(self._trackers.pop(name).exchange)

    async def _carry(
        self,
        stream: ProcessingStream,
        pick: Pick,
        facts: RequestFacts,
        tracker: ResponseTracker | None = None,
    ) -> None:
        """Until the proxy ends the stream. Ending it ourselves would lose chunks on their way."""
        await stream.forward(pick.forward)
        while True:
            message = await stream.next()
            if message.HasField("response_headers"):
                headers = read_headers(message.response_headers)
                facts.status = int(headers.get(":status", 200))
                ours = {"x-kvatlas-node": pick.node}
                if tracker:
                    ours = self._begin(tracker, pick, message, facts.status, headers)
                    facts.response = tracker.exchange.response
                await stream.add_response_headers(ours | {"x-request-id": facts.request_id})
                continue
            if tracker and message.HasField("response_body"):
                tracker.feed(message.response_body.content, message.response_body.end)
            elif tracker and message.HasField("response_trailers") and stream.carries_response:
                tracker.feed(b"", True)
            await stream.pass_on(message)

    def _begin(
        self,
        tracker: ResponseTracker,
        pick: Pick,
        message: FromProxy,
        status: int,
        headers: dict[str, str],
    ) -> dict[str, str]:
        """Returns our headers for the caller."""
        served = read_metadata(message.metadata, contract.BALANCER, contract.SERVED)
        if not tracker.served_by(served, pick.addresses):
            return {}
        # If we have no key for the engines, the one that was refused is the caller's own.
        if status not in (401, 403) or self._engine_key.headers:
            tracker.begin(status, headers)
        return tracker.exchange.response.headers()

    async def _observe(self, context: Context, message: FromProxy) -> None:
        tracker = self._trackers.get(read_metadata(message.metadata, _NAMESPACE, _TRACKER))
        while tracker and tracker.reading:
            tracker.observe(message.response_body.content, message.response_body.end)
            if tracker.reading:
                message = await read_message(context)
