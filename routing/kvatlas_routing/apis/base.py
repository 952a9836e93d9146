"""What sets one API apart from another. The defaults are OpenAI's."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from kvatlas_engines.chats import ATTRIBUTION
from kvatlas_engines.requests import Json
from kvatlas_routing.apis.cache_options import CacheOptions
from kvatlas_routing.apis.diagnostics import Diagnostics
from kvatlas_routing.bodies import parse_json
from kvatlas_routing.errors import ApiError


class Work(Enum):
    GENERATES = auto()  # placed by its prefix; it may span a prefill and a decode node
    RUNS_ONCE = auto()  # runs the model, but reuses no prefix, so it is placed by load
    COUNTS = auto()  # runs no model, so it is never queued and says nothing of its node's health


class PromptSections(NamedTuple):
    """The parts of a prompt that a miss can name."""

    system: object
    tools: list[Any]
    messages: list[Any]
    first_message: int = 0  # its position in the caller's list


@dataclass(frozen=True, kw_only=True)
class Api:
    path: str
    work: Work
    operation: str = ""  # OpenTelemetry's name for it, if there is one
    required: tuple[str, ...] = ()  # fields; without `model`, a request is for the only pool

    # Its prompt is a conversation, or else text or token ids in the first of these fields.
    is_conversation: bool = False
    prompt_fields: tuple[str, ...] = ()
    length_field: str = "max_tokens"  # a dot leads into an object

    is_universal: bool = False  # every engine has it, so 404 means that a node has lost its model
    is_cacheable: bool = False  # the response cache can replay it, both whole and as a stream
    stores_responses: bool = False  # on the engine, under an id that a later request may name

    can_stream: bool = False
    usage_on_request: bool = False  # a stream has no usage unless the request asks for it
    # If its events name their `type`: those that may come before prefill is over, those that end
    # a stream, and the one among the latter that says that the engine failed.
    opening_events: tuple[str, ...] = ()
    last_events: tuple[str, ...] = ()
    failure_event: str | None = None

    def decode(self, content: bytes, content_type: str) -> Json:
        return parse_json(content)

    def clean(self, body: Json) -> Json:
        """Take out what would only keep the prompt from being cached."""
        return body

    def conversation(self, body: Json) -> PromptSections | None:
        return None

    def take_cache_options(self, body: Json) -> tuple[Json, CacheOptions]:
        """The body as an engine is to get it, and what it asked of the cache."""
        return body, CacheOptions()

    def drop_output(self, reply: Json) -> bool:
        """Hide the one token of a warming request. False for an event that holds nothing else."""
        return True

    def add_diagnostics(self, reply: Json, turn: str, found: Diagnostics | None) -> None:
        """To a whole reply, or to an event that opens or ends a stream. A first turn has none."""

    def encode(self, body: Json, headers: dict[str, str]) -> bytes:
        """It may add to the `headers` for the engine."""
        return msgspec.json.encode(body)

    def error_body(self, error: ApiError) -> bytes:
        return msgspec.json.encode({"error": error.fields})

    def error_event(self, error: ApiError) -> bytes:
        """As the last event of a stream."""
        return b"data: %b\n\n" % self.error_body(error)


def conversation_of(instructions: object, tools: object, messages: object) -> PromptSections:
    """The system text includes the system messages with which `messages` opens."""
    listed = messages if isinstance(messages, list) else [messages]
    system = [instructions] if instructions else []
    first = 0
    while first < len(listed) and isinstance(message := listed[first], dict):
        if message.get("role") not in ("system", "developer"):
            break
        system.append(message.get("content"))
        first += 1
    return PromptSections(
        system[0] if len(system) == 1 else system,
        tools if isinstance(tools, list) else [],
        listed[first:],
        first,
    )


def without_attribution(content: object) -> object:
    """Claude Code's first system block changes with each conversation, or even each request.

    Nothing after it could be reused. Some engines drop it by themselves, and we drop it for all.
    """
    if isinstance(content, str):
        # A proxy may have joined the blocks, so only that block's own line goes.
        return content.partition("\n")[2] if content.startswith(ATTRIBUTION) else content
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        if not (isinstance(part, dict) and str(part.get("text")).startswith(ATTRIBUTION)):
            parts.append(part)
        elif rest := without_attribution(part["text"]):
            parts.append(part | {"text": rest})
    return parts
