"""Puts the gateway together and runs it."""

import asyncio
import contextlib
import logging
import socket
from typing import NamedTuple

from kvatlas_gateway.config import MIB, GatewayConfig
from kvatlas_gateway.proxy.layers import Layers, Semantic
from kvatlas_gateway.proxy.lines import Line
from kvatlas_gateway.proxy.router import Router
from kvatlas_gateway.proxy.routes import Routes
from kvatlas_gateway.proxy.shutdown import Shutdown
from kvatlas_gateway.proxy.stalls import Stalls
from kvatlas_gateway.proxy.totals import Figures
from kvatlas_gateway.routing.engines import open_session
from kvatlas_gateway.routing.metrics import Metrics
from kvatlas_gateway.routing.upkeep import open_dispatcher
from kvatlas_serving.monitoring import monitoring_app
from kvatlas_serving.ports import bind, serve_http
from kvatlas_serving.tls import EngineTls

log = logging.getLogger("kvatlas.gateway")


class Listeners(NamedTuple):
    api: list[socket.socket]
    monitoring: list[socket.socket]


class Inheritance(NamedTuple):
    """What a worker gets from its parent."""

    listeners: Listeners
    figures: socket.socket  # the parent asks for this worker's metrics
    pages: socket.socket  # this worker asks for everyone's


async def run(
    config: GatewayConfig, stop: asyncio.Event, inheritance: Inheritance | None = None
) -> None:
    """Serve until `stop` is set, and then let the requests in flight finish."""
    async with contextlib.AsyncExitStack() as opened:
        dispatcher = await opened.enter_async_context(
            open_dispatcher(config, config.engine_timeout_s)
        )
        semantic = None
        if config.semantic:
            size = int(config.cache_mib * MIB)
            session = await opened.enter_async_context(open_session(EngineTls()))
            semantic = Semantic(session, config.semantic, size)
            dispatcher.chores.append(semantic.embedder.bearer.reload)
        layers = Layers(config, dispatcher, Router(dispatcher), semantic)
        opened.push_async_callback(layers.close)

        pages = None
        if inheritance:
            pages = await opened.enter_async_context(Line[bytes](inheritance.pages))
            telling = asyncio.create_task(_tell_figures(inheritance.figures, dispatcher.metrics))
            opened.callback(telling.cancel)

        stalls, shutdown = Stalls(config.caller_timeout_s), Shutdown(config.shutdown_timeout_s)
        routes = Routes(config, dispatcher, layers, shutdown, pages)
        app = routes.application()
        app.middlewares.insert(0, stalls.note_request)
        listeners = inheritance.listeners if inheritance else await listen(config)
        monitoring = monitoring_app(routes.why_not_ready, routes.metrics_page)
        await opened.enter_async_context(
            serve_http(monitoring, listeners.monitoring, config.http_tls)
        )
        runner = await opened.enter_async_context(serve_http(app, listeners.api, config.tls))
        dispatcher.chores += [
            layers.follow_invalidations,
            lambda: stalls.sweep(runner.server.connections if runner.server else []),
        ]
        await stop.wait()
        await shutdown.drain(runner)


async def listen(config: GatewayConfig) -> Listeners:
    api = await bind("--listen", config.listen)
    monitoring = await bind("--http", config.http) if config.http else []
    log.info(
        "serving the OpenAI API at %s://%s/v1", "https" if config.tls else "http", config.listen
    )
    if config.api_keys_file and not config.http:
        log.info("behind API keys, /metrics is served only at --http")
    return Listeners(api, monitoring)


async def _tell_figures(end: socket.socket, metrics: Metrics) -> None:
    async def figures() -> Figures:
        return metrics.figures()

    async with Line[Figures](end) as line:
        await line.answer(figures)
