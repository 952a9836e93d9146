"""Keeps the callers of queued requests waiting, and runs each pool's queue while it has any."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from kvatlas import InvalidRequestError, KvatlasError, UnavailableError
from kvatlas_core.admission.queue import QueueResult
from kvatlas_core.admission.queued_request import QueuedRequest
from kvatlas_core.placement.offers import PlacementResult
from kvatlas_server.cluster.homes import Homes
from kvatlas_server.cluster.remote_match import Rematch, has_remote_keys
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.convert import refusal
from kvatlas_server.pools.pool import ServedPool

_TICK_S = 0.05
# Once another server has been the home for this long, queued requests are sent there.
_AWAY_S = 1.0
_LOOK_AHEAD = 4  # how many requests at the front have their remote matches refreshed


@dataclass
class _PoolWaiters:
    """The callers of one pool."""

    callers: dict[QueuedRequest, asyncio.Future[PlacementResult]] = field(default_factory=dict)
    load_fell: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class QueueWaiters:
    def __init__(self, servers: Servers, homes: Homes) -> None:
        self._servers, self._homes = servers, homes
        self._by_pool: dict[ServedPool, _PoolWaiters] = {}

    def enter(self, pool: ServedPool, queued: QueuedRequest) -> asyncio.Future[PlacementResult]:
        """Cancelling the future takes the request out of the queue."""
        if not (waiters := self._by_pool.get(pool)):
            waiters = self._by_pool[pool] = _PoolWaiters()
            waiters.task = asyncio.create_task(self._run(pool, waiters))
        future = waiters.callers[queued] = asyncio.get_running_loop().create_future()

        def leave(_: object) -> None:
            del waiters.callers[queued]
            if pool.queue.waiting.get(queued.request.booking_id) is queued:
                pool.queue.cancel(queued.request.booking_id, time.monotonic())

        future.add_done_callback(leave)
        waiters.load_fell.set()
        return future

    def withdraw(self, pool: ServedPool, booking_id: str) -> None:
        """Take a request out of the queue, because its router finished it or placed it again."""
        if queued := pool.queue.cancel(booking_id, time.monotonic()):
            error = InvalidRequestError("the request was finished or placed again while held")
            _settle(self._by_pool[pool].callers[queued], error)

    def load_fell(self, pool: ServedPool) -> None:
        if waiters := self._by_pool.get(pool):
            waiters.load_fell.set()

    async def _run(self, pool: ServedPool, waiters: _PoolWaiters) -> None:
        home_at = time.monotonic()
        try:
            while (
                pool.queue.waiting and not pool.closed_with and time.monotonic() - home_at < _AWAY_S
            ):
                waiters.load_fell.clear()
                if self._homes.is_here(pool.model):
                    home_at = time.monotonic()
                outcomes = await self._release(pool)
                for outcome in outcomes:
                    _deliver(pool, waiters.callers[outcome.queued], outcome)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0 if outcomes or pool.queue.has_more else _TICK_S):
                        await waiters.load_fell.wait()
        finally:
            del self._by_pool[pool]
            for queued in list(pool.queue.waiting.values()):
                pool.queue.cancel(queued.request.booking_id, time.monotonic())
                error = pool.closed_with or UnavailableError("another server holds the queue now")
                _settle(waiters.callers[queued], error)

    async def _release(self, pool: ServedPool) -> list[QueueResult]:
        if not has_remote_keys(pool, self._servers):
            return pool.queue.release(time.monotonic())
        matches = [queued.match for queued in pool.queue.front(_LOOK_AHEAD)]
        await asyncio.gather(*(m.refresh(self._servers) for m in matches if isinstance(m, Rematch)))
        return pool.queue.release(time.monotonic(), most=1)


def _deliver(
    pool: ServedPool, future: asyncio.Future[PlacementResult], outcome: QueueResult
) -> None:
    booking_id = outcome.queued.request.booking_id
    if not isinstance(outcome.result, PlacementResult):
        pool.refuse(outcome.queued.request, outcome.result, time.monotonic())
        _settle(future, refusal(pool.model, outcome.result))
    elif future.cancelled():
        pool.finish(booking_id, time.monotonic(), failed=True, cancelled=True)
    else:
        future.set_result(outcome.result)


def _settle(future: asyncio.Future[PlacementResult], error: KvatlasError) -> None:
    if not future.done():
        future.set_exception(error)
