"""Finds a request's tokens in process where that has proved right, and else asks the engine."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from kvatlas.text._asking import Ask, Asker, plan_chat
from kvatlas.text._prompt import (
    CONVERSATIONS,
    MALFORMED,
    SGLANG_GENERATE,
    TEXT,
    VLLM_GENERATE,
    Json,
    Origin,
    Prompt,
)
from kvatlas.text._requests import affinity_of, digest, is_opaque, plain_prompt
from kvatlas.text._shapes import shape_of
from kvatlas.text._tokenizer import Tokenizer
from kvatlas.transport.errors import InvalidRequestError
from kvatlas.transport.lanes import Activity, Lane, StoppedError
from kvatlas_core.arc import Arc

T = TypeVar("T")

_QUICK_S = 0.02  # of CPU, after which a prompt starts again in the lane for slow ones
_SLOW_S = 1.0  # after which it is placed without tokens
_PATIENCE_S = 3.0  # as it is if it takes this long, with the wait for its tenant's turn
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
    uses: int = 0
    misled: bool = False  # even the tokens that the engine gave were not those that it ran


class PromptReader:
    """For one pool, on one event loop. Without a tokenizer it always asks the engine."""

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        *,
        check_every: int = 100,
        activity: Activity | None = None,
    ) -> None:
        self._activity = activity or Activity()
        self._quick, self._slow = Lane(self._activity, _QUICK_S), Lane(self._activity, _SLOW_S)
        self._large = Lane(self._activity)
        self._tokenizer = tokenizer
        self._check_every = check_every
        self._asker = Asker()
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
        self._activity.note(tenant)

        async def examine(work: Callable[[], T]) -> T:
            return await self._large.run(tenant, work) if large else work()

        async def ask_for_chat() -> Prompt:
            plan = await examine(partial(plan_chat, route, body, engine))
            return await self._asker.chat(ask, route, body, plan, engine)

        try:
            if is_opaque(body):
                return Prompt(affinity=await examine(partial(digest, body.get("image_data"))))
            asking: Callable[[], Awaitable[Prompt]] = ask_for_chat
            if route in (TEXT, SGLANG_GENERATE, VLLM_GENERATE):
                if not isinstance(given := plain_prompt(route, body), str):
                    return Prompt(tokens=given, complete=True)
                asking = partial(self._asker.text, ask, given, body, engine)
            elif route not in CONVERSATIONS:
                return Prompt()
            shape = await examine(partial(shape_of, route, body, engine))
            try:
                return await self._read(route, body, asking, engine, Origin(tenant, shape, True))
            except StoppedError:  # asking an engine would only hold up that one instead
                return Prompt(affinity=await examine(partial(affinity_of, body)), failed=True)
        except MALFORMED:
            return Prompt()

    def confirm(self, prompt: Prompt, prompt_tokens: int | None) -> bool:
        """Whether the engine ran this prompt, going by the length that its `usage` gives.

        Only then is its count of cached tokens about the tokens that were placed.
        """
        if not prompt.complete or prompt_tokens is None:
            return False
        agrees = prompt_tokens == len(prompt.tokens)
        if not agrees and (origin := prompt._origin):
            difference = f"{len(prompt.tokens)} tokens were placed and {prompt_tokens} were run"
            if origin.local:
                self._distrust(origin, difference)
            else:
                self._note_misled(origin, difference)
        return agrees

    async def close(self) -> None:
        """Stop a check that runs in the background."""
        if self._sampling:
            self._sampling.cancel()
            await asyncio.wait([self._sampling])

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
        if tokens is None or record.trust is not _Trust.PROVEN:
            theirs = await asking()
            if tokens is not None:
                self._compare(origin, tokens, theirs)
            if tokens is None or not theirs.failed:
                affinity = theirs.affinity or (affinity_of(body) if record.misled else None)
                return replace(theirs, affinity=affinity, _origin=replace(origin, local=False))
        elif self._is_sample(record):
            self._sampling = asyncio.create_task(self._sample(origin, tokens, asking))
        return Prompt(tokens=tokens, complete=True, _origin=origin)

    async def _encode(
        self, route: str, body: Json, engine: str, tenant: str
    ) -> Sequence[int] | None:
        if not self._tokenizer:
            return None
        encode = partial(self._tokenizer.encode, route, body, engine=engine, tenant=tenant)
        try:
            async with asyncio.timeout(_PATIENCE_S):
                try:
                    return await self._quick.run(tenant, encode)
                except StoppedError:
                    return await self._slow.run(tenant, encode)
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
            log.warning(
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
