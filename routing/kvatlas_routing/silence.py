"""A limit on how long an engine may send nothing."""

import asyncio
import time
from types import TracebackType
from typing import Self


class Silence:
    """In `async with`, raises TimeoutError once `since` is too long ago.

    aiohttp's own limit sets a new timer for every chunk. Here a chunk only notes the time.
    """

    def __init__(self, limit_s: float) -> None:
        self.since: float | None = time.monotonic()  # None while it is not the engine we wait for
        self._limit_s = limit_s
        self._timeout = asyncio.timeout(None)

    @property
    def expired(self) -> bool:
        return self._timeout.expired()

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._check()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, traceback)

    def _check(self) -> None:
        left_s = self._limit_s - (time.monotonic() - self.since if self.since else 0)
        loop = asyncio.get_running_loop()
        if left_s > 0:
            self._timer = loop.call_later(left_s, self._check)
        else:
            self._timer = loop.call_later(0, self._timeout.reschedule, 0)
