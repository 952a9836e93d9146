"""Coding-agent traces. Each row is a conversation, with its own clock and its own block ids."""

import random
from collections.abc import Iterator
from itertools import chain
from typing import Annotated

import msgspec

from kvatlas_core.keys import stable_hash
from kvatlas_sim.readers.blocks import chained, whole_blocks
from kvatlas_sim.readers.reading import Reading, TimeUnit
from kvatlas_sim.readers.rows import BadRowError, Count, Line, Time, convert
from kvatlas_sim.trace import Row, Trace, build_trace

_STAGGER_S = 3600.0  # each conversation starts at a random time within this period
_ROUNDING = 1e-6  # times that differ by less than this are equal


class _Turn(msgspec.Struct, rename={"tokens": "in"}):
    """A request, or a subagent if it has `requests` of its own."""

    t: Time
    tokens: Count | None = None
    out: Count | None = None
    think_time: Time | None = None
    hash_ids: list[int] | None = None
    requests: "list[_Turn] | None" = None


class _Conversation(msgspec.Struct):
    requests: list[_Turn]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=2**20)] = 64
    hash_id_scope: str | None = None  # "global" if conversations share ids, else "local"


def read(lines: Iterator[Line], reading: Reading) -> Trace:
    reading.format = "coding agents"
    first = next(lines)
    block_size = convert(first, _Conversation).block_size
    return build_trace(block_size, _requests(chain([first], lines), block_size, reading))


def _requests(lines: Iterator[Line], block_size: int, reading: Reading) -> Iterator[Row]:
    rng, unit_s = random.Random(reading.seed), reading.seconds_per_unit([], TimeUnit.S)
    without_ids = 0
    for count, line in enumerate(lines):
        conversation = convert(line, _Conversation)
        if conversation.block_size != block_size:
            cause = f"block_size is {conversation.block_size}, after {block_size} on earlier lines"
            raise BadRowError(line, cause)
        if conversation.hash_id_scope not in (None, "local", "global"):
            cause = f"hash_id_scope is {conversation.hash_id_scope!r:.40}, not 'local' or 'global'"
            raise BadRowError(line, cause)
        scope = 0 if conversation.hash_id_scope == "global" else stable_hash(str(count))
        start_s = rng.uniform(0, _STAGGER_S)
        for time, turn in _flatten(conversation.requests, 0):
            if turn.tokens is None or turn.out is None:
                cause = f"the request at t={turn.t:g} needs `in` and `out`"
                raise BadRowError(line, cause)
            without_ids += not turn.hash_ids and turn.tokens >= block_size
            keys = chained(whole_blocks(line, turn.hash_ids or [], turn.tokens, block_size), scope)
            think_s = turn.think_time and turn.think_time * unit_s
            yield Row(start_s + time * unit_s, keys, turn.tokens, turn.out, count, think_s)
    reading.note_missing_ids(without_ids)


def _flatten(turns: list[_Turn], start: float) -> Iterator[tuple[float, _Turn]]:
    """Each request of an agent that began at `start`, timed from the conversation's start.

    Current captures time a subagent's requests from the conversation's start, and older ones from
    the subagent's. A time before the subagent began shows that its times are of the older kind.
    """
    offset = start if any(turn.t + _ROUNDING < start for turn in turns) else 0
    for turn in turns:
        if turn.requests is None:
            yield offset + turn.t, turn
        else:
            yield from _flatten(turn.requests, offset + turn.t)
