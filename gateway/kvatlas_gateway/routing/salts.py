"""Which nodes honour a cache salt on a route. Tenants would share the cache of one that does not.

An engine's release tells for most. Its KV events confirm that: the first salted prompt on each
node and route must appear in the index under its salt, and not without it.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Sequence

from kvatlas import AsyncClient, KvatlasError, NodeStatus
from kvatlas_gateway.routing.apis import CHAT, MESSAGES, RESPONSES, SGLANG_GENERATE, TEXT, Work
from kvatlas_gateway.routing.calls import Call

Release = tuple[int, ...]

# The first releases that were seen to take a salt. Routes that are not listed run the model once.
_TAKES_SALT: dict[str, dict[str | Work, Release]] = {
    "vllm": {MESSAGES: (0, 27), Work.GENERATES: (0, 10, 2), Work.POOLS: (0, 16)},
    "sglang": {
        **dict.fromkeys((CHAT, TEXT, RESPONSES), (0, 5, 3)),
        SGLANG_GENERATE: (0, 5, 20),
        MESSAGES: (1, 0),
    },
}
# Before these releases, a salted block looks unsalted in the engine's events.
_SHOWS_SALT: dict[str, Release] = {"vllm": (0, 18), "sglang": (0, 5, 20)}
_INDEXING_S = 0.5  # for a finished request's events to reach the index

log = logging.getLogger("kvatlas.gateway")

_Key = tuple[str, str, str, str]


class Salts:
    def __init__(self, atlas: AsyncClient) -> None:
        self._atlas = atlas
        self._honoured: dict[_Key, bool] = {}  # as the events have shown
        self._checks: dict[_Key, asyncio.Task[None]] = {}

    def is_ignored(self, node: NodeStatus, call: Call) -> bool:
        if call.api.work is Work.COUNTS:
            return False
        if (first := _TAKES_SALT.get(node.engine)) is not None:
            needed = first.get(call.path) or first.get(call.api.work)
            if not needed or _is_older(node, needed):
                return True
        return self._honoured.get(_key(node, call)) is False

    async def watch(
        self, node: NodeStatus, call: Call, tokens: Sequence[int]
    ) -> Callable[[], None] | None:
        """Call this before a request is sent, and what it returns once the request has run."""
        key = _key(node, call)
        if key in self._honoured or key in self._checks:
            return None
        if _is_older(node, _SHOWS_SALT.get(node.engine, ())):
            return None
        try:
            before = await self._cached(node, call, tokens, None)
        except KvatlasError:
            return None

        def check() -> None:
            if key not in self._checks:
                self._checks[key] = asyncio.create_task(self._check(node, call, tokens, before))

        return check

    async def close(self) -> None:
        for task in self._checks.values():
            task.cancel()
        await asyncio.gather(*self._checks.values(), return_exceptions=True)

    async def _check(
        self, node: NodeStatus, call: Call, tokens: Sequence[int], before: int
    ) -> None:
        key = _key(node, call)
        with contextlib.suppress(KvatlasError):
            await asyncio.sleep(_INDEXING_S)
            # In this order, events that arrive between the two questions convict nobody.
            unsalted = await self._cached(node, call, tokens, None)
            if await self._cached(node, call, tokens, call.salt):
                self._honoured[key] = True
            elif unsalted > before:
                self._honoured[key] = False
                log.error(
                    "%s ignores cache_salt on %s, so it gets no tenant's requests there",
                    node.node,
                    call.path,
                )
        del self._checks[key]

    async def _cached(
        self, node: NodeStatus, call: Call, tokens: Sequence[int], salt: str | None
    ) -> int:
        found = await self._atlas.overlap(call.pool, tokens, lora=call.lora, salt=salt)
        return found[node.node].cached_tokens if node.node in found else 0


def _key(node: NodeStatus, call: Call) -> _Key:
    return node.model, node.node, node.engine_release, call.path


def _is_older(node: NodeStatus, release: Release) -> bool:
    """False if its release is unknown. A build from source may call itself 0.0.0 or 0.1.dev."""
    numbers = re.match(r"\d+(\.\d+)*", node.engine_release)
    own = tuple(map(int, numbers[0].split("."))) if numbers else ()
    return (0, 2) <= own < release
