"""Opening HTTP and gRPC ports."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Sequence

from aiohttp import web

from kvatlas import SetupError
from kvatlas.transport.channels import split_address
from kvatlas_serving.tls import ServerContext, TlsFiles

_BACKLOG = 1024
_EVERYWHERE = "::"  # as for gRPC, it means IPv4 as well, and IPv4 alone on a host without IPv6


def check_free(flag: str, address: str) -> None:
    """gRPC does not say why it could not bind, so ask the system."""
    host, port = split_address(address)
    try:
        host = "" if host == _EVERYWHERE else host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise SetupError(f"cannot listen on {address} ({flag}): {error.strerror}") from None


async def bind(flag: str, address: str) -> list[socket.socket]:
    """A listening socket for each IP address of the host. Nothing accepts from them yet."""
    loop, (host, port) = asyncio.get_running_loop(), split_address(address)
    try:
        hosts = None if host == _EVERYWHERE else host
        bound = await loop.create_server(asyncio.Protocol, hosts, port, start_serving=False)
        with contextlib.closing(bound):
            listeners = [socket.socket(fileno=os.dup(each.fileno())) for each in bound.sockets]
        for listener in listeners:
            listener.listen(_BACKLOG)
    except OSError as error:
        # asyncio wraps the system's own words in a long sentence.
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(f"cannot listen on {address} ({flag}): {cause}") from None
    return listeners


@contextlib.asynccontextmanager
async def serve_http(
    app: web.Application, listeners: Sequence[socket.socket], tls: TlsFiles | None
) -> AsyncIterator[web.AppRunner]:
    """Serve `app` for the length of the block. A handler is cancelled if its caller hangs up."""
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=1,
        # aiohttp would inflate a body without bound, even one that its handler has refused.
        auto_decompress=False,
    )
    async with contextlib.AsyncExitStack() as opened:
        for listener in listeners:
            opened.enter_context(listener)
        context = None
        if tls:
            renewable = ServerContext(tls)
            opened.callback(asyncio.create_task(renewable.follow_files()).cancel)
            context = renewable.context
        await runner.setup()
        opened.push_async_callback(runner.cleanup)
        for listener in listeners:
            await web.SockSite(runner, listener, ssl_context=context, backlog=_BACKLOG).start()
        yield runner
