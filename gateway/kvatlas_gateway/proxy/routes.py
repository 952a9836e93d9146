"""The HTTP API."""

import asyncio
import contextlib
from dataclasses import replace
from functools import partial
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from kvatlas_gateway.caches.rules import CacheControl
from kvatlas_gateway.config import GatewayConfig
from kvatlas_gateway.proxy.layers import Layers
from kvatlas_gateway.proxy.lines import Line
from kvatlas_gateway.proxy.shutdown import Shutdown
from kvatlas_gateway.routing import streams
from kvatlas_gateway.routing.answers import Answer, Layer
from kvatlas_gateway.routing.apis import APIS, RESPONSES, style_of
from kvatlas_gateway.routing.calls import Call
from kvatlas_gateway.routing.cards import Cards
from kvatlas_gateway.routing.dispatcher import Dispatcher
from kvatlas_gateway.routing.engines import HTTP_FAILURES, outage, passed_back, refusal
from kvatlas_gateway.routing.errors import ApiError, body_too_large
from kvatlas_gateway.routing.metrics import CALLER_LEFT
from kvatlas_gateway.routing.tracing import traced
from kvatlas_serving.monitoring import health_routes, metrics_route

_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}


class _CallerLeftError(Exception):
    """Not a ConnectionError, which the router would take for the engine's."""


