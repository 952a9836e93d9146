"""Each pool's `PromptReader`, and the HTTP requests that it needs made."""

import asyncio
import contextlib
import heapq
import itertools
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from cachetools import TTLCache

from kvatlas import NodeStatus, SetupError
from kvatlas_engines.requests import Json
from kvatlas_routing.catalog import Catalog
from kvatlas_routing.engine_client import HTTP_FAILURES, EngineClient
from kvatlas_routing.lanes import Lanes
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.tokenize.prompt import Prompt
from kvatlas_routing.tokenize.reader import PromptReader
from kvatlas_routing.tokenize.tokenizer import Tokenizer

_ASK_S = 3.0
_TRIES = 2
_HELD_UP_S = 0.25
_DOUBT_S = 5.0
_LOG_EVERY_S = 60.0
_REMEMBERED = 16_384
_UNREADABLE = "a request is of a form that only its engine can render, or took too long to render"
_ANY_NODE_WOULD = (200, 400, 403, 404, 405, 413, 422)

log = logging.getLogger("kvatlas.gateway")


def load_tokenizers(flags: Sequence[str]) -> dict[str, Tokenizer]:
    """By model, from `[MODEL=]SOURCE`. The one for all other models has an empty name."""
    sources: dict[str, str] = {}
    for flag in flags:
        model, source = (
            flag.split("=", 1) if "=" in flag and not Path(flag).is_dir() else ("", flag)
        )
        if not source or sources.setdefault(model, source) != source:
            raise SetupError(f"--tokenizer needs one folder or hub id for {model or 'all models'}")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would land in the log
    loaded = {source: Tokenizer(source) for source in set(sources.values())}
    for source, tokenizer in loaded.items():
        if not tokenizer.has_template:
            log.warning("%s has no chat template, so engines will tokenize its chats", source)
    return {model: loaded[source] for model, source in sources.items()}


class PoolReaders:
    def __init__(
        self,
        tokenizers: Mapping[str, Tokenizer],
        catalog: Catalog,
        engines: EngineClient,
        lanes: Lanes,
    ) -> None:
        self._tokenizers = tokenizers
        self._catalog = catalog
        self._engines = engines
        self._lanes = lanes
        self._readers: dict[str, PromptReader] = {}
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
        prompt = await self._reader(request.pool).read(
            request.path, body, ask, engine=engine, tenant=request.tenant, large=request.large
        )
        if prompt.failed:
            self._log_failure(request.pool, problem)
        return prompt

    def confirm(self, pool: str, prompt: Prompt, prompt_tokens: int | None) -> bool:
        return self._reader(pool).confirm(prompt, prompt_tokens)

    def _reader(self, pool: str) -> PromptReader:
        if pool not in self._readers:
            aliases = (
                sorted(self._catalog.pools[pool].aliases) if pool in self._catalog.pools else []
            )
            tokenizer = next(filter(None, map(self._tokenizers.get, (pool, *aliases, ""))), None)
            if self._tokenizers and not tokenizer:
                log.warning("no --tokenizer names the model %s, so its engines tokenize", pool)
            self._readers[pool] = PromptReader(tokenizer, lanes=self._lanes)
        return self._readers[pool]

    async def close(self) -> None:
        for reader in self._readers.values():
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

        able = (node for node in self._catalog.nodes(pool) if node.engine == engine)
        engines = list({node.endpoint: node for node in able}.values())
        first = next(self._turns) % max(len(engines), 1)
        return heapq.nsmallest(_TRIES, engines[first:] + engines[:first], key=doubt)

    def _log_failure(self, pool: str, problem: str) -> None:
        if pool not in self._just_logged:
            self._just_logged[pool] = True
            log.warning(
                "tokenizing failed, so %s is placed by session, load or unchecked tokens: %s",
                pool,
                problem,
            )
