"""Reads trace files. Each format has a module here, and the first row tells which one applies."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from kvatlas import SetupError
from kvatlas_sim.readers import aiperf, bailian, bodies, coding_agents, mooncake, recording, tokens
from kvatlas_sim.readers.reading import Reading, TimeUnit
from kvatlas_sim.readers.rows import LACKS_PREFIXES, WHAT_WORKS, BadRowError, Line, drain, json_rows
from kvatlas_sim.trace import USUAL_OUTPUT_TOKENS, Trace

__all__ = ["Reading", "TimeUnit", "read", "read_trace"]

Reader = Callable[[Iterator[Line], Reading], Trace]


def read_trace(path: Path, block_size: int | None = None, seed: int = 0) -> Trace:
    return read(path, Reading(block_size=block_size, seed=seed))


def read(path: Path, reading: Reading) -> Trace:
    """Takes the user's options from `reading`, and writes the detected format and notes to it."""
    try:
        lines = json_rows(path, recording.is_unfinished, reading.notes)
        first = next(lines, None)
        trace = _reader_for(first)(chain([first], lines), reading) if first else None
    except BadRowError as error:
        raise SetupError(f"{path}, {error}") from None
    if not trace or not trace.jobs:
        raise SetupError(f"{path} holds no requests")
    return trace


def _reader_for(first: Line) -> Reader:
    fields = _fields(first)
    if recording.MARK in fields:
        return recording.read
    if _nested(first):
        return _read_nested
    if "requests" in fields:
        return coding_agents.read
    if "hash_ids" in fields:
        return bailian.read if "chat_id" in fields else _mooncake_or_aiperf
    if tokens.ids_of(first.row) is not None:
        return tokens.read
    if bodies.request_of(first.row):
        return bodies.read
    if "input_length" in fields:
        return _mooncake_or_aiperf
    cause = "expected an object with `hash_ids`, `requests`, `tokens` or `messages`"
    raise BadRowError(first, f"{cause}. {WHAT_WORKS}")


def _fields(line: Line) -> dict[str, Any]:
    """The row's fields, without those that are null."""
    row = line.row if isinstance(line.row, dict) else {}
    return {name: value for name, value in row.items() if value is not None}


def _nested(line: Line) -> list[Line]:
    """The requests that a row lists, each as a row that inherits the outer row's other fields.

    Empty if the row lists none, or if it is a coding agent's conversation.
    """
    outer = _fields(line)
    requests = outer.pop("requests", None) or outer.pop("payloads", None)
    if not isinstance(requests, list):
        return []
    first = requests[0]
    if isinstance(first, dict) and first.keys() & {"t", "in"} and not bodies.request_of(first):
        return []
    return [
        Line(f"{line.place}, request {number}", outer | row if isinstance(row, dict) else row)
        for number, row in enumerate(requests, 1)
    ]


def _read_nested(lines: Iterator[Line], reading: Reading) -> Trace:
    requests = (
        request
        for line in lines
        if _fields(line).get("requests") != []
        for request in _nested(line) or [line]
    )
    first = next(requests)
    return _reader_for(first)(chain([first], requests), reading)


def _mooncake_or_aiperf(lines: Iterator[Line], reading: Reading) -> Trace:
    """aiperf extends Mooncake's format with sessions, and any row may be the first to have one."""
    rows = [line._replace(row=_fields(line) or line.row) for line in lines]
    sessions: Counter[str] = Counter()
    has_ids, without_output = False, 0
    for line in rows:
        fields = _fields(line)
        if "input_length" not in fields and bodies.request_of(fields):
            cause = "this row has text, but the first has `input_length`; use one kind in a file"
            raise BadRowError(line, cause)
        if "session_id" in fields:
            sessions[str(fields["session_id"])] += 1
        has_ids |= "hash_ids" in fields
        without_output += "output_length" not in fields
    # A session's turns share a prefix even without ids.
    if not has_ids and max(sessions.values(), default=0) < 2:
        raise BadRowError(rows[0], f"the row has no `hash_ids`. {LACKS_PREFIXES} {WHAT_WORKS}")
    if without_output:
        assumed = f"are given replies of {USUAL_OUTPUT_TOKENS} tokens"
        reading.notes.append(f"Rows without `output_length` ({without_output:,}) {assumed}.")
    return (aiperf.read if sessions else mooncake.read)(drain(rows), reading)
