"""The HTTP API."""

import asyncio
import contextlib
from dataclasses import replace
from functools import partial
from urllib.parse import quote

import aiohttp_cors
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvatlas_engines.requests import RESPONSES
from kvatlas_gateway.access_log import RequestFacts
from kvatlas_gateway.config import GatewayConfig
from kvatlas_gateway.http.shutdown import Shutdown
from kvatlas_gateway.metrics import CALLER_LEFT
from kvatlas_gateway.model_cards import ModelCards
from kvatlas_gateway.peers import wire
from kvatlas_gateway.peers.peering import Peering
from kvatlas_gateway.response_cache import chunks
from kvatlas_gateway.response_cache.cache import ResponseCache
from kvatlas_gateway.response_cache.rules import CacheControl
from kvatlas_gateway.runtime import Runtime
from kvatlas_gateway.tracing import traced
from kvatlas_routing.apis import APIS, api_of
from kvatlas_routing.engine_client import HTTP_FAILURES, outage, passed_back, refusal
from kvatlas_routing.errors import ApiError, body_too_large
from kvatlas_routing.request import ApiRequest, request_id_of
from kvatlas_routing.response import ApiResponse, CacheLayer
from kvatlas_serving.monitoring import health_routes, metrics_route

_REQUEST_ID = "X-Request-Id"
_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}


class _CallerLeftError(Exception):
    """Not a ConnectionError, which the pipeline would take for the engine's."""


class _EventResponse:
    """A response whose headers wait for the first bytes, until when its status can be changed."""

    def __init__(self, http: web.Request, facts: RequestFacts) -> None:
        self._http, self._facts = http, facts
        self._begun = False
        self.response = web.StreamResponse(headers={_REQUEST_ID: facts.request_id})

    async def relay(self, answer: ApiResponse, events: bytes) -> None:
        try:
            if not self._begun:
                self._begun, self._facts.response = True, answer
                if answer.layer is CacheLayer.PREFIX:  # the prediction, even if a count came early
                    answer = replace(answer, cached_tokens=None)
                self.response.headers.update(answer.engine_headers)
                self.response.headers.update(_STREAM_HEADERS | answer.headers())
                await self.response.prepare(self._http)
            await self.response.write(events)
        except ConnectionError:
            raise _CallerLeftError from None

    async def end(self, last_event: bytes) -> web.StreamResponse:
        with contextlib.suppress(ConnectionError):
            await self.response.write_eof(last_event)
        return self.response


