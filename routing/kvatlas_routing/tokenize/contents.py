"""What can be told of a prompt from its request alone, whichever route that came by."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from kvatlas_engines.requests import Json
from kvatlas_routing.apis import APIS
from kvatlas_routing.request import digest

_AFFINITY_CHARACTERS = 65_536  # of each text, so that a long one costs no more
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")
_MEDIA_TYPE = re.compile("image|video|audio|file|document|None")  # a part may have no type
# With one of these, the engine runs other tokens than the request spells out.
_OPAQUE_FIELDS = (
    "prompt_embeds",
    "input_embeds",
    "previous_response_id",
    "previous_input_messages",
    "session_params",
    "image_data",
    "video_data",
    "audio_data",
    "features",
    "content_parts",
)


def is_opaque(body: Json) -> bool:
    return body.get("truncate_prompt_tokens") is not None or any(map(body.get, _OPAQUE_FIELDS))


def is_conversation(route: str) -> bool:
    return route in APIS and APIS[route].is_conversation


def has_later_system(body: Json) -> bool:
    """Whether a system or developer message may come after another message."""
    turns = body.get("messages") or body.get("input")
    if not isinstance(turns, list):
        return False
    return any(turn.get("role") in ("system", "developer") for turn in turns)


def plain_prompt(route: str, body: Json) -> str | list[int]:
    """The text or the ids of a route without a template. Of a batch, the first."""
    fields = APIS[route].prompt_fields
    prompt = next(filter(None, map(body.get, fields)), None) or body[fields[-1]]
    if isinstance(prompt, list) and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and isinstance(prompt[0], int)):
        return prompt
    raise TypeError("the prompt is neither text nor token ids")


def media_of(messages: list[Json]) -> Iterator[Any]:
    for message in messages:
        if isinstance(content := message.get("content"), list):
            for part in content:
                if isinstance(part, dict) and (
                    part.get("type") not in _TEXT_PARTS or "uuid" in part
                ):
                    yield part


def opening_of(chat: Json) -> Json:
    """The chat before its first media. Keys from there on depend on the engine's own ids."""
    opening = takewhile(lambda message: not any(media_of([message])), chat["messages"])
    messages = [*opening, {"role": "user", "content": ""}]
    return {n: v for n, v in chat.items() if n != "continue_final_message"} | {"messages": messages}


def affinity_of(body: Json) -> str | None:
    """A digest of the first picture, whatever is asked about it, or of how a conversation opens."""
    turns = body.get("messages") or body.get("input")
    if not isinstance(turns, list):
        return None
    first = next((turn for turn in turns if turn.get("role") == "user"), None)
    if first is None:
        return None
    # Callers move `cache_control` from turn to turn, so only the words count.
    opening = [_words(turn.get("content")) for turn in turns[: turns.index(first) + 1]]
    # Unlike a chat's, the turns of other APIs also have parts for tool calls and reasoning.
    pictures = (part for part in media_of(turns) if _MEDIA_TYPE.search(str(part.get("type"))))
    return affinity_for(next(pictures, opening))


def _words(content: Any) -> Any:
    texts = [part.get("text") for part in content] if isinstance(content, list) else [content]
    return [text[:_AFFINITY_CHARACTERS] for text in texts if isinstance(text, str)]


def affinity_for(value: object) -> str | None:
    return digest(value)[:16].hex() if value else None
