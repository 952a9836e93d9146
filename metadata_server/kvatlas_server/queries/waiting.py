"""Keeps the callers of held requests waiting, and runs each pool's queue while it has any."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from kvatlas import InvalidRequestError, KvatlasError, UnavailableError
from kvatlas_core.admission.held import Held
from kvatlas_core.admission.queue import Outcome
from kvatlas_core.placement.offers import Placement
from kvatlas_server.cluster.homes import Homes
from kvatlas_server.cluster.remote_match import Rematch, has_remote_keys
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.convert import refusal
from kvatlas_server.pools.pool import ServedPool

_TICK_S = 0.05
_AWAY_S = 1.0  # of another server being the home, after which held requests are sent there
_LOOK_AHEAD = 4  # requests whose matches on other shards are kept fresh


@dataclass
class _Room:
    """The callers of one pool."""

    callers: dict[Held, asyncio.Future[Placement]] = field(default_factory=dict)
    load_fell: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class Waiting:
    def __init__(self, servers: Servers, homes: Homes) -> None:
        self._servers, self._homes = servers, homes
        self._rooms: dict[ServedPool, _Room] = {}

    def enter(self, pool: ServedPool, held: Held) -> asyncio.Future[Placement]:
        """Cancelling the future takes the request out of the queue."""
        if not (room := self._rooms.get(pool)):
            room = self._rooms[pool] = _Room()
            room.task = asyncio.create_task(self._run(pool, room))
        future = room.callers[held] = asyncio.get_running_loop().create_future()

        def leave(_: object) -> None:
            del room.callers[held]
            if pool.queue.held.get(held.request.booking_id) is held:
                pool.queue.cancel(held.request.booking_id, time.monotonic())

        future.add_done_callback(leave)
        room.load_fell.set()
        return future

    def withdraw(self, pool: ServedPool, booking_id: str) -> None:
        """Its router has finished it, or placed it again."""
        if held := pool.queue.cancel(booking_id, time.monotonic()):
            error = InvalidRequestError("the request was finished or placed again while held")
            _settle(self._rooms[pool].callers[held], error)

    def load_fell(self, pool: ServedPool) -> None:
        if room := self._rooms.get(pool):
            room.load_fell.set()

    async def _run(self, pool: ServedPool, room: _Room) -> None:
        home_at = time.monotonic()
        try:
            while pool.queue.held and time.monotonic() - home_at < _AWAY_S:
                room.load_fell.clear()
                if self._homes.is_here(pool.model):
                    home_at = time.monotonic()
                outcomes = await self._release(pool)
                for outcome in outcomes:
                    _deliver(pool, room.callers[outcome.held], outcome)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0 if outcomes or pool.queue.cut_short else _TICK_S):
                        await room.load_fell.wait()
        finally:
            del self._rooms[pool]
            for held in list(pool.queue.held.values()):
                pool.queue.cancel(held.request.booking_id, time.monotonic())
                _settle(room.callers[held], UnavailableError("another server holds the queue now"))

    async def _release(self, pool: ServedPool) -> list[Outcome]:
        if not has_remote_keys(pool, self._servers):
            return pool.queue.release(time.monotonic())
        matches = [held.match for held in pool.queue.front(_LOOK_AHEAD)]
        await asyncio.gather(*(m.refresh(self._servers) for m in matches if isinstance(m, Rematch)))
        return pool.queue.release(time.monotonic(), most=1)


def _deliver(pool: ServedPool, future: asyncio.Future[Placement], outcome: Outcome) -> None:
    booking_id = outcome.held.request.booking_id
    if not isinstance(outcome.result, Placement):
        pool.accounts.refuse(booking_id)
        _settle(future, refusal(pool.model, outcome.result))
    elif future.cancelled():
        pool.finish(booking_id, time.monotonic(), failed=True, cancelled=True)
    else:
        future.set_result(outcome.result)


def _settle(future: asyncio.Future[Placement], error: KvatlasError) -> None:
    if not future.done():
        future.set_exception(error)
