"""Reports the response's progress from Envoy.

The request's own stream shows the response's headers and its end, and in most modes its body.
Where the body bypasses that stream, a second filter, the observer, may copy it to us. We hang up on
the observer at a stream's first token, so that the other chunks cost nothing.
"""

import asyncio
import logging
from collections.abc import Callable

from kvatlas_routing.errors import ApiError
from kvatlas_routing.exchange import Exchange
from kvatlas_routing.progress import Stage

_OBSERVER_LAG_S = 0.5  # its copy of a short response may come after the request's own stream ends

log = logging.getLogger("kvatlas.picker")


class ResponseTracker:
    def __init__(self, exchange: Exchange, on_close: Callable[[], object]) -> None:
        """`on_close` is called once nothing more will be seen."""
        self.exchange = exchange
        self.reading = False  # a good response has begun, and more of its body is wanted
        self._on_close = on_close
        self._closing: asyncio.TimerHandle | None = None

    def served_by(self, served: str | None, addresses: list[str]) -> bool:
        """Move the booking to the endpoint that answered. False if that was not one of ours."""
        if served and served not in addresses:
            log.warning("the proxy chose %s, not %s; is that in its cluster?", served, addresses[0])
            self.exchange.placement.cancel()
            return False
        for _ in range(addresses.index(served) if served else 0):
            error = ApiError(502, "The proxy went on to a fallback.")
            error.never_ran = True
            self.exchange.fail(error)
            self.exchange.fall_back()
        return True

    def begin(self, status: int, headers: dict[str, str]) -> None:
        self.exchange.begin(status, headers)
        self.reading = status == 200
        if not self.reading:
            self.exchange.end()

    def feed(self, content: bytes, end: bool) -> None:
        if not self.reading:
            return
        try:
            self.exchange.feed(content)
            if end:
                self.exchange.end()
        except Exception as error:  # which must not cut off the response
            log.warning("cannot read a response: %s", type(error).__name__)
            end = True
        self.reading = not end

    def observe(self, content: bytes, end: bool) -> None:
        """As `feed`, for the observer. Once `reading` is over it has seen enough."""
        self.feed(content, end)
        if self.reading and self.exchange.stage is Stage.GENERATING:
            self.stop_reading()
        if self._closing and not self.reading:
            self.close()

    def stop_reading(self) -> None:
        """We will not see how the response ends, so it counts as a good one."""
        if self.reading:
            self.reading = False
            self.exchange.complete()

    def close_after_observer(self) -> None:
        if self.reading:
            self._closing = asyncio.get_running_loop().call_later(_OBSERVER_LAG_S, self.close)
        else:
            self.close()

    def close(self) -> None:
        if self._closing:
            self._closing.cancel()
        self._closing, self.reading = None, False
        self._on_close()
