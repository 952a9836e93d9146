"""Stopping the gateway without cutting off the responses that are under way."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from aiohttp import web

from kvatlas_routing.errors import ApiError

_LOOK_S = 0.05
_LAST_WORDS_S = 1.0  # for the error events of the requests that ran out of time

log = logging.getLogger("kvatlas.gateway")


class Shutdown:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._deadline: float | None = None
        self._requests: set[asyncio.Timeout] = set()

    @property
    def has_begun(self) -> bool:
        return self._deadline is not None

    @contextlib.asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        """The shutdown waits for this block. If its time runs out, the block raises ApiError."""
        try:
            async with asyncio.timeout_at(self._deadline) as timeout:
                self._requests.add(timeout)
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            message = f"The gateway is stopping, and has waited {self._timeout_s:g} s for this."
            raise ApiError(503, message) from None
        finally:
            self._requests.discard(timeout)

    async def close_connection(self, _: web.Request, response: web.StreamResponse) -> None:
        """Has a caller send its next request to another gateway."""
        if self.has_begun:
            response.force_close()
            response.headers["Connection"] = "close"

    async def drain(self, runner: web.AppRunner) -> None:
        """Stop listening, and return once every response has been sent or the time is up."""
        loop = asyncio.get_running_loop()
        self._deadline = deadline = loop.time() + self._timeout_s
        for timeout in self._requests:
            timeout.reschedule(deadline)
        for site in runner.sites:
            await site.stop()
        if self._requests:
            count = len(self._requests)
            log.info("stopping; %d open requests get up to %g s", count, self._timeout_s)
        while (self._requests or _is_sending(runner)) and loop.time() < deadline + _LAST_WORDS_S:
            await asyncio.sleep(_LOOK_S)


def _is_sending(runner: web.AppRunner) -> bool:
    connections = runner.server.connections if runner.server else []
    return any(each.transport and each.transport.get_write_buffer_size() for each in connections)