class _EventResponse:
    """A response whose headers wait for the first bytes, until when its status can be changed."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._begun = False
        self.response = web.StreamResponse()

    async def relay(self, answer: Answer, events: bytes) -> None:
        try:
            if not self._begun:
                self._begun = True
                if answer.layer is Layer.PREFIX:  # the prediction, even if a count came early
                    answer = replace(answer, cached_tokens=None)
                self.response.headers.update(answer.engine_headers)
                self.response.headers.update(_STREAM_HEADERS | answer.headers())
                await self.response.prepare(self._request)
            await self.response.write(events)
        except ConnectionError:
            raise _CallerLeftError from None

    async def end(self, last_event: bytes) -> web.StreamResponse:
        with contextlib.suppress(ConnectionError):
            await self.response.write_eof(last_event)
        return self.response


class Routes:
    def __init__(
        self,
        config: GatewayConfig,
        dispatcher: Dispatcher,
        layers: Layers,
        shutdown: Shutdown,
        pages: Line[bytes] | None = None,
    ) -> None:
        """A worker gets its metrics from `pages`, with all other workers' added."""
        self._pages = pages
        self._config = config
        self._dispatcher = dispatcher
        self._catalog, self._metrics = dispatcher.catalog, dispatcher.metrics
        self._cards = Cards(dispatcher.catalog, dispatcher.engines)
        self._layers = layers
        self._shutdown = shutdown

    def application(self) -> web.Application:
        size = self._config.max_body_bytes
        app = web.Application(middlewares=[_shape_errors], client_max_size=size)
        for path in APIS:
            app.router.add_post(path, self._serve)
        app.router.add_get(RESPONSES + "/{id}", self._follow_response, allow_head=False)
        app.router.add_post(RESPONSES + "/{id}/cancel", self._follow_response)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{model:.+}", self._show_model)
        healthz, readyz = health_routes(self.why_not_ready)
        app.add_routes([healthz, readyz, web.get("/health", healthz.handler)])
        if not self._config.api_keys_file:  # or else callers could read all tenants' usage
            app.add_routes([metrics_route(self.metrics_page)])
        app.on_response_prepare.append(self._shutdown.close_connection)
        return app

    def why_not_ready(self) -> str:
        return "stopping" if self._shutdown.has_begun else self._catalog.why_not_ready()

    async def metrics_page(self) -> bytes:
        page = await self._pages.ask() if self._pages else self._metrics.page()
        if page is None:
            raise web.HTTPServiceUnavailable
        return page

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        stream, tenant, call, status = _EventResponse(request), "", None, 500
        self._metrics.in_flight += 1
        try:
            caller = self._dispatcher.identify(request.headers)
            tenant = caller.tenant
            async with self._shutdown.request():
                content = await self._read_body(request)
                call = await self._dispatcher.read(caller, request.path, request.headers, content)
                with traced(call):
                    response = await self._answer(request, call, stream)
            status = 200
            return response
        except (ApiError, web.HTTPException, RecursionError) as failure:
            error = _as_api_error(request, failure)
            status = error.status
            if not stream.response.prepared:
                raise error from None
            return await stream.end(error.event(style_of(request.path)))
        except _CallerLeftError:
            status = CALLER_LEFT
            return stream.response
        except asyncio.CancelledError:
            status = CALLER_LEFT
            raise
        finally:
            self._metrics.in_flight -= 1
            self._metrics.count_request(tenant, call, status)

    async def _read_body(self, request: web.Request) -> bytes:
        if (request.content_length or 0) > request.client_max_size:
            raise body_too_large(request.client_max_size)
        try:
            async with asyncio.timeout(timeout_s := self._config.caller_timeout_s):
                return await request.read()
        except (web.RequestPayloadError, ConnectionError):
            raise ApiError(400, "The body is cut off or wrongly encoded.") from None
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {timeout_s:g} s.") from None

    async def _answer(
        self, request: web.Request, call: Call, stream: _EventResponse
    ) -> web.StreamResponse:
        control = CacheControl.parse(",".join(request.headers.getall("Cache-Control", ())))
        answer = await self._layers.serve(call, control, stream.relay)
        if not call.streams:
            headers = {"content-type": "application/json"} | answer.engine_headers
            return web.Response(body=answer.body, headers=headers | answer.headers())
        if answer.layer is not Layer.PREFIX:
            await stream.relay(answer, streams.replay(answer.body, show_usage=call.wants_usage))
        # Sent last, because clients hang up on it, which would cancel the storing.
        return await stream.end(answer.ending)

    async def _follow_response(self, request: web.Request) -> web.StreamResponse:
        """Fetch or cancel a stored response, at the one engine that has it."""
        tenant = self._dispatcher.identify(request.headers).tenant
        node = self._dispatcher.response_ids.holder(tenant, request.match_info["id"])
        path = request.path + (f"?{query}" if (query := request.rel_url.raw_query_string) else "")
        content = None if request.method == "GET" else b""
        response = web.StreamResponse(headers={"X-Kvatlas-Node": quote(node.node, safe=":/@[]")})
        try:
            sending = partial(self._dispatcher.engines.send, node.endpoint, path, content, {})
            async with self._shutdown.request(), sending() as theirs:
                headers = passed_back(theirs.headers)
                if theirs.status != 200:
                    raise refusal(node.node, theirs.status, await theirs.read(), headers)
                response.headers.update(headers)
                await response.prepare(request)
                async for received in theirs.content.iter_any():
                    await response.write(received)
        except (*HTTP_FAILURES, ConnectionError, ApiError) as failure:
            if not response.prepared:
                error = failure if isinstance(failure, ApiError) else outage(node.node, failure)
                raise error from None
            if request.transport:
                request.transport.abort()  # so that half a response does not pass for a whole
        return response

    async def _list_models(self, request: web.Request) -> web.Response:
        self._dispatcher.identify(request.headers)
        self._catalog.require_listing()
        cards = await self._cards.of(self._catalog.names())
        return web.json_response({"object": "list", "data": cards})

    async def _show_model(self, request: web.Request) -> web.Response:
        self._dispatcher.identify(request.headers)
        name = request.match_info["model"]
        (card,) = await self._cards.of({name: await self._catalog.resolve(name)})
        return web.json_response(card)


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (ApiError, web.HTTPException) as failure:
        error = _as_api_error(request, failure)
    response = web.Response(
        status=error.status,
        body=error.body(style_of(request.path)),
        content_type="application/json",
        headers=error.headers | ({"WWW-Authenticate": "Bearer"} if error.status == 401 else {}),
    )
    if request.content.exception() or error.status == 408:
        # aiohttp would go on to drain the broken body, and log a traceback.
        request.content.feed_eof()
        response.force_close()
    return response


def _as_api_error(
    request: web.Request, failure: ApiError | web.HTTPException | RecursionError
) -> ApiError:
    if isinstance(failure, ApiError):
        return failure
    if isinstance(failure, RecursionError):
        return ApiError(400, "The body is nested too deeply.")
    if failure.status == 413:
        return body_too_large(request.client_max_size)
    return ApiError(
        failure.status, f"{failure.reason}: {request.method} {request.rel_url.raw_path}"
    )
