"""Each pool's `PromptReader`, and the HTTP requests that it needs made."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import msgspec
from cachetools import TTLCache

from kvatlas import NodeStatus
from kvatlas_engines.requests import Json
from kvatlas_routing.catalog import Catalog
from kvatlas_routing.engine_client import HTTP_FAILURES, EngineClient
from kvatlas_routing.lanes import Lanes
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.tokenize.prompt import Prompt
from kvatlas_routing.tokenize.reader import PromptReader
from kvatlas_routing.tokenize.sources import PoolTokenizers

_ASK_S = 3.0
_TRIES = 2
_HELD_UP_S = 0.25
_DOUBT_S = 5.0
_LOG_EVERY_S = 60.0
_REMEMBERED = 16_384
_UNREADABLE = "a request is of a form that only its engine can render, or took too long to render"
_ANY_NODE_WOULD = (200, 400, 403, 404, 405, 413, 422)

log = logging.getLogger("kvatlas.gateway")


class _Reader(NamedTuple):
    reader: PromptReader
    basis: object  # what its trust in a tokenizer was earned with


class PoolReaders:
    def __init__(
        self,
        tokenizers: PoolTokenizers,
        catalog: Catalog,
        engines: EngineClient,
        lanes: Lanes,
        sends_own_ids: bool,
    ) -> None:
        self._tokenizers, self._sends_own_ids = tokenizers, sends_own_ids
        self._catalog = catalog
        self._engines = engines
        self._lanes = lanes
        self._readers: dict[str, _Reader] = {}
        self._turns = itertools.count()
        # By engine: when each of our open questions was asked, oldest first.
        self._open: dict[str, dict[object, float]] = {}
        self._just_failed: TTLCache[str, bool] = TTLCache(_REMEMBERED, _DOUBT_S)  # by engine
        self._just_logged: TTLCache[str, bool] = TTLCache(_REMEMBERED, _LOG_EVERY_S)  # by pool

    async def read(self, request: ApiRequest, engine: str) -> Prompt:
        problem = _UNREADABLE

        async def ask(path: str, body: Json) -> tuple[int, Any]:
            nonlocal problem
            status, reply, problem = 0, None, "no engine can be asked"
            for node in self._in_turn(request.pool, engine):
                was_free = not self._open.get(node.endpoint)
                try:
                    status, reply, problem = await self._ask(request, node, path, body)
                except TimeoutError:
                    status, problem = 0, f"{node.node} did not answer in time"
                    if was_free:  # so the prompt itself may be slow, and would hold up the next too
                        break
                if status in _ANY_NODE_WOULD:
                    if path != "/tokenize":  # we do without the other routes
                        problem = _UNREADABLE
                    return status, reply
            self._log_failure(request.pool, problem)  # also if our own tokens serve meanwhile
            return status, reply

        body = await self._lanes.work_on(request, lambda: request.salted_body)
        reader = await self._reader(request.pool)
        prompt = await reader.read(
            request.path, body, ask, engine=engine, tenant=request.tenant, large=request.large
        )
        if prompt.failed:
            self._log_failure(request.pool, problem)
        return prompt

    def confirm(self, pool: str, prompt: Prompt, prompt_tokens: int | None) -> bool:
        return self._readers[pool].reader.confirm(prompt, prompt_tokens)

    async def _reader(self, pool: str) -> PromptReader:
        """Where our own ids are sent, a new build of the engines must confirm them again."""
        tokenizer, earlier = self._tokenizers.of(pool), self._readers.get(pool)
        basis = tokenizer, self._sends_own_ids and self._catalog.pool(pool).builds
        if earlier and earlier.basis == basis:
            return earlier.reader
        reader = PromptReader(
            tokenizer,
            own_ids_exact=self._sends_own_ids,
            warns=self._sends_own_ids or self._tokenizers.is_given(tokenizer),
            lanes=self._lanes,
        )
        self._readers[pool] = _Reader(reader, basis)
        if earlier:
            await earlier.reader.close()
        return reader

    async def close(self) -> None:
        for reader, _ in self._readers.values():
            await reader.close()

    async def _ask(
        self, request: ApiRequest, node: NodeStatus, path: str, body: Json
    ) -> tuple[int, Any, str]:
        """The status, the reply, and what to say if that proves useless."""
        model = next(iter(node.served_names), request.pool)  # adapters tokenize as their base does
        asked = {name: value for name, value in body.items() if name != "priority"}
        content = await self._lanes.work_on(
            request, partial(msgspec.json.encode, asked | {"model": model})
        )
        try:
            with self._waiting_for(node.endpoint):
                async with (
                    asyncio.timeout(_ASK_S),
                    self._engines.send(node.endpoint, path, content, request.headers) as response,
                ):
                    content = await response.read()
            if response.status != 200:  # not the engine's own words, which may quote the prompt
                return response.status, None, f"{node.node} answered with status {response.status}"
            reply = await self._lanes.work_on(request, partial(msgspec.json.decode, content))
            return 200, reply, f"{node.node} answered without token ids"
        except aiohttp.ClientError as failure:
            return 0, None, f"{node.node} did not answer ({type(failure).__name__})"
        except ValueError:
            return 502, None, f"{node.node} did not answer in JSON"

    @contextlib.contextmanager
    def _waiting_for(self, endpoint: str) -> Iterator[None]:
        questions, question = self._open.setdefault(endpoint, {}), object()
        questions[question] = time.monotonic()
        try:
            yield
        except HTTP_FAILURES:
            self._just_failed[endpoint] = True
            raise
        finally:
            del questions[question]
            if not questions:
                del self._open[endpoint]

    def _in_turn(self, pool: str, engine: str) -> list[NodeStatus]:
        """Nodes of one kind of engine. Those that are held up or have just failed come last."""
        now = time.monotonic()

        def doubt(node: NodeStatus) -> tuple[bool, bool]:
            oldest = next(iter(self._open.get(node.endpoint, {}).values()), now)
            return now - oldest > _HELD_UP_S, node.endpoint in self._just_failed

        summary = self._catalog.pools.get(pool)
        engines = summary.one_node_per_endpoint.get(engine, []) if summary else []
        first = next(self._turns)
        ranked: list[NodeStatus] = []
        for step in range(len(engines)):
            node = engines[(first + step) % len(engines)]
            ranked = sorted([*ranked, node], key=doubt)[:_TRIES]
            if len(ranked) == _TRIES and not any(doubt(ranked[-1])):
                break
        return ranked

    def _log_failure(self, pool: str, problem: str) -> None:
        if pool not in self._just_logged:
            self._just_logged[pool] = True
            log.warning(
                "tokenizing failed, so %s is placed by session, load or unchecked tokens: %s",
                pool,
                problem,
            )
