"""The response caches in front of the pipeline: exact first, then semantic."""

import asyncio
import contextlib
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import aiohttp

from kvatlas import SetupError
from kvatlas_gateway.config import MIB, GatewayConfig, SemanticConfig
from kvatlas_gateway.peers.peering import Peering
from kvatlas_gateway.response_cache import chunks, rules
from kvatlas_gateway.response_cache.exact import ExactCache
from kvatlas_gateway.response_cache.rules import CacheControl, Freshness, Question, StoredResponse
from kvatlas_gateway.response_cache.text_models import Embedder, Entailment
from kvatlas_gateway.runtime import Runtime
from kvatlas_routing.errors import ApiError
from kvatlas_routing.exchange import Handling
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import ApiResponse, CacheLayer, Relay
from kvatlas_routing.sse import DONE

_MAX_CHECKS = 4  # at a time
_MAX_CANDIDATES = 2  # that the entailment model is asked about
_MAX_WAITS = 2  # for a twin in flight; more would line up the twins of a failing request


class Semantic:
    """The semantic cache with its two models."""

    def __init__(self, session: aiohttp.ClientSession, config: SemanticConfig, size: int) -> None:
        try:
            from kvatlas_gateway.response_cache.semantic import SemanticCache
        except ImportError as error:
            raise SetupError(
                f"--semantic-cache needs the `semantic` extra ({error.name} is missing): "
                "pip install '.[semantic]'"
            ) from None
        self.cache = SemanticCache(size, config.threshold)
        self.embedder, self.entailment = Embedder(session, config), Entailment(session, config)
        self.check_share = config.check_share

    async def agree(self, completion: bytes, other: bytes) -> bool | None:
        """Whether two answers say the same, as far as embeddings tell. None without those."""
        texts = chunks.spoken_text(completion), chunks.spoken_text(other)
        if texts[0] == texts[1]:
            return True
        first, second = await asyncio.gather(*map(self.embedder.embed, texts))
        return self.cache.are_alike(first, second) if first and second else None


@dataclass(slots=True)
class _Lookup:
    """What looking for a response found out, and storing one needs again."""

    request: ApiRequest
    control: CacheControl
    key: bytes
    question: Question | None = None
    vector: list[float] | None = None


