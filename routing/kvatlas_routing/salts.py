"""Cache salts, which keep each tenant's prefixes apart, and which nodes honour them.

An engine's release tells for most. Its KV events confirm that: the first salted prompt on each
node and route must appear in the index under its salt, and not without it.
"""

import asyncio
import contextlib
import hmac
import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kvatlas import AsyncClient, KvatlasError, NodeStatus
from kvatlas_core.keys import GRAIN
from kvatlas_engines import adapter_for
from kvatlas_engines.requests import Release, RouteSupport
from kvatlas_routing.apis import Work
from kvatlas_routing.catalog import PoolSummary
from kvatlas_routing.errors import ApiError
from kvatlas_routing.request import ApiRequest

_INDEXING_S = 0.5  # for a finished request's events to reach the index

log = logging.getLogger("kvatlas.gateway")

_Key = tuple[str, str, str, str]


def sign(secret: bytes, *words: str | None) -> str:
    """32 hexadecimal digits, on which all routers with the same fleet secret agree."""
    return hmac.digest(secret, msgspec.json.encode(words), "sha256")[:16].hex()


def salt_for(secret: bytes, tenant: str, own_salt: str | None) -> str | None:
    """Hexadecimal, because engines refuse long salts and some punctuation."""
    return sign(secret, "cache_salt", tenant, own_salt) if tenant else own_salt


class SaltProbe(NamedTuple):
    """A request whose events will show whether its node honours the salt."""

    node: NodeStatus
    request: ApiRequest
    tokens: Sequence[int]
    # Of its tokens, how many the node had cached before it, under its salt and without one.
    salted_before: int = 0
    unsalted_before: int = 0


class SaltChecks:
    def __init__(self, atlas: AsyncClient) -> None:
        self._atlas = atlas
        # As the events have shown.
        self._honouring: set[_Key] = set()
        self._ignoring: set[_Key] = set()
        self._checks: dict[_Key, asyncio.Task[None]] = {}

    def safe_nodes(
        self, request: ApiRequest, pool: PoolSummary, nodes: set[str] | None
    ) -> set[str] | None:
        """Those among `nodes` that keep tenants apart. None stands for all of the pool's."""
        is_at_risk = request.tenant and request.api.work is not Work.COUNTS
        if not (is_at_risk and (unsafe := self._unsafe_nodes(request, pool))):
            return nodes
        if safe := (pool.listed.keys() if nodes is None else nodes) - unsafe:
            return set(safe)
        reason = "these engines take no cache salt there, so tenants would share a cache"
        raise ApiError(400, f"{request.path} is not allowed behind API keys: {reason}.")

    async def probe(
        self, node: NodeStatus, request: ApiRequest, tokens: Sequence[int]
    ) -> SaltProbe | None:
        """Call this before a request is sent, and `check` once it has run."""
        key = _key(node, request)
        if key in self._honouring or key in self._ignoring or key in self._checks:
            return None
        if _is_older(node, adapter_for(node.engine).events_show_salt_since):
            return None
        probe = SaltProbe(node, request, tokens)
        try:
            salted, unsalted = (
                await self._cached(probe, request.salt),
                await self._cached(probe, None),
            )
            return probe._replace(salted_before=salted, unsalted_before=unsalted)
        except KvatlasError:
            return None

    def check(self, probe: SaltProbe, cached_tokens: int) -> None:
        """`cached_tokens` is the engine's own count for the request, or 0."""
        if (key := _key(probe.node, probe.request)) not in self._checks:
            self._checks[key] = asyncio.create_task(self._check(key, probe, cached_tokens))

    async def close(self) -> None:
        for task in self._checks.values():
            task.cancel()
        await asyncio.gather(*self._checks.values(), return_exceptions=True)

    def _unsafe_nodes(self, request: ApiRequest, pool: PoolSummary) -> set[str]:
        suspects = (pool.listed.get(name) for _, name, _, _ in self._ignoring)
        unsafe = {node.node for node in suspects if node and _key(node, request) in self._ignoring}
        for alike in pool.by_build.values():
            if _takes_no_salt(alike[0], request.path):
                unsafe.update(node.node for node in alike)
        return unsafe

    async def _check(self, key: _Key, probe: SaltProbe, cached_tokens: int) -> None:
        """Only what this request stored or found is evidence. Without any, the next is probed."""
        with contextlib.suppress(KvatlasError):
            await asyncio.sleep(_INDEXING_S)
            # In this order, events that arrive between the two questions convict nobody.
            stored_unsalted = await self._cached(probe, None) > probe.unsalted_before
            stored_salted = await self._cached(probe, probe.request.salt) > probe.salted_before
            hit = cached_tokens // GRAIN * GRAIN
            if stored_salted:
                if not stored_unsalted:
                    self._honouring.add(key)
            elif stored_unsalted or probe.salted_before < hit <= probe.unsalted_before:
                self._ignoring.add(key)
                log.error(
                    "%s ignores cache_salt on %s, so it gets no tenant's requests there",
                    probe.node.node,
                    probe.request.path,
                )
        del self._checks[key]

    async def _cached(self, probe: SaltProbe, salt: str | None) -> int:
        node, request, tokens, *_ = probe
        found = await self._atlas.overlap(request.pool, tokens, lora=request.lora, salt=salt)
        return found[node.node].cached_tokens if node.node in found else 0


def _key(node: NodeStatus, request: ApiRequest) -> _Key:
    return node.model, node.node, node.engine_release, request.path


def _takes_no_salt(node: NodeStatus, path: str) -> bool:
    if (routes := adapter_for(node.engine).routes) is None:
        return False
    needed = routes.get(path, RouteSupport()).salt_since
    return needed is None or _is_older(node, needed)


def _is_older(node: NodeStatus, release: Release) -> bool:
    """False if its release is unknown. A build from source may call itself 0.0.0 or 0.1.dev."""
    numbers = re.match(r"\d+(\.\d+)*", node.engine_release)
    own = tuple(map(int, numbers[0].split("."))) if numbers else ()
    return (0, 2) <= own < release
