"""An engine's counts of tokens, wherever its API puts them."""

from typing import Annotated, NamedTuple

import msgspec

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class Usage(NamedTuple):
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


class _Details(msgspec.Struct):
    cached_tokens: _Count | None = None


class _Counts(msgspec.Struct):
    # Completions, and /generate.
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    cached_tokens: _Count | None = None
    # Responses and messages. In the latter, `input_tokens` leaves out the two last.
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None


class _Inner(msgspec.Struct):
    usage: _Counts | None = None


class _Reply(msgspec.Struct):
    usage: _Counts | None = None
    meta_info: _Counts | None = None
    message: _Inner | None = None
    response: _Inner | None = None


_REPLY = msgspec.json.Decoder(_Reply)


def read_usage(content: bytes) -> Usage:
    """Of a whole response, or of one event's data."""
    try:
        reply = _REPLY.decode(content)
    except (ValueError, RecursionError):
        return Usage()
    if not (counts := (reply.message or reply.response or reply).usage or reply.meta_info):
        return Usage()
    prompt, cached = counts.prompt_tokens, counts.cache_read_input_tokens
    if prompt is None and counts.input_tokens is not None:
        prompt = counts.input_tokens + (cached or 0) + (counts.cache_creation_input_tokens or 0)
    if cached is None:
        cached = (
            counts.prompt_tokens_details or counts.input_tokens_details or counts
        ).cached_tokens
    return Usage(prompt, cached, counts.completion_tokens or counts.output_tokens)
