"""Puts the picker together and runs it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from kvatlas_gateway.ext_proc.chooser import Chooser
from kvatlas_gateway.ext_proc.config import PickerConfig
from kvatlas_gateway.ext_proc.contract import SERVICE
from kvatlas_gateway.ext_proc.service import ExtProcService
from kvatlas_gateway.runtime import open_runtime
from kvatlas_proto.v1.ext_proc_pb2 import FromProxy, ToProxy
from kvatlas_serving.monitoring import monitoring_app
from kvatlas_serving.ports import bind, check_free, serve_http
from kvatlas_serving.tls import read_certificates

_LOOK_S = 0.1
_STATES = health_pb2.HealthCheckResponse

log = logging.getLogger("kvatlas.picker")


async def run(config: PickerConfig, stop: asyncio.Event) -> None:
    """Serve until `stop` is set, and then let the requests in flight finish."""
    async with contextlib.AsyncExitStack() as opened:
        runtime = await opened.enter_async_context(open_runtime(config))
        service = ExtProcService(runtime, Chooser(config, runtime), config.max_body_bytes)

        def why_not_ready() -> str:
            return "stopping" if stop.is_set() else runtime.pipeline.catalog.why_not_ready()

        if config.http:
            app, listeners = (
                monitoring_app(why_not_ready, runtime.metrics.page),
                await bind("--http", config.http),
            )
            await opened.enter_async_context(serve_http(app, listeners, config.http_tls))
        checks = health.aio.HealthServicer()
        await checks.set("liveness", _STATES.SERVING)
        server = _grpc_server(config, service)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        opened.callback(asyncio.create_task(_report_health(checks, why_not_ready)).cancel)
        await server.start()
        opened.push_async_callback(server.stop, config.shutdown_timeout_s)
        log.info("picking endpoints at %s", config.listen)
        await stop.wait()


def _grpc_server(config: PickerConfig, service: ExtProcService) -> grpc.aio.Server:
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


async def _report_health(
    checks: health.aio.HealthServicer, why_not_ready: Callable[[], str]
) -> None:
    told = None
    while True:
        if (ready := not why_not_ready()) != told:
            told = ready
            for name in ("", "readiness", SERVICE):
                await checks.set(name, _STATES.SERVING if ready else _STATES.NOT_SERVING)
        await asyncio.sleep(_LOOK_S)
