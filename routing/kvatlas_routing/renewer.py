"""Holds the tokens of marked prefixes, and renews each when the server says that it is due."""

import asyncio
import contextlib
import time
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kvatlas import AsyncClient, KvatlasError, Target
from kvatlas_core.fleet.request import MAX_HELD_PREFIXES
from kvatlas_routing.counters import Counters
from kvatlas_routing.engine_client import EngineClient
from kvatlas_routing.prefill import prefill
from kvatlas_routing.request import ApiRequest

_ASK_EVERY_S = 0.5
_MAX_TOKENS = 32 << 20  # of four bytes each
# Each prefix counts as at least this many tokens, which bounds their number.
_LEAST_WEIGHT = _MAX_TOKENS // MAX_HELD_PREFIXES


class _HeldPrefix(NamedTuple):
    tokens: Sequence[int]
    tenant: str
    salt: str | None
    lora: str | None
    expires_at: float

    @property
    def weight(self) -> int:
        return max(len(self.tokens), _LEAST_WEIGHT)


class Renewer:
    def __init__(self, atlas: AsyncClient, engines: EngineClient, counters: Counters) -> None:
        self._atlas, self._engines, self._counters = atlas, engines, counters
        self._held: dict[str, dict[int, _HeldPrefix]] = {}  # by pool and by the prefix's id
        self._weights = Counter[str]()  # by tenant
        self._weight = 0
        self._tasks: set[asyncio.Task[None]] = set()

    def hold(
        self, request: ApiRequest, prefix_id: int, tokens: Sequence[int], lifetime_s: float
    ) -> None:
        """Call it once the request has finished. A tenant may fill half of what others leave."""
        pool, expires_at = request.pool, time.monotonic() + lifetime_s
        if earlier := self._release(pool, prefix_id):
            expires_at = max(expires_at, earlier.expires_at)
        held = _HeldPrefix(
            array("I", tokens), request.tenant, request.salt, request.lora, expires_at
        )
        if self._weights[held.tenant] + held.weight > _MAX_TOKENS - self._weight:
            self._counters.count("renewals", pool, "no_room")
            return
        if pool not in self._held:
            self._held[pool] = {}
            self._track(asyncio.create_task(self._follow(pool)))
        self._held[pool][prefix_id] = held
        self._weights[held.tenant] += held.weight
        self._weight += held.weight

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(self, pool: str) -> None:
        held = self._held[pool]
        while held:
            await asyncio.sleep(_ASK_EVERY_S)
            now, asked = time.monotonic(), dict(held)
            released = [key for key, prefix in asked.items() if prefix.expires_at <= now]
            with contextlib.suppress(KvatlasError):  # renewals pause while no server answers
                answer = await self._atlas.renewals(pool, asked)
                released += answer.released
                for key, target in answer.due.items():
                    self._track(asyncio.create_task(self._renew(pool, key, asked[key], target)))
            for key in released:
                if held.get(key) is asked[key]:  # or else it was marked again meanwhile
                    self._release(pool, key)
        del self._held[pool]

    async def _renew(self, pool: str, key: int, prefix: _HeldPrefix, target: Target) -> None:
        """One that is mostly gone is given up: computing it now costs all that it could save."""
        tokens, salt, outcome = prefix.tokens, prefix.salt, "failed"
        with contextlib.suppress(KvatlasError):
            overlaps = await self._atlas.overlap(
                pool, tokens, salt=salt, lora=prefix.lora, version=target.version
            )
            overlap = overlaps.get(target.node)
            if not overlap or 2 * overlap.cached_tokens < len(tokens):
                outcome = "lost"
                self._release(pool, key)
            elif await prefill(self._engines, target, pool, tokens, salt):
                outcome = "sent"
        self._counters.count("renewals", pool, outcome)

    def _release(self, pool: str, key: int) -> _HeldPrefix | None:
        if prefix := self._held.get(pool, {}).pop(key, None):
            self._weights[prefix.tenant] -= prefix.weight
            self._weight -= prefix.weight
        return prefix

    def _track(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