class ResponseCache:
    def __init__(
        self, config: GatewayConfig, runtime: Runtime, peering: Peering, semantic: Semantic | None
    ) -> None:
        self._config, self._peering = config, peering
        self._pipeline, self._metrics = runtime.pipeline, runtime.metrics
        self._exact = ExactCache(int(config.cache_mib * MIB)) if config.exact_cache else None
        self._semantic = semantic
        caches = {
            CacheLayer.EXACT: self._exact,
            CacheLayer.SEMANTIC: semantic.cache if semantic else None,
        }
        self._caches = {layer: cache for layer, cache in caches.items() if cache}
        self._measure()
        self._marks: dict[str, str] = {}
        self._in_flight: dict[bytes, asyncio.Future[StoredResponse | None]] = {}
        self._checks: set[asyncio.Task[None]] = set()

    async def serve(self, request: ApiRequest, control: CacheControl, relay: Relay) -> ApiResponse:
        """A response from a cache is returned whole, and nothing is relayed."""
        repeatable = self._config.cache_sampled or rules.is_deterministic(request)
        cacheable = repeatable and request.api.is_cacheable
        if not (self._caches and cacheable and control.write and self._mark(request.pool)):
            for layer in self._caches:
                self._count(request, layer, "bypass")
            _refuse_if_only_cached(control)
            return await self._peering.serve(request, relay, Handling())
        lookup = _Lookup(
            request,
            control,
            await self._pipeline.lanes.work_on(request, partial(rules.exact_key, request)),
        )
        if response := await self._find_exact(lookup):
            return response
        with self._leading(lookup.key) as shared:
            if response := await self._find_similar(lookup):
                return response
            _refuse_if_only_cached(control)
            response, stored = await self._fetch(lookup, relay)
            shared.set_result(stored)
            return response

    def follow_invalidations(self) -> None:
        """Frees the memory of pools that get no requests. Lookups do not depend on it."""
        for pool in list(self._marks):
            self._mark(pool)

    async def close(self) -> None:
        for task in self._checks:
            task.cancel()
        await asyncio.gather(*self._checks, return_exceptions=True)

    def _mark(self, pool: str) -> str | None:
        """The pool's invalidation mark. If it has changed, its responses are dropped first."""
        mark = self._pipeline.atlas.invalidation_mark(pool)
        if mark and mark != self._marks.setdefault(pool, mark):
            self._marks[pool] = mark
            for cache in self._caches.values():
                cache.empty(pool)
            self._measure()
        return mark

    def _freshness(self, lookup: _Lookup) -> Freshness:
        """Taken anew after every wait. While no server is heard, it admits nothing."""
        pool = lookup.request.pool
        max_age_s = min(self._config.cache_ttl_s, lookup.control.max_age_s)
        versions = self._pipeline.catalog.versions(pool, lookup.request.version)
        return Freshness(self._mark(pool) or "", versions, time.monotonic() - max_age_s)

    async def _find_exact(self, lookup: _Lookup) -> ApiResponse | None:
        if not self._exact:
            return None
        if not lookup.control.read:
            self._count(lookup.request, CacheLayer.EXACT, "bypass")
            return None
        stored = self._exact.find(lookup.key, self._freshness(lookup))
        for _ in range(_MAX_WAITS):
            if not stored and (twin := self._in_flight.get(lookup.key)):
                patience_s = self._config.max_wait_s + self._config.engine_timeout_s
                await asyncio.wait([twin], timeout=patience_s)
                shared = twin.result() if twin.done() else None
                stored = shared if shared and self._freshness(lookup).admits(shared) else None
        self._count(lookup.request, CacheLayer.EXACT, "hit" if stored else "miss")
        return _response_from(stored, CacheLayer.EXACT) if stored else None

    @contextlib.contextmanager
    def _leading(self, key: bytes) -> Iterator[asyncio.Future[StoredResponse | None]]:
        """Identical requests wait for this future. If we fail, one of them takes over."""
        shared: asyncio.Future[StoredResponse | None] = asyncio.Future()
        leads = self._in_flight.setdefault(key, shared) is shared
        try:
            yield shared
        finally:
            if leads:
                del self._in_flight[key]
            if not shared.done():
                shared.set_result(None)

    async def _find_similar(self, lookup: _Lookup) -> ApiResponse | None:
        if not (semantic := self._semantic):
            return None
        if question := rules.question_of(lookup.request):
            lookup.question, lookup.vector = question, await semantic.embedder.embed(question.text)
        if not (question and lookup.vector and lookup.control.read):
            self._count(lookup.request, CacheLayer.SEMANTIC, "bypass")
            return None
        candidates = semantic.cache.candidates(question, lookup.vector, self._freshness(lookup))
        alike = [text for text in candidates if rules.have_same_literals(question.text, text)]
        confirmed = await semantic.entailment.first_equivalent(
            question.text, alike[:_MAX_CANDIDATES]
        )
        stored = None
        if confirmed:
            stored = semantic.cache.take(question._replace(text=confirmed), self._freshness(lookup))
        outcome = "hit" if stored else "miss" if semantic.entailment.is_working else "bypass"
        self._count(lookup.request, CacheLayer.SEMANTIC, outcome)
        if not (confirmed and stored):
            return None
        if random.random() < semantic.check_share and len(self._checks) < _MAX_CHECKS:
            check = asyncio.create_task(self._check(semantic, lookup, stored))
            self._checks.add(check)
            check.add_done_callback(self._checks.discard)
        return replace(
            _response_from(stored, CacheLayer.SEMANTIC), similarity=candidates[confirmed]
        )

    async def _check(self, semantic: Semantic, lookup: _Lookup, served: StoredResponse) -> None:
        """Run a hit's request after all. Its own response is stored, and wins from then on."""
        agreed = None
        with contextlib.suppress(ApiError):
            _, fresh = await self._fetch(lookup, _discard)
            if fresh:
                agreed = await semantic.agree(served.response.body, fresh.response.body)
        verdict = {True: "true", False: "false", None: "unknown"}[agreed]
        self._metrics.count("semantic_checks", lookup.request.pool, verdict)

    async def _fetch(
        self, lookup: _Lookup, relay: Relay
    ) -> tuple[ApiResponse, StoredResponse | None]:
        pool = lookup.request.pool
        mark = self._mark(pool)
        response = await self._peering.serve(lookup.request, relay, Handling(keeps_chunks=True))
        if response.chunks:
            response.body, response.chunks = chunks.assemble(response.chunks), []
        # A degraded placement only guesses its node's version, and a peer only claims it.
        trusted = mark == self._mark(pool) and not (response.degraded or response.peer)
        if not (mark and trusted and chunks.is_finished(response.body)):
            return response, None
        # The engine's headers, such as its request id, are about that one exchange.
        stored = StoredResponse(
            replace(response, engine_headers={}, more_headers={}, ending=DONE),
            pool,
            mark,
            time.monotonic(),
        )
        if self._exact:
            self._exact.put(lookup.key, stored)
        if self._semantic and lookup.question and lookup.vector:
            self._semantic.cache.put(lookup.question, lookup.vector, stored)
        self._measure()
        return response, stored

    def _measure(self) -> None:
        for layer, cache in self._caches.items():
            self._metrics.cache_bytes.labels(layer).set(cache.size())

    def _count(self, request: ApiRequest, layer: CacheLayer, outcome: str) -> None:
        self._metrics.count("cache_lookups", request.pool, layer, outcome)


def _response_from(stored: StoredResponse, layer: CacheLayer) -> ApiResponse:
    age_s = time.monotonic() - stored.stored_at
    whole_prompt = stored.response.prompt_tokens or 0
    return replace(stored.response, layer=layer, age_s=age_s, cached_tokens=whole_prompt)


def _refuse_if_only_cached(control: CacheControl) -> None:
    if control.only_if_cached:
        raise ApiError(504, "No stored response fits, and the request is `only-if-cached`.")


async def _discard(response: ApiResponse, events: bytes) -> None:
    """The relay of a stream that has no caller."""
