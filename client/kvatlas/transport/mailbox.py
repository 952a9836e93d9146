"""Waiting for a link's answer on an event loop."""

import asyncio
import contextlib
from collections import deque

from kvatlas.transport.link import Link, Outcome
from kvatlas.transport.queue_wait import QueueWait, more_time
from kvatlas_proto.v1.router_pb2 import Query


class Mailbox:
    """Carries outcomes from links' threads to one loop, waking it once for a whole batch."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._arrived: deque[tuple[asyncio.Future[Outcome | None], Outcome]] = deque()
        self._woken = False

    async def ask(
        self,
        link: Link,
        query: Query,
        wait_s: float,
        deadline: float,
        queue_wait: QueueWait | None = None,
    ) -> Outcome | None:
        """None if no answer comes in `wait_s`, or by the deadline from a server that is busy."""
        future: asyncio.Future[Outcome | None] = self.loop.create_future()
        timer: asyncio.TimerHandle

        def time_out() -> None:
            nonlocal timer
            if more_s := more_time(link, queue_wait, wait_s, deadline):
                timer = self.loop.call_later(more_s, time_out)
            else:
                _settle(future, None)

        timer = self.loop.call_later(wait_s, time_out)
        query_id = link.ask(
            query,
            lambda outcome: self._post(future, outcome),
            deadline,
            queue_wait.hear if queue_wait else None,
        )
        outcome = None
        try:
            outcome = await future
        finally:
            timer.cancel()
            if outcome is None:
                link.abandon(query_id)
            if queue_wait:
                queue_wait.leave()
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
