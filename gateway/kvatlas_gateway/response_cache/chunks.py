"""Turning a completion's chunks into the whole, and back."""

from collections.abc import Iterable, Iterator

import msgspec

from kvatlas_engines.requests import Json

# Chunks repeat these strings whole. Any other string in a choice arrives in pieces.
_LABELS = {"role", "id", "type", "finish_reason", "stop_reason"}
_FINISHED = ("stop", "length", "tool_calls", "function_call")


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def is_finished(completion: bytes) -> bool:
    """False if the engine gave up on any choice, which it does under status 200."""
    choices = _object(completion).get("choices")
    if not choices or not isinstance(choices, list):
        return False
    return all(isinstance(c, dict) and c.get("finish_reason") in _FINISHED for c in choices)


def assemble(chunks: Iterable[bytes]) -> bytes:
    """The completion that a stream spells out, or nothing if its chunks do not fit together."""
    whole: Json = {}
    choices: list[Json] = []
    try:
        for chunk in map(msgspec.json.decode, chunks):
            _merge_by_index(choices, chunk.pop("choices", ()))
            whole |= {n: value for n, value in chunk.items() if value is not None}
        for choice in choices:
            if "delta" in choice:
                whole["object"] = "chat.completion"
                choice["message"] = {"role": "assistant", "content": None} | choice.pop("delta")
                for call in choice["message"].get("tool_calls") or ():
                    del call["index"]
        choices.sort(key=lambda choice: choice["index"])
    except (ValueError, TypeError, KeyError, AttributeError):
        return b""
    return msgspec.json.encode(whole | {"choices": choices})


def replay(completion: bytes, *, show_usage: bool) -> bytes:
    """A finished completion as the events of a stream, up to but without its end."""
    return b"".join(event(msgspec.json.encode(c)) for c in _chunks(completion, show_usage))


def spoken_text(completion: bytes) -> str:
    """What the choices of a finished chat completion say."""
    messages = (choice.get("message") or {} for choice in _object(completion)["choices"])
    return "\n".join(str(message.get("content") or "") for message in messages)


def _chunks(completion: bytes, show_usage: bool) -> Iterator[Json]:
    envelope = _object(completion)
    choices, usage = envelope.pop("choices"), envelope.pop("usage", None)
    for choice in choices:
        ending = {"index": choice.get("index", 0), "finish_reason": choice["finish_reason"]}
        if "message" in choice:
            envelope["object"] = "chat.completion.chunk"
            delta = choice["delta"] = choice.pop("message")
            for index, call in enumerate(delta.get("tool_calls") or ()):
                call["index"] = index
            ending["delta"] = {}
        else:
            ending["text"] = ""
        yield envelope | {"choices": [choice | {"finish_reason": None}]}
        yield envelope | {"choices": [ending]}
    if show_usage and usage:
        yield envelope | {"choices": [], "usage": usage}


def _merge_by_index(merged: list[Json], parts: Iterable[Json]) -> None:
    for part in parts:
        if earlier := next((each for each in merged if each["index"] == part["index"]), None):
            _merge(earlier, part)
        else:
            merged.append(part)


def _merge(merged: Json, part: Json) -> None:
    for name, value in part.items():
        if merged.get(name) is None:
            merged[name] = value
        elif value is None:
            continue
        elif name == "tool_calls":
            _merge_by_index(merged[name], value)
        elif isinstance(value, dict):
            _merge(merged[name], value)
        elif isinstance(value, str | list) and name not in _LABELS:
            merged[name] += value
        else:
            merged[name] = value or merged[name]


def _object(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=Json)
    except ValueError:
        return {}
