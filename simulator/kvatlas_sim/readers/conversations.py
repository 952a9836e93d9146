"""Infers conversations from prompts: a turn's prompt starts with the previous turn's prompt."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from kvatlas_core.keys import KEY_BYTES
from kvatlas_sim.trace import Job, Row, Segment, Trace, build_trace

# A chat template may render this many blocks at a prompt's end differently in the next turn.
_REWRITTEN_BLOCKS = 1


class Seen(NamedTuple):
    """What a real fleet did with a request."""

    duration_s: float | None = None
    cached_tokens: int | None = None


def with_conversations(block_size: int, rows: list[Row], seen: Sequence[Seen] = ()) -> Trace:
    """Builds a trace, and infers the conversation of each row that has none.

    `seen`, if given, has one entry for each row, in the same order.
    """
    order = sorted(range(len(rows)), key=lambda n: rows[n].time_s)
    rows, seen = [rows[n] for n in order], [seen[n] if seen else Seen() for n in order]
    numbers = count(1 + max((row.conversation or 0 for row in rows), default=0))
    for before, after in _turns(build_trace(block_size, rows).jobs):
        earlier, later = rows[before], rows[after]
        if earlier.conversation is None:
            earlier = earlier._replace(conversation=next(numbers))
        if later.conversation is None:
            rows[after] = later._replace(conversation=earlier.conversation)
        reply_keys = _repeated_reply(earlier, later, seen[after].cached_tokens, block_size)
        rows[before] = earlier._replace(reply_keys=reply_keys)
    replied_s: dict[int, float] = {}
    for number, (row, (duration_s, _)) in enumerate(zip(rows, seen, strict=True)):
        if row.conversation is not None and duration_s is not None:
            think_s = max(row.time_s - replied_s.get(row.conversation, row.time_s), 0)
            rows[number] = row._replace(think_s=think_s)
            replied_s[row.conversation] = row.time_s + duration_s
    return build_trace(block_size, rows)


def _turns(jobs: list[Job]) -> Iterator[tuple[int, int]]:
    """Yields pairs of indexes into `jobs`: a turn, and the turn that continues it."""
    ends: dict[Segment, int] = {}  # last segment -> job, for prompts not yet continued
    known: set[Segment] = set()
    for number, job in enumerate(jobs):
        for segment in reversed(job.path):
            if segment in ends and jobs[ends[segment]].tokens < job.tokens:
                yield ends.pop(segment), number
                break
        # Remember where this prompt ends, ignoring blocks that the template may rewrite. If an
        # earlier prompt contains that segment too, it is a shared document and not a turn.
        end, rewritten = len(job.path) - 1, _REWRITTEN_BLOCKS
        while end > 0 and job.path[end].blocks <= rewritten and job.path[end - 1] not in known:
            end, rewritten = end - 1, rewritten - job.path[end].blocks
        if job.path and job.path[end] not in known:
            ends[job.path[end]] = number
        known.update(job.path)


def _repeated_reply(earlier: Row, later: Row, cached_tokens: int | None, block_size: int) -> bytes:
    """The keys of `earlier`'s reply that `later` repeats. Engines cache them while decoding."""
    end = earlier.tokens + earlier.output_tokens - 1  # the last output token has no KV entry
    if later.tokens <= end or not later.keys.startswith(earlier.keys):
        return b""
    # If the real cache hit covered the earlier prompt, its length shows how much of the reply the
    # client sent back unchanged.
    if cached_tokens and cached_tokens // block_size >= len(earlier.keys) // KEY_BYTES:
        end = min(end, cached_tokens)
    return later.keys[len(earlier.keys) : end // block_size * KEY_BYTES]
