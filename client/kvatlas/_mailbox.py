"""Waiting for a link's answer on an event loop."""

import asyncio
import contextlib
from collections import deque

from kvatlas._link import Link, Outcome
from kvatlas_proto.v1.router_pb2 import Query


class Mailbox:
    """Carries outcomes from links' threads to one loop, waking it once for a whole batch."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._arrived: deque[tuple[asyncio.Future[Outcome | None], Outcome]] = deque()
        self._woken = False

    async def ask(self, link: Link, query: Query, wait_s: float) -> Outcome | None:
        """None if the link does not answer in time."""
        future: asyncio.Future[Outcome | None] = self.loop.create_future()
        timer = self.loop.call_later(wait_s, _settle, future, None)
        query_id = link.ask(query, lambda outcome: self._post(future, outcome))
        outcome = None
        try:
            outcome = await future
        finally:
            timer.cancel()
            if outcome is None:
                link.abandon(query_id)
        return outcome

    def _post(self, future: asyncio.Future[Outcome | None], outcome: Outcome) -> None:
        self._arrived.append((future, outcome))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # the loop is closed, so nobody waits
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        while self._arrived:
            _settle(*self._arrived.popleft())


def _settle(future: asyncio.Future[Outcome | None], outcome: Outcome | None) -> None:
    if not future.done():
        future.set_result(outcome)
