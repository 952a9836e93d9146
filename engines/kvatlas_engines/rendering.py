"""How an engine turns a request into a prompt, so that a router can find the same tokens.

A request in Anthropic's or the Responses format first becomes a *chat*, the body of a chat
completion. The chat's messages and tools then become the variables of the model's template.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from kvatlas_engines.requests import CHAT, Json


class TemplateTraits(Protocol):
    reads_parts: bool  # it loops over a message's content, so engines hand it a list of parts
    knows_developers: bool  # it names the role "developer"


class Rendered(NamedTuple):
    tokens: Sequence[int]
    media: Sequence[tuple[int, str]]  # the position and the engine's id of each item


class Renderer:
    """Methods raise ValueError, TypeError or LookupError where only the engine can tell."""

    # The routes whose own code runs when /tokenize is given their body.
    exactly_tokenized_routes: tuple[str, ...] = ()

    def chat_of(self, route: str, body: Json, system_first: bool) -> Json:
        """With `system_first`, the engine folds later system messages into others."""
        if route != CHAT:
            raise ValueError(f"kvatlas does not know how this engine reads {route}")
        return body

    def wants_system_first(self, render: Callable[[list[Json]], str | None]) -> bool:
        """Its own test of a template, which `render` runs on messages alone, or fails with None."""
        return False

    def template_variables(self, chat: Json, template: TemplateTraits) -> Json:
        given = {"messages": chat["messages"], "tools": chat.get("tools")}
        return (chat.get("chat_template_kwargs") or {}) | given | {"add_generation_prompt": True}

    def adds_special_tokens(self, body: Json, default: bool) -> bool:
        return default

    def tokenize_request(self, chat: Json) -> Json:
        """The body for /tokenize that gives this chat's tokens."""
        return {n: chat[n] for n in ("messages", "tools", "chat_template_kwargs") if n in chat}

    def render_request(self, route: str, body: Json) -> tuple[str, Json] | None:
        """The path and body of a route that renders a request exactly, if it may have one."""
        return None

    def read_rendered(self, reply: Json) -> Rendered:
        raise ValueError("this engine has no render route")
