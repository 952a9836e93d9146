"""Two routers, one that asks kvatlas and one that takes turns, and the callers that use them."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import aiohttp
import msgspec

from kvatlas import AsyncClient, KvatlasError
from kvatlas_sim.demo.traffic import Conversation

WAIT_S = 10  # in the pool's queue


class Call(NamedTuple):
    session: str
    prompt: list[int]
    reply_tokens: int
    started: float  # Before the router has chosen, so that choosing counts as waiting.


class CallResult(NamedTuple):
    endpoint: str
    prompt_tokens: int
    cached_tokens: int  # The engine's own count.
    first_token_s: float
    reply: list[int]


class DemoRouter(Protocol):
    async def send(self, call: Call) -> CallResult: ...


class CacheAwareRouter:
    def __init__(
        self,
        http: aiohttp.ClientSession,
        atlas: AsyncClient,
        model: str,
        tenant: str,
        priority: int = 0,
    ) -> None:
        self._http = http
        self._atlas = atlas
        self._model, self._tenant, self._priority = model, tenant, priority

    async def send(self, call: Call) -> CallResult:
        async with self._atlas.place(
            self._model,
            call.prompt,
            session=call.session,
            stream=True,
            wait_s=WAIT_S,
            tenant=self._tenant,
            priority=self._priority,
        ) as placement:
            outcome = await _complete(self._http, placement.endpoint, call, placement.first_token)
            placement.finish(cached_tokens=outcome.cached_tokens)
            return outcome


class RoundRobinRouter:
    def __init__(self, http: aiohttp.ClientSession, endpoints: list[str]) -> None:
        self._http = http
        self._endpoints = itertools.cycle(endpoints)

    async def send(self, call: Call) -> CallResult:
        return await _complete(self._http, next(self._endpoints), call, lambda: None)


async def play(
    conversations: Iterable[Conversation],
    router: DemoRouter,
    record: Callable[[CallResult], None],
    *,
    tolerant: bool = False,
) -> None:
    """Start each conversation on time. If `tolerant`, one that is refused just ends."""

    async def converse(conversation: Conversation) -> None:
        history: list[int] = []
        for turn in conversation.turns:
            await asyncio.sleep(turn.pause_s)
            prompt = history + turn.tokens
            call = Call(conversation.session, prompt, turn.reply_tokens, time.perf_counter())
            try:
                outcome = await router.send(call)
            except KvatlasError:
                if tolerant:
                    return
                raise
            record(outcome)
            history = prompt + outcome.reply

    async with asyncio.TaskGroup() as callers:
        for conversation in conversations:
            await asyncio.sleep(conversation.gap_s)
            callers.create_task(converse(conversation))


async def _complete(
    http: aiohttp.ClientSession, endpoint: str, call: Call, on_first_token: Callable[[], object]
) -> CallResult:
    body = {
        "prompt": call.prompt,
        "max_tokens": call.reply_tokens,
        "ignore_eos": True,
        "temperature": 0,  # So that both routers see the same replies, and so the same prompts.
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    reply: list[int] = []
    async with http.post(f"{endpoint}/v1/completions", json=body, raise_for_status=True) as stream:
        async for line in stream.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = msgspec.json.decode(line.removeprefix(b"data: "))
            if not reply:
                first_token_s = time.perf_counter() - call.started
                on_first_token()
            for choice in chunk["choices"]:
                reply += choice["token_ids"]
    cached_tokens = chunk["usage"]["prompt_tokens_details"]["cached_tokens"]
    return CallResult(endpoint, len(call.prompt), cached_tokens, first_token_s, reply)
