"""Which server acts as a pool's home: the first, in its order, that answers and is ready.

A server is ready once it hears from every node that the other servers hear from. Until then it
relays queries to them.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from kvatlas import UnavailableError
from kvatlas_core.shards import COPIES, HOME_SHARD
from kvatlas_proto.v1 import types_pb2
from kvatlas_proto.v1.peer_pb2 import HoldingsResponse
from kvatlas_server.cluster.holdings import Holdings
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.convert import checked_name
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.pool import ServedPool

T = TypeVar("T")

_CALL_S = 5.0
_CHECK_S = 0.05
_LONGEST_WAIT_S = 5.0  # a server is ready after this long even if some agents reach only others
_OVERLAP_S = 6.0  # a former owner stays ready for this long; agents serve it for longer still
_IDLE_S = 1.0
_REPLACEMENT_WAIT_S = 8.0

log = logging.getLogger(__name__)


class Homes:
    def __init__(self, pools: Pools, servers: Servers, holdings: Holdings) -> None:
        self._pools = pools
        self._servers = servers
        self._holdings = holdings
        self._ready: dict[ServedPool, float] = {}  # when this server last owned the home
        # The pools that are not ready yet, and since when.
        self._waiting: dict[ServedPool, float] = {}

    @property
    def ready_models(self) -> list[str]:
        return [pool.model for pool in self._ready]

    def ready(self, model: str) -> bool:
        return not self._servers.links or self._pools.get(model) in self._ready

    def require_ready(self, model: str) -> None:
        if not self.ready(model):
            raise UnavailableError(f"{self._servers.address} is not ready for this pool")

    def ahead(self, model: str) -> Iterator[str]:
        """The servers to try before answering here."""
        for address in self._servers.order(model, HOME_SHARD):
            if self._servers.responsive(address):
                yield address
            elif address == self._servers.address and self.ready(model):
                return

    def is_here(self, model: str) -> bool:
        return not self._servers.links or (self.ready(model) and not any(self.ahead(model)))

    async def ask(self, model: str, call: Callable[..., Awaitable[T]]) -> T | None:
        """Make a call on the pool's home. Returns None if this server should answer it itself."""
        for address in self.ahead(checked_name(model, "model")):
            with contextlib.suppress(UnavailableError):
                return await self._servers.call(address, call, _CALL_S)
        return None

    def reset_readiness(self) -> None:
        """This server was away, so it must become ready again."""
        self._ready.clear()
        self._waiting.clear()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_S)
            pools = set(self._pools.values())
            self._ready = {pool: at for pool, at in self._ready.items() if pool in pools}
            self._waiting = {pool: at for pool, at in self._waiting.items() if pool in pools}
            await asyncio.gather(*map(self._review, pools))

    async def wait_for_replacements(self) -> None:
        """Wait until the servers that stay hold all that this one does, in every copy."""
        deadline = time.monotonic() + _REPLACEMENT_WAIT_S
        while time.monotonic() < deadline:
            others = await self._holdings.elsewhere("")
            if _covered(await self._holdings.here("", self.ready_models), list(others.values())):
                return
            await asyncio.sleep(_CHECK_S)
        log.warning("leaving before the other servers hold every shard")

    async def _review(self, pool: ServedPool) -> None:
        now = time.monotonic()
        owner = self._servers.address in self._servers.order(pool.model, HOME_SHARD)[:COPIES]
        if pool in self._ready:
            if owner:
                self._ready[pool] = now
            elif now - self._ready[pool] > _OVERLAP_S:
                del self._ready[pool]
        elif owner:
            since = self._waiting.setdefault(pool, now)
            if now - since > _LONGEST_WAIT_S or await self._hears_everyone(pool):
                self._ready[pool] = now
                self._waiting.pop(pool, None)
        # Drop the bookings once another server is the home, since their finishes now go there.
        if pool.bookings and now - pool.placed_at > _IDLE_S and not self.is_here(pool.model):
            pool.start_term()

    async def _hears_everyone(self, pool: ServedPool) -> bool:
        others = await self._holdings.elsewhere(pool.model)
        heard = {name for name, replica in pool.replicas.items() if not replica.silent}
        return all(
            holding.status.node in heard or holding.status.state == types_pb2.NODE_STATE_SILENT
            for response in others.values()
            for holding in response.nodes
        )


def _covered(mine: HoldingsResponse, others: list[HoldingsResponse]) -> bool:
    def duties(response: HoldingsResponse) -> set[tuple[str, str]]:
        keys = {
            (holding.status.model, holding.status.node)
            for holding in response.nodes
            if holding.synced and holding.status.state != types_pb2.NODE_STATE_SILENT
        }
        return keys | {(model, "") for model in response.ready_models}

    theirs = list(map(duties, others))
    copies = min(COPIES, len(others))
    return all(sum(duty in held for held in theirs) >= copies for duty in duties(mine))
