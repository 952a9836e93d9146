"""Hangs up on callers that stall, which aiohttp would wait for without end."""

import time
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler


class _Wait(NamedTuple):
    unsent_bytes: int
    since: float


class Stalls:
    """A caller stalls if it connects and sends no whole headers, or reads none of its response."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._have_asked: set[web.RequestHandler] = set()
        self._waits: dict[web.RequestHandler, _Wait] = {}

    @web.middleware
    async def note_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._have_asked.add(request.protocol)
        return await handler(request)

    def sweep(self, connections: list[web.RequestHandler]) -> None:
        now, earlier, self._waits = time.monotonic(), self._waits, {}
        self._have_asked.intersection_update(connections)
        for connection in connections:
            if not (transport := connection.transport):
                continue
            unsent = transport.get_write_buffer_size()
            if not unsent and connection in self._have_asked:
                continue
            wait = earlier.get(connection)
            if not wait or wait.unsent_bytes != unsent:
                self._waits[connection] = _Wait(unsent, now)
            elif now - wait.since < self._timeout_s:
                self._waits[connection] = wait
            else:
                transport.abort()
