"""Finds a request's tokens in process where that has proved right, and else asks the engine."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from kvatlas.transport.errors import InvalidRequestError
from kvatlas_core.arc import Arc
from kvatlas_engines import adapter_for
from kvatlas_engines.requests import MESSAGES, Json
from kvatlas_routing.apis import APIS
from kvatlas_routing.lanes import Lanes, StoppedError
from kvatlas_routing.tokenize.asking import Ask, EngineTokenizer
from kvatlas_routing.tokenize.contents import (
    affinity_for,
    affinity_of,
    has_later_system,
    is_opaque,
    plain_prompt,
)
from kvatlas_routing.tokenize.prompt import MALFORMED, Origin, Prompt
from kvatlas_routing.tokenize.shapes import shape_of
from kvatlas_routing.tokenize.tokenizer import Tokenizer

T = TypeVar("T")

_PATIENCE_S = 3.0  # for tokenizing in process, with the wait for the tenant's turn
_MAX_SHAPES = 16_384
_LOGGED_CHARACTERS = 600

log = logging.getLogger("kvatlas")


class _Trust(Enum):
    UNTRIED = auto()  # the engine's tokens are used, and ours compared with them
    PROVEN = auto()  # ours are used, and a sample is compared
    WRONG = auto()  # for good, whichever state it was in: only the engine is asked


@dataclass(slots=True)
class _Record:
    trust: _Trust = _Trust.UNTRIED
    uses: int = -1  # since the last sample, which the first request is in any case
    confirmed: bool = False  # the engine has run a request from its text, with as many tokens
    misled: bool = False  # even the tokens that the engine gave were not those that it ran


class PromptReader:
    """For one pool, on one event loop. Without a tokenizer it always asks the engine."""

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        *,
        check_every: int = 100,
        own_ids_exact: bool = False,
        warns: bool = True,
        lanes: Lanes | None = None,
    ) -> None:
        """
        own_ids_exact: the tokenizer's ids count as `exact` once the engine has confirmed them.
        warns: a tokenizer that differs from the engine's is worth a warning, and not just a note.
        """
        self._log_level = logging.WARNING if warns else logging.INFO
        self._own_ids_exact = own_ids_exact
        self._lanes = lanes or Lanes()
        self._tokenizer = tokenizer
        self._check_every = check_every
        self._engine = EngineTokenizer()
        self._records: Arc[tuple[str, int], _Record] = Arc(_MAX_SHAPES)
        self._sampling: asyncio.Task[None] | None = None

    async def read(
        self,
        route: str,
        body: Json,
        ask: Ask,
        *,
        engine: str = "vllm",
        tenant: str = "",
        large: bool = False,
    ) -> Prompt:
        """The prompt of a request as its engine gets it. A body that makes no sense has none.

        A `large` body is examined off the event loop.
        """
        self._lanes.activity.note(tenant)
        api, adapter = APIS.get(route), adapter_for(engine)
        renderer = adapter.renderer

        async def examine(work: Callable[[], T]) -> T:
            return await self._lanes.large_bodies.run(tenant, work) if large else work()

        try:
            if not api or not (api.is_conversation or api.prompt_fields):
                return Prompt()
            if is_opaque(body):
                image = body.get("image_data")
                return Prompt(
                    affinity=await examine(lambda: affinity_for(image) or affinity_of(body))
                )
            if api.is_conversation:
                asking = partial(self._engine.chat, ask, route, body, renderer, examine)
            elif isinstance(given := plain_prompt(route, body), str):
                asking = partial(self._engine.text, ask, given, body, renderer)
            else:
                return Prompt(tokens=given, complete=True)
            origin = Origin(tenant, await examine(partial(shape_of, route, body, engine)), True)
            try:
                prompt = await self._read(route, body, asking, engine, origin)
            except StoppedError:  # asking an engine would only hold up that one instead
                prompt = Prompt(failed=True)
            if prompt.exact and not await examine(lambda: adapter.takes_prompt_ids(route, body)):
                prompt = replace(prompt, exact=False)
            if not prompt.affinity and await examine(
                lambda: self._needs_affinity(route, body, prompt)
            ):
                return replace(prompt, affinity=await examine(partial(affinity_of, body)))
            return prompt
        except MALFORMED:
            return Prompt()

    def confirm(self, prompt: Prompt, prompt_tokens: int | None) -> bool:
        """Whether the engine ran this prompt, going by the length that its `usage` gives.

        Only then is its count of cached tokens about the tokens that were placed.
        """
        if not prompt.complete or prompt_tokens is None:
            return False
        agrees = prompt_tokens == len(prompt.tokens)
        if not (origin := prompt._origin):
            return agrees
        difference = f"{len(prompt.tokens)} tokens were placed and {prompt_tokens} were run"
        if not agrees:
            (self._distrust if origin.local else self._note_misled)(origin, difference)
        elif not prompt.exact:
            self._record(origin).confirmed = True
        return agrees

    async def close(self) -> None:
        """Stop a check that runs in the background."""
        if self._sampling:
            self._sampling.cancel()
            await asyncio.wait([self._sampling])

    def _needs_affinity(self, route: str, body: Json, prompt: Prompt) -> bool:
        """Whether its tokens may not lead the next turn to the same node.

        An engine may move a later system message to the front, which changes the whole prefix.
        """
        if prompt.failed or (prompt._origin and prompt._origin.misled):
            return True
        return route == MESSAGES and has_later_system(body)

    async def _read(
        self,
        route: str,
        body: Json,
        asking: Callable[[], Awaitable[Prompt]],
        engine: str,
        origin: Origin,
    ) -> Prompt:
        record, tokens = self._record(origin), None
        if record.trust is not _Trust.WRONG:
            tokens = await self._encode(route, body, engine, origin.tenant)
        # Such a request is not `exact`, so the engine's count of its tokens is a check too.
        is_sample = self._is_sample(record)
        is_sure = record.confirmed and not (is_sample or record.misled)
        if tokens is None or record.trust is not _Trust.PROVEN:
            theirs = await asking()
            if tokens is not None:
                self._compare(origin, tokens, theirs)
            if tokens is None or not theirs.failed:
                origin = replace(origin, local=False, misled=record.misled)
                return replace(theirs, exact=theirs.exact and is_sure, _origin=origin)
            is_sure = False
        elif is_sample:
            self._sampling = asyncio.create_task(self._sample(origin, tokens, asking))
        exact = is_sure and self._own_ids_exact
        return Prompt(tokens=tokens, complete=True, exact=exact, _origin=origin)

    async def _encode(
        self, route: str, body: Json, engine: str, tenant: str
    ) -> Sequence[int] | None:
        if not self._tokenizer:
            return None
        encode = partial(self._tokenizer.encode, route, body, engine=engine, tenant=tenant)
        try:
            async with asyncio.timeout(_PATIENCE_S):
                try:
                    return await self._lanes.quick_prompts.run(tenant, encode)
                except StoppedError:
                    return await self._lanes.slow_prompts.run(tenant, encode)
        except InvalidRequestError:
            return None
        except TimeoutError:
            raise StoppedError from None

    def _is_sample(self, record: _Record) -> bool:
        record.uses += 1
        if record.uses < self._check_every or (self._sampling and not self._sampling.done()):
            return False
        record.uses = 0
        return True

    async def _sample(
        self, origin: Origin, tokens: Sequence[int], asking: Callable[[], Awaitable[Prompt]]
    ) -> None:
        self._compare(origin, tokens, await asking())

    def _compare(self, origin: Origin, ours: Sequence[int], theirs: Prompt) -> None:
        if not theirs.complete:
            return
        if ours != theirs.tokens:
            self._distrust(origin, f"ours are {len(ours)} tokens, theirs {len(theirs.tokens)}")
        elif (record := self._record(origin)).trust is _Trust.UNTRIED:
            record.trust = _Trust.PROVEN

    def _distrust(self, origin: Origin, difference: str) -> None:
        record = self._record(origin)
        if record.trust is not _Trust.WRONG:
            record.trust = _Trust.WRONG
            log.log(
                self._log_level,
                "the tokenizer and the engine differ (%s), so the engine tokenizes requests of "
                "this shape from now on: %s",
                difference,
                origin.shape[:_LOGGED_CHARACTERS],
            )

    def _note_misled(self, origin: Origin, difference: str) -> None:
        record = self._record(origin)
        if not record.misled:
            record.misled, record.trust = True, _Trust.WRONG
            log.warning(
                "an engine ran other tokens than it gave (%s), so conversations of this shape are "
                "also kept together as sessions from now on: %s",
                difference,
                origin.shape[:_LOGGED_CHARACTERS],
            )

    def _record(self, origin: Origin) -> _Record:
        key = origin.tenant, hash(origin.shape)
        if not (record := self._records.get(key)):
            self._records.put(key, record := _Record())
        return record
