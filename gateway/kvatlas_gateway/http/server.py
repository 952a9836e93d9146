"""Puts the gateway together and runs it."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from typing import NamedTuple

from kvatlas_gateway.config import MIB, GatewayConfig
from kvatlas_gateway.http.routes import HttpApi
from kvatlas_gateway.http.shutdown import Shutdown
from kvatlas_gateway.http.stalls import Stalls
from kvatlas_gateway.peers.peer import Peer
from kvatlas_gateway.peers.peering import Peering
from kvatlas_gateway.response_cache.cache import ResponseCache, Semantic
from kvatlas_gateway.runtime import open_runtime
from kvatlas_routing.engine_client import open_session
from kvatlas_serving.monitoring import monitoring_app
from kvatlas_serving.ports import bind, serve_http
from kvatlas_serving.tls import EngineTls

log = logging.getLogger("kvatlas.gateway")


class Listeners(NamedTuple):
    api: list[socket.socket]
    monitoring: list[socket.socket]


async def run(
    config: GatewayConfig,
    stop: asyncio.Event,
    listeners: Listeners | None = None,
    on_serving: Callable[[], object] = lambda: None,
) -> None:
    """Serve until `stop` is set, and then let the requests in flight finish.

    A worker is given the `listeners` that its parent has opened.
    """
    async with contextlib.AsyncExitStack() as opened:
        runtime = await opened.enter_async_context(open_runtime(config, config.engine_timeout_s))
        semantic = None
        if config.semantic:
            session = await opened.enter_async_context(open_session())
            semantic = Semantic(session, config.semantic, int(config.cache_mib * MIB))
            runtime.upkeep.extend(
                [semantic.embedder.bearer.reload, semantic.entailment.bearer.reload]
            )
        to_peers = await opened.enter_async_context(
            open_session(EngineTls(ca=config.peer_ca).context())
        )
        peers = [Peer(each, to_peers) for each in config.peers]
        runtime.upkeep.extend(peer.key.reload for peer in peers)
        peering = Peering(runtime, peers)
        opened.callback(asyncio.create_task(peering.watch()).cancel)
        cache = ResponseCache(config, runtime, peering, semantic)
        opened.push_async_callback(cache.close)

        stalls, shutdown = Stalls(config.caller_timeout_s), Shutdown(config.shutdown_timeout_s)
        api = HttpApi(config, runtime, peering, cache, shutdown)
        app = api.application()
        app.middlewares.insert(0, stalls.note_request)
        listeners = listeners or await listen(config)
        monitoring = monitoring_app(api.why_not_ready, runtime.metrics.page)
        await opened.enter_async_context(
            serve_http(monitoring, listeners.monitoring, config.http_tls)
        )
        runner = await opened.enter_async_context(serve_http(app, listeners.api, config.tls))
        runtime.upkeep.append(cache.follow_invalidations)
        runtime.upkeep.append(
            lambda: stalls.sweep(runner.server.connections if runner.server else [])
        )
        on_serving()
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
