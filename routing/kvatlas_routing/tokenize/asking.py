"""Asking an engine for a prompt's tokens, in the way that is exact for it."""

from array import array
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from cachetools import TTLCache

from kvatlas_engines.chats import system_twice
from kvatlas_engines.rendering import Renderer
from kvatlas_engines.requests import CHAT, COUNT_TOKENS, Json
from kvatlas_routing.tokenize.contents import affinity_of, has_later_system, media_of, opening_of
from kvatlas_routing.tokenize.prompt import MALFORMED, Prompt

# Posts a JSON body to a path of one of the pool's engines. It returns the status and the parsed
# reply, or 0 and None if no engine answers. It sets the body's `model` itself.
Ask = Callable[[str, Json], Awaitable[tuple[int, Any]]]
# Runs work on the request's body, off the event loop if that is large.
Examine = Callable[[Callable[[], Any]], Awaitable[Any]]

_LOOK_AGAIN_S = 60.0
_NO_SUCH_ROUTE = (403, 404, 405)  # an engine may answer 403 for a route that is switched off


class _ChatPlan(NamedTuple):
    """How to get a chat's tokens from /tokenize."""

    request: Json | None  # None if we cannot tell which chat the engine makes of the body
    complete: bool  # or else the request holds only the messages before the first media
    affinity: str | None


class EngineTokenizer:
    """For one pool. It remembers what its engines have shown of their routes and templates."""

    def __init__(self) -> None:
        self._absent_routes: TTLCache[str, bool] = TTLCache(64, _LOOK_AGAIN_S)
        self._system_first: TTLCache[Renderer, bool] = TTLCache(64, _LOOK_AGAIN_S)

    async def text(self, ask: Ask, text: str, body: Json, renderer: Renderer) -> Prompt:
        request = {"prompt": text, "add_special_tokens": renderer.adds_special_tokens(body, True)}
        tokens = _tokens_of(*await ask("/tokenize", request))
        return Prompt(tokens=tokens or (), complete=bool(tokens), failed=tokens is None)

    async def chat(
        self, ask: Ask, route: str, body: Json, renderer: Renderer, examine: Examine
    ) -> Prompt:
        """From a render route if the engine has one, and else from /tokenize."""
        answers = True
        if route not in self._absent_routes and (render := renderer.render_request(route, body)):
            status, reply = await ask(*render)
            if status == 200 and (prompt := _rendered(reply, renderer)):
                return prompt
            if status in _NO_SUCH_ROUTE:
                self._absent_routes[route] = True
            answers = status != 0
        matters = answers and route != CHAT and await examine(lambda: has_later_system(body))
        system_first = matters and await self._wants_system_first(ask, renderer)
        plan: _ChatPlan = await examine(lambda: _plan_chat(route, body, renderer, system_first))
        tokens = None
        if answers and plan.request:
            tokens = _tokens_of(*await ask("/tokenize", plan.request))
        if tokens and plan.complete:
            exact = route in renderer.exactly_tokenized_routes
            return Prompt(tokens=tokens, complete=True, exact=exact)
        return Prompt(tokens=tokens or (), affinity=plan.affinity, failed=tokens is None)

    async def _wants_system_first(self, ask: Ask, renderer: Renderer) -> bool:
        """It does if it refuses a later system message in a chat, or counts it otherwise there."""
        if (known := self._system_first.get(renderer)) is not None:
            return known
        first, *rest = chat = system_twice("Be kind.")
        status, reply = await ask("/tokenize", {"messages": chat})
        if not (tokens := _tokens_of(status, reply)):
            system_first = True
        else:
            status, reply = await ask(COUNT_TOKENS, {"system": first["content"], "messages": rest})
            system_first = isinstance(reply, dict) and reply.get("input_tokens") != len(tokens)
        if status in (200, 400, *_NO_SUCH_ROUTE):  # any other says nothing of the template
            self._system_first[renderer] = system_first
        return system_first


def _plan_chat(route: str, body: Json, renderer: Renderer, system_first: bool) -> _ChatPlan:
    try:
        chat = renderer.chat_of(route, body, system_first)
    except MALFORMED:
        return _ChatPlan(None, False, affinity_of(body))
    has_media = any(media_of(chat["messages"]))
    request = renderer.tokenize_request(opening_of(chat) if has_media else chat)
    return _ChatPlan(request, not has_media, affinity_of(chat if has_media else body))


def _tokens_of(status: int, reply: Any) -> "array[int] | None":
    try:
        return array("I", reply["tokens"]) if status == 200 else None
    except MALFORMED:
        return None


def _rendered(reply: Any, renderer: Renderer) -> Prompt | None:
    try:
        tokens, media = renderer.read_rendered(reply)
        return Prompt(tokens=array("I", tokens), media=media, complete=True, exact=not media)
    except MALFORMED:
        return None
