"""Puts the picker together and runs it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client import CONTENT_TYPE_LATEST

from kvatlas.transport.channels import split_address
from kvatlas_gateway.picker.chooser import Chooser
from kvatlas_gateway.picker.config import PickerConfig
from kvatlas_gateway.picker.contract import SERVICE
from kvatlas_gateway.picker.service import Service
from kvatlas_gateway.routing.metrics import Metrics
from kvatlas_gateway.routing.upkeep import open_dispatcher
from kvatlas_proto.v1.ext_proc_pb2 import FromProxy, ToProxy
from kvatlas_serving.ports import check_free
from kvatlas_serving.tls import read_certificates

_DRAIN_S = 600.0  # a response in duplex mode cannot outlive us
_LOOK_S = 0.1
_STATES = health_pb2.HealthCheckResponse

log = logging.getLogger("kvatlas.picker")


async def run(config: PickerConfig, stop: asyncio.Event) -> None:
    """Serve until `stop` is set, and then let the requests in flight finish."""
    async with contextlib.AsyncExitStack() as opened:
        dispatcher = await opened.enter_async_context(open_dispatcher(config))
        service = Service(dispatcher, Chooser(config, dispatcher), config.max_body_bytes)

        def is_ready() -> bool:
            """Without a server too, for as long as it knows of a node to send to."""
            pools = dispatcher.catalog.pools.values()
            return not stop.is_set() and any(pool.nodes for pool in pools)

        if config.http:
            await opened.enter_async_context(_http(config.http, is_ready, dispatcher.metrics))
        checks = health.aio.HealthServicer()
        await checks.set("liveness", _STATES.SERVING)
        server = _grpc_server(config, service)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        opened.callback(asyncio.create_task(_report_health(checks, is_ready)).cancel)
        await server.start()
        opened.push_async_callback(server.stop, _DRAIN_S)
        log.info("picking endpoints at %s", config.listen)
        await stop.wait()


def _grpc_server(config: PickerConfig, service: Service) -> grpc.aio.Server:
    process: Any = service.process
    method: Any = grpc.stream_stream_rpc_method_handler(
        process, FromProxy.FromString, ToProxy.SerializeToString
    )
    options = (
        # Above our limit on bodies, since a proxy that fails open would pass on what gRPC refuses.
        ("grpc.max_receive_message_length", -1),
        ("grpc.so_reuseport", 0),
        # Ends the streams, and so the bookings, of a proxy whose host has vanished.
        ("grpc.keepalive_time_ms", 20_000),
        ("grpc.http2.ping_timeout_ms", 10_000),
        ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
        ("grpc.keepalive_permit_without_calls", 1),
    )
    handlers = [grpc.method_handlers_generic_handler(SERVICE, {"Process": method})]
    server = grpc.aio.server(handlers=handlers, options=options)
    check_free("--listen", config.listen)
    if config.tls:
        server.add_secure_port(config.listen, read_certificates(config.tls).credentials())
    else:
        server.add_insecure_port(config.listen)
    return server


async def _report_health(checks: health.aio.HealthServicer, is_ready: Callable[[], bool]) -> None:
    told = None
    while True:
        if (ready := is_ready()) != told:
            told = ready
            for name in ("", "readiness", SERVICE):
                await checks.set(name, _STATES.SERVING if ready else _STATES.NOT_SERVING)
        await asyncio.sleep(_LOOK_S)


@contextlib.asynccontextmanager
async def _http(
    address: str, is_ready: Callable[[], bool], metrics: Metrics
) -> AsyncIterator[None]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        status, text = (200, "ok\n") if is_ready() else (503, "no node is ready\n")
        return web.Response(status=status, text=text)

    async def page(_: web.Request) -> web.Response:
        return web.Response(body=metrics.page(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    check_free("--http", address)
    app = web.Application()
    app.add_routes(map(web.get, ("/healthz", "/readyz", "/metrics"), (healthz, readyz, page)))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, *split_address(address)).start()
        yield
    finally:
        await runner.cleanup()
