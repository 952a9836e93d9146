"""Asking an engine for a prompt's tokens, in the way that is exact for it."""

import time
from array import array
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from kvatlas.text._prompt import MALFORMED, SGLANG, Json, Prompt
from kvatlas.text._requests import adds_special_tokens, affinity_of, as_chat, media_of, opening_of

# Posts a JSON body to a path of one of the pool's engines. It returns the status and the parsed
# reply, or 0 and None if no engine answers. It sets the body's `model` itself.
Ask = Callable[[str, Json], Awaitable[tuple[int, Any]]]

_LOOK_AGAIN_S = 60.0
# The fields that vLLM's /tokenize shares with its chat route.
_VLLM_FIELDS = (
    "messages",
    "tools",
    "add_generation_prompt",
    "add_special_tokens",
    "continue_final_message",
    "chat_template",
    "documents",
    "reasoning_effort",
    "response_format",
    "media_io_kwargs",
    "mm_processor_kwargs",
)
# SGLang's /tokenize runs the chat route's code, but these would change or fail that.
_NOT_FOR_SGLANG = (
    "add_generation_prompt",
    "add_special_tokens",
    "prompt",
    "stream",
    "stream_options",
)


class ChatPlan(NamedTuple):
    """How to get a chat's tokens from /tokenize."""

    request: Json | None  # None if we cannot tell which chat the engine makes of the body
    complete: bool  # or else the request holds only the messages before the first media
    affinity: str | None


class Asker:
    """Remembers which render routes a pool's engines lack."""

    def __init__(self) -> None:
        self._absent_until: dict[str, float] = {}

    async def text(self, ask: Ask, text: str, body: Json, engine: str) -> Prompt:
        request = {"prompt": text, "add_special_tokens": adds_special_tokens(body, engine, True)}
        tokens = await _tokenize(ask, request)
        return Prompt(tokens=tokens or (), complete=bool(tokens), failed=tokens is None)

    async def chat(self, ask: Ask, route: str, body: Json, plan: ChatPlan, engine: str) -> Prompt:
        answers = True
        if engine != SGLANG and time.monotonic() >= self._absent_until.get(route, 0):
            status, reply = await ask(f"{route}/render", body | {"mm_payload": "none"})
            if status == 200 and (prompt := _rendered(reply)):
                return prompt
            if status in (403, 404, 405):  # vLLM answers 403 without --enable-scale-out
                self._absent_until[route] = time.monotonic() + _LOOK_AGAIN_S
            answers = status != 0
        if plan.request is None:
            return Prompt(affinity=plan.affinity)
        tokens = await _tokenize(ask, plan.request) if answers else None
        if tokens and plan.complete:
            return Prompt(tokens=tokens, complete=True)
        return Prompt(tokens=tokens or (), affinity=plan.affinity, failed=tokens is None)


def plan_chat(route: str, body: Json, engine: str) -> ChatPlan:
    try:
        chat = as_chat(route, body, engine)
    except MALFORMED:
        return ChatPlan(None, False, affinity_of(body))
    has_media = any(media_of(chat["messages"]))
    request = _tokenize_request(opening_of(chat) if has_media else chat, engine)
    return ChatPlan(request, not has_media, affinity_of(chat))


def vllm_template_variables(chat: Json) -> Json:
    """vLLM's chat route hands these to the template, which /tokenize does only if told to."""
    given: Json = chat.get("chat_template_kwargs") or {}
    implied = {n: chat[n] for n in ("documents", "reasoning_effort") if chat.get(n) is not None}
    if "reasoning_effort" in implied and "enable_thinking" not in given:
        implied["enable_thinking"] = implied["reasoning_effort"] != "none"
    return given | implied


def _tokenize_request(chat: Json, engine: str) -> Json:
    if engine == SGLANG:
        return {name: value for name, value in chat.items() if name not in _NOT_FOR_SGLANG}
    request = {name: chat[name] for name in _VLLM_FIELDS if name in chat}
    request["messages"] = [_with_reasoning_renamed(message) for message in chat["messages"]]
    if variables := vllm_template_variables(chat):
        request["chat_template_kwargs"] = variables
    return request


def _with_reasoning_renamed(message: Json) -> Json:
    """As vLLM's chat route does, and its /tokenize does not."""
    if message.get("reasoning_content") is None or message.get("reasoning") is not None:
        return message
    return message | {"reasoning": message["reasoning_content"]}


async def _tokenize(ask: Ask, request: Json) -> "array[int] | None":
    status, reply = await ask("/tokenize", request)
    try:
        return array("I", reply["tokens"]) if status == 200 else None
    except MALFORMED:
        return None


def _rendered(reply: Any) -> Prompt | None:
    try:
        features = reply.get("features") or {}
        media = [
            (int(place["offset"]), str(media_id))
            for kind, ids in features.get("mm_hashes", {}).items()
            for media_id, place in zip(ids, features["mm_placeholders"][kind], strict=True)
        ]
        return Prompt(tokens=array("I", reply["token_ids"]), media=sorted(media), complete=True)
    except MALFORMED:
        return None
