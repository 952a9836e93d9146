"""Splits an engine's stream into server-sent events, and tells what each one means."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from kvatlas_routing.apis import Api
from kvatlas_routing.errors import ApiError
from kvatlas_routing.usage import Usage, read_usage

DONE = b"data: [DONE]\n\n"

# Nearly all chunks of a completion have none of these, and can be passed on unread.
_NOTABLE = re.compile(rb'"(?:usage"(?!:null)|meta_info"|error"|abort")')
_ERROR_STATUSES = {"invalid_request_error": 400, "BadRequestError": 400, "overloaded_error": 529}


class Meaning(Enum):
    KEEP_ALIVE = auto()
    OPENING = auto()  # it may come before prefill is over
    CONTENT = auto()
    USAGE = auto()  # the counts, in an event of their own
    LAST = auto()
    LAST_OF_FAILURE = auto()
    ERROR = auto()


class SseEvent(NamedTuple):
    meaning: Meaning
    text: bytes  # as it is passed on
    data: bytes = b""
    usage: Usage | None = None


class _Fields(msgspec.Struct):
    type: Any = None
    object: Any = None
    error: Any = None
    choices: Any = None


_DECODER = msgspec.json.Decoder(_Fields)
_PLAIN = _Fields()


class SseReader:
    """Takes a stream in whatever pieces it arrives."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._has_named_events = bool(api.last_events)
        self._rest = b""

    def is_plain_content(self, received: bytes) -> bool:
        """A quick test for whole events that only carry content, and need no `feed`."""
        return (
            not (self._has_named_events or self._rest)
            and received[-3:] == b"}\n\n"
            and not _NOTABLE.search(received)
            and received.find(b"[DONE]") < 0
        )

    def feed(self, received: bytes) -> Iterator[SseEvent]:
        """The events that these bytes complete."""
        *events, self._rest = (self._rest + received).replace(b"\r\n", b"\n").split(b"\n\n")
        return map(self._read, events)

    def _read(self, text: bytes) -> SseEvent:
        data = b"\n".join(line[5:] for line in text.split(b"\n") if line.startswith(b"data:"))
        has_usage = b'"usage"' in data or b'"meta_info"' in data
        has_usage = has_usage and (self._has_named_events or b'"usage":null' not in data)
        worth_parsing = self._has_named_events or has_usage or b'"error"' in data
        usage = read_usage(data) if has_usage else None
        meaning = self._meaning(data, _parse(data) if worth_parsing else _PLAIN, usage)
        return SseEvent(meaning, text + b"\n\n", data, usage)

    def _meaning(self, data: bytes, fields: _Fields, usage: Usage | None) -> Meaning:
        if not data or fields.type == "ping":
            return Meaning.KEEP_ALIVE
        if fields.error or "error" in (fields.type, fields.object):
            return Meaning.ERROR
        if fields.type in self._api.last_events or data.strip() == b"[DONE]":
            failed = fields.type and fields.type == self._api.failure_event
            return Meaning.LAST_OF_FAILURE if failed else Meaning.LAST
        if fields.type in self._api.opening_events:
            return Meaning.OPENING
        only_usage = self._api.usage_on_request and usage and usage.prompt_tokens
        return Meaning.USAGE if only_usage and not fields.choices else Meaning.CONTENT


def error_of(event: SseEvent) -> ApiError:
    error = ApiError.from_engine(500, event.data)
    if (code := error.fields["code"]) in range(400, 600):
        error.status = int(code)
    else:
        error.status = _ERROR_STATUSES.get(str(error.fields["type"]), 500)
    return error


def _parse(data: bytes) -> _Fields:
    try:
        return _DECODER.decode(data)
    except ValueError:
        return _PLAIN
