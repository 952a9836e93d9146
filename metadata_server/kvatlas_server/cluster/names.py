"""Which pool a model's name stands for: the pool of that name, or else one whose nodes serve it."""

import asyncio
import time
from collections.abc import Callable, Iterable

from kvatlas_proto.v1.peer_pb2 import NamesRequest
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.pools.directory import Pools

_TIMEOUT_S = 0.5
_TRUSTED_S = 5.0  # after this long, an alias is still used but is refreshed in the background
_LEAST_GAP_S = 0.2  # so that requests for an unknown model cost the cluster little


class Names:
    def __init__(self, pools: Pools, servers: Servers) -> None:
        self._pools = pools
        self._servers = servers
        self._in_cluster: dict[str, str] = {}
        self._asked_at = float("-inf")
        self._asking: asyncio.Task[None] | None = None
        self._awaited: list[tuple[str, Callable[[str], None]]] = []

    def here(self) -> dict[str, str]:
        pools = self._pools.values()
        return _table((name, p.model) for p in pools for name in (p.model, *p.served_names))

    def pool_of(self, name: str) -> str:
        """The pool that a name refers to, as far as is known now.

        An unknown name is returned as is.
        """
        if name in self._pools:
            return name
        if not self._servers.links:
            serving = (pool.model for pool in self._pools.values() if name in pool.served_names)
            return min(serving, default=name)
        pool = self._in_cluster.get(name, name)
        if pool != name:
            self._ask_after(_TRUSTED_S)
        return pool

    async def find(self, name: str) -> str:
        """Like `pool_of`, but it asks the other servers first."""
        if name and name not in self._pools and self._servers.links:
            await asyncio.shield(self._ask_after(_LEAST_GAP_S))
        return self.pool_of(name)

    def when_found(self, name: str, then: Callable[[str], None]) -> None:
        """Look up an unknown name, and call `then` with its pool if it turns out to be an alias."""
        new = name and self._servers.links and name not in self._in_cluster
        if new and not self._ask_after(_LEAST_GAP_S).done():
            self._awaited.append((name, then))

    def _ask_after(self, gap_s: float) -> asyncio.Task[None]:
        now = time.monotonic()
        if self._asking is None or (self._asking.done() and now - self._asked_at > gap_s):
            self._asking, self._asked_at = asyncio.create_task(self._ask()), now
        return self._asking

    async def _ask(self) -> None:
        responses = await self._servers.call_all(
            lambda stub, **o: stub.Names(NamesRequest(), **o), _TIMEOUT_S
        )
        tables = [self.here(), *(response.pools for response in responses.values())]
        self._in_cluster = _table(pair for table in tables for pair in table.items())
        awaited, self._awaited = self._awaited, []
        for name, then in awaited:
            if (pool := self.pool_of(name)) != name:
                then(pool)


def _table(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map names to pools. A pool's own name wins; a shared alias goes to the first pool by name."""
    return dict(sorted(pairs, key=lambda pair: (pair[0] != pair[1], pair[1]), reverse=True))