class HttpApi:
    def __init__(
        self,
        config: GatewayConfig,
        runtime: Runtime,
        peering: Peering,
        cache: ResponseCache,
        shutdown: Shutdown,
    ) -> None:
        self._config = config
        self._pipeline, self._tenants, self._metrics = (
            runtime.pipeline,
            runtime.tenants,
            runtime.metrics,
        )
        self._cards = ModelCards(self._pipeline.catalog, self._pipeline.engines)
        self._cache, self._account_for = cache, runtime.account_for
        self._peering, self._shutdown = peering, shutdown

    def application(self) -> web.Application:
        size = self._config.max_body_bytes
        app = web.Application(middlewares=[_shape_errors], client_max_size=size)
        for path in APIS:
            app.router.add_post(path, self._serve)
        app.router.add_get(RESPONSES + "/{id}", self._follow_response, allow_head=False)
        app.router.add_post(RESPONSES + "/{id}/cancel", self._follow_response)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{model:.+}", self._show_model)
        app.router.add_get(wire.MODELS_PATH, self._list_for_a_peer)
        open_to_browsers = aiohttp_cors.ResourceOptions(allow_headers="*", expose_headers="*")  # type: ignore[no-untyped-call]
        cors = aiohttp_cors.setup(
            app, defaults=dict.fromkeys(self._config.allowed_origins, open_to_browsers)
        )
        for route in list(app.router.routes()):
            cors.add(route)
        healthz, readyz = health_routes(self.why_not_ready)
        app.add_routes([healthz, readyz, web.get("/health", healthz.handler)])
        if not self._config.api_keys_file:  # or else callers could read all tenants' usage
            app.add_routes([metrics_route(self._metrics.page)])
        app.on_response_prepare.append(self._shutdown.close_connection)
        app.on_response_prepare.append(_add_request_id)
        return app

    def why_not_ready(self) -> str:
        return "stopping" if self._shutdown.has_begun else self._pipeline.catalog.why_not_ready()

    async def _serve(self, http: web.Request) -> web.StreamResponse:
        facts = RequestFacts(request_id_of(http.headers), status=500)
        stream = _EventResponse(http, facts)
        self._metrics.in_flight.inc()
        try:
            caller = self._tenants.identify(http.headers)._replace(request_id=facts.request_id)
            facts.tenant = caller.tenant
            async with self._shutdown.request():
                content = await self._read_body(http)
                request = await self._pipeline.parse(caller, http.path, http.headers, content)
                request = self._peering.with_rivals(request, http.headers.get(wire.OFFER_HEADER))
                facts.request = request
                with traced(request, facts):
                    response = await self._answer(http, request, stream, facts)
            facts.status = 200
            return response
        except (ApiError, web.HTTPException, RecursionError) as failure:
            error = _as_api_error(http, failure)
            facts.status = error.status
            if not stream.response.prepared:
                error.headers[_REQUEST_ID] = facts.request_id
                raise error from None
            return await stream.end(api_of(http.path).error_event(error))
        except _CallerLeftError:
            facts.status = CALLER_LEFT
            return stream.response
        except asyncio.CancelledError:
            facts.status = CALLER_LEFT
            raise
        finally:
            self._metrics.in_flight.dec()
            self._account_for(facts)

    async def _read_body(self, http: web.Request) -> bytes:
        if (http.content_length or 0) > http.client_max_size:
            raise body_too_large(http.client_max_size)
        try:
            async with asyncio.timeout(timeout_s := self._config.caller_timeout_s):
                return await http.read()
        except (web.RequestPayloadError, ConnectionError):
            raise ApiError(400, "The body is cut off or wrongly encoded.") from None
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {timeout_s:g} s.") from None

    async def _answer(
        self, http: web.Request, request: ApiRequest, stream: _EventResponse, facts: RequestFacts
    ) -> web.StreamResponse:
        control = CacheControl.parse(",".join(http.headers.getall("Cache-Control", ())))
        answer = facts.response = await self._cache.serve(request, control, stream.relay)
        if not request.streams:
            headers = {"content-type": "application/json"} | answer.engine_headers
            headers[_REQUEST_ID] = facts.request_id
            return web.Response(body=answer.body, headers=headers | answer.headers())
        if answer.layer is not CacheLayer.PREFIX:
            await stream.relay(answer, chunks.replay(answer.body, show_usage=request.wants_usage))
        # Sent last, because clients hang up on it, which would cancel the storing.
        return await stream.end(answer.ending)

    async def _follow_response(self, http: web.Request) -> web.StreamResponse:
        """Fetch or cancel a stored response, at the one engine that has it."""
        tenant = self._tenants.identify(http.headers).tenant
        node = self._pipeline.response_ids.holder(tenant, http.match_info["id"])
        path = http.path + (f"?{query}" if (query := http.rel_url.raw_query_string) else "")
        content = None if http.method == "GET" else b""
        response = web.StreamResponse(headers={"X-Kvatlas-Node": quote(node.node, safe=":/@[]")})
        try:
            sending = partial(self._pipeline.engines.send, node.endpoint, path, content, {})
            async with self._shutdown.request(), sending() as theirs:
                headers = passed_back(theirs.headers)
                if theirs.status != 200:
                    raise refusal(node.node, theirs.status, await theirs.read(), headers)
                response.headers.update(headers)
                await response.prepare(http)
                async for received in theirs.content.iter_any():
                    await response.write(received)
        except (*HTTP_FAILURES, ConnectionError, ApiError) as failure:
            if not response.prepared:
                error = failure if isinstance(failure, ApiError) else outage(node.node, failure)
                raise error from None
            if http.transport:
                http.transport.abort()  # so that half a response does not pass for a whole
        return response

    async def _list_models(self, http: web.Request) -> web.Response:
        tenant = self._tenants.identify(http.headers).tenant
        return web.json_response(await self._cards.listing(tenant))

    async def _list_for_a_peer(self, http: web.Request) -> web.Response:
        models = self._peering.models_for(self._tenants.identify(http.headers).tenant)
        return web.Response(body=msgspec.json.encode(models), content_type="application/json")

    async def _show_model(self, http: web.Request) -> web.Response:
        tenant = self._tenants.identify(http.headers).tenant
        return web.json_response(await self._cards.card(tenant, http.match_info["model"]))


async def _add_request_id(http: web.Request, response: web.StreamResponse) -> None:
    if _REQUEST_ID not in response.headers:
        response.headers[_REQUEST_ID] = request_id_of(http.headers)


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (ApiError, web.HTTPException) as failure:
        error = _as_api_error(request, failure)
    response = web.Response(
        status=error.status,
        body=api_of(request.path).error_body(error),
        content_type="application/json",
        headers=error.headers | ({"WWW-Authenticate": "Bearer"} if error.status == 401 else {}),
    )
    if request.content.exception() or error.status == 408:
        # aiohttp would go on to drain the broken body, and log a traceback.
        request.content.feed_eof()
        response.force_close()
    return response


def _as_api_error(
    http: web.Request, failure: ApiError | web.HTTPException | RecursionError
) -> ApiError:
    if isinstance(failure, ApiError):
        return failure
    if isinstance(failure, RecursionError):
        return ApiError(400, "The body is nested too deeply.")
    if failure.status == 413:
        return body_too_large(http.client_max_size)
    return ApiError(failure.status, f"{failure.reason}: {http.method} {http.rel_url.raw_path}")
