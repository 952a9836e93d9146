"""Rows of request bodies: bare, in an OpenAI or Anthropic batch, or in aiperf's Mooncake rows."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from kvatlas import InvalidRequestError
from kvatlas.text import Tokenizer
from kvatlas_core.keys import GRAIN, chain_keys, pack_tokens, root_seed
from kvatlas_sim.readers.conversations import with_conversations
from kvatlas_sim.readers.reading import Reading
from kvatlas_sim.readers.rows import BadRowError, Count, Line, convert
from kvatlas_sim.readers.timestamps import timed
from kvatlas_sim.trace import USUAL_OUTPUT_TOKENS, Row, Trace

Json = dict[str, Any]

_CHAT, _MESSAGES = "/v1/chat/completions", "/v1/messages"
_ROUTES = {"messages": _CHAT, "prompt": "/v1/completions", "input": "/v1/responses"}
_WRAPPERS = ("body", "params", "payload")  # where OpenAI, Anthropic and aiperf put the body
_ANTHROPIC_PARTS = ("tool_use", "tool_result", "thinking")
_ONLY_NEW_MESSAGES = (
    "it has only its turn's new messages, without the earlier replies. What works is the whole "
    "conversation so far in `messages` or `payload`, or `input_length` with `hash_ids`"
)


class _Fields(msgspec.Struct):
    model: str | None = None
    cache_salt: str | None = None
    output_length: Count | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    session_id: int | str | None = None
    text_input: str | None = None
    # Two versions of aiperf's flag for rows that hold only their turn's new messages.
    message_mode: str | None = None
    assistant_responses: str | None = None


def request_of(row: object) -> tuple[str, Json] | None:
    """The API route and the body of the request in a row, or None if it holds none."""
    if not isinstance(row, dict):
        return None
    if isinstance(text := row.get("text_input"), str):
        return _CHAT, {"messages": [{"role": "user", "content": text}]}
    bodies = [row[name] for name in _WRAPPERS if isinstance(row.get(name), dict)]
    for body in [*bodies, row]:
        if route := next((_ROUTES[name] for name in _ROUTES if body.get(name) is not None), None):
            break
    if route == _CHAT and (row.get("url") == _MESSAGES or _is_anthropic(body)):
        return _MESSAGES, body
    return (route, body) if route else None


def read(lines: Iterator[Line], reading: Reading) -> Trace:
    reading.format = "request bodies"
    if not reading.tokenizer:
        cause = "expected an object with token ids; for text, give --tokenizer HUB_ID_OR_DIR"
        raise BadRowError(next(lines), cause)
    rows = timed(_requests(lines, Tokenizer(reading.tokenizer), reading), reading)
    return with_conversations(GRAIN, rows)


def _requests(
    lines: Iterator[Line], tokenizer: Tokenizer, reading: Reading
) -> Iterator[tuple[Line, Row]]:
    models: Counter[str | None] = Counter()
    failures: list[BadRowError] = []
    sessions: dict[str, int] = {}
    for line in lines:
        if not (request := request_of(line.row)):
            cause = "expected a request with `messages`, `prompt`, `input` or `text_input`"
            raise BadRowError(line, f"{cause}, as in the first row")
        route, body = request
        fields = convert(line._replace(row=line.row | body), _Fields)
        session = None if fields.session_id in (None, "") else str(fields.session_id)
        is_delta = fields.message_mode == "delta" or fields.assistant_responses == "live"
        if session in sessions and fields.text_input is not None:
            is_delta = True  # aiperf appends this text to the session's earlier turns and replies
        if is_delta:
            raise BadRowError(line, _ONLY_NEW_MESSAGES)
        if reading.model and fields.model not in (None, reading.model):
            continue
        try:
            ids = tokenizer.encode(route, body)
            keys = chain_keys(pack_tokens(ids), root_seed(fields.model, fields.cache_salt))
        except (InvalidRequestError, ValueError) as error:
            failures.append(BadRowError(line, error))
            continue
        models[fields.model] += 1
        conversation = None if session is None else sessions.setdefault(session, len(sessions))
        yield line, Row(0, keys, len(ids), _output_tokens(fields), conversation)
    if len(failures) > models.total():
        raise failures[0]
    if failures:
        reading.notes.append(f"Left out {len(failures):,} requests, such as {failures[0]}.")
    if len(named := [model for model in models if model]) > 1:
        reading.notes.append(f"{len(named)} models share the fleet here; --model takes only one.")
    elif named:
        reading.model = named[0]


def _output_tokens(fields: _Fields) -> int:
    """Replies are usually far shorter than `max_tokens`, so it only caps the default length."""
    if fields.output_length is not None:
        return fields.output_length
    limits = fields.max_tokens, fields.max_completion_tokens, fields.max_output_tokens
    return min(filter(None, (*limits, USUAL_OUTPUT_TOKENS)))


def _is_anthropic(body: Json) -> bool:
    parts = [
        part for message in _objects(body["messages"]) for part in _objects(message.get("content"))
    ]
    return (
        "system" in body
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(part.get("type") in _ANTHROPIC_PARTS for part in parts)
    )


def _objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
