"""Opens the gRPC and HTTP ports."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from aiohttp import web
from google.protobuf import descriptor_pool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvatlas import SetupError
from kvatlas.transport.channels import MAX_MESSAGE_BYTES
from kvatlas_server.api.access import http_tls
from kvatlas_server.api.streams import CallGuard, Context, Service, Unparsed
from kvatlas_server.config import ServerConfig
from kvatlas_serving.ports import bind, check_free, serve_http
from kvatlas_serving.tls import Certificates, read_certificates

SERVICES = [f"kvatlas.v1.{name}" for name in ("Admin", "Peer", "Router", "Status", "Uplink")]

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # gRPC would inflate a message before its token is checked, so that 64 kB from anyone could
    # cost as much as 64 MiB. Keys are hashes, which do not compress anyway.
    ("grpc.compression_enabled_algorithms_bitset", 1 << grpc.Compression.NoCompression),
    ("grpc.per_message_decompression", 0),
    ("grpc.max_concurrent_streams", 32_768),  # queued requests must leave room for reports
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    # Newer gRPC uses this in place of the keepalive timeout.
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
# How long a replaced gRPC server may finish its calls. It is longer than a request may be queued.
# Streams that are still open then reconnect.
_RETIRING_S = 2 * 86_400.0

log = logging.getLogger(__name__)


class Ports:
    def __init__(
        self,
        config: ServerConfig,
        call_guard: CallGuard,
        services: list[Service],
        http: web.Application,
    ) -> None:
        """`services` are in the order of SERVICES."""
        self._config, self._call_guard = config, call_guard
        self._health = health.aio.HealthServicer()
        self._http = http
        self._http_port = contextlib.AsyncExitStack()
        self._handlers = list(map(_handlers, SERVICES, services))
        self._certificates: Certificates | None = None
        self._grpc: grpc.aio.Server | None = None
        self._retiring: dict[asyncio.Task[None], grpc.aio.Server] = {}

    async def open_http(self) -> None:
        if address := self._config.http:
            port = serve_http(self._http, await bind("--http", address), http_tls(self._config))
            await self._http_port.enter_async_context(port)

    async def open_grpc(self) -> None:
        check_free("--listen", self._config.listen)
        await self._listen(read_certificates(tls) if (tls := self._config.tls) else None)

    async def follow_certificates(self, every_s: float = 0.25) -> None:
        """Load renewed certificates. gRPC's own reload frees the old one while handshakes use it.

        So new certificates get a new gRPC server on the same port. The old one takes no more
        connections, and ends with its last call.
        """
        complaint = ""
        while True:
            await asyncio.sleep(every_s)
            if not (self._config.tls and self._grpc):
                continue
            try:
                found = read_certificates(self._config.tls, self._certificates)
                if found != self._certificates:
                    await self._listen(found)
                    log.info("new connections get the new certificate")
                complaint = ""
            except SetupError as error:
                if complaint != str(error):
                    log.warning("keeping the old certificate: %s", error)
                complaint = str(error)

    async def set_serving(self, serving: bool) -> None:
        self._call_guard.serving = serving
        states = health_pb2.HealthCheckResponse
        for name in ("", *SERVICES):
            await self._health.set(name, states.SERVING if serving else states.NOT_SERVING)

    async def close(self) -> None:
        self._call_guard.close()
        servers = [*self._retiring.values(), self._grpc]
        await asyncio.gather(*(server.stop(grace=1.0) for server in servers if server))
        await self._http_port.aclose()

    async def _listen(self, certificates: Certificates | None) -> None:
        # With TLS, the old and the new gRPC server share the port during a renewal. `check_free`
        # keeps another kvatlas process off it.
        shared = ("grpc.so_reuseport", int(certificates is not None))
        server = grpc.aio.server(handlers=self._handlers, options=(*_OPTIONS, shared))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        address = self._config.listen
        try:
            if certificates:
                server.add_secure_port(address, certificates.credentials())
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            cause = " with these certificates" if certificates else ""
            raise SetupError(f"cannot listen on {address} (--listen){cause}") from None
        await server.start()
        old, self._grpc, self._certificates = self._grpc, server, certificates
        if old:
            stopping = asyncio.create_task(old.stop(grace=_RETIRING_S))
            self._retiring[stopping] = old
            stopping.add_done_callback(self._retiring.pop)


def _handlers(name: str, service: Service) -> grpc.GenericRpcHandler:
    """Build a service's handlers, in place of the generated `add_..._to_server`.

    That one parses a request before its token is checked, and answers an unreadable one with
    UNKNOWN.
    """
    handlers: dict[str, Any] = {}
    for method in descriptor_pool.Default().FindServiceByName(name).methods:
        handle, request = getattr(service, method.name), GetMessageClass(method.input_type)
        write = GetMessageClass(method.output_type).SerializeToString
        if method.client_streaming:
            handler = grpc.stream_stream_rpc_method_handler(handle, request.FromString, write)
        else:
            handler = grpc.unary_unary_rpc_method_handler(_unparsed(handle, request), None, write)
        handlers[method.name] = handler
    return grpc.method_handlers_generic_handler(name, handlers)


def _unparsed(handle: Callable[..., Awaitable[Any]], kind: type[Message]) -> Callable[..., Any]:
    async def handle_bytes(raw: bytes, context: Context) -> Any:
        return await handle(Unparsed(kind, raw), context)

    return handle_bytes
