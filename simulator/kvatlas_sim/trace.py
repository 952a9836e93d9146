"""Traffic to replay, with its prompts folded into a radix tree.

Caches then work on a few long segments of a prompt instead of thousands of blocks, and stay exact
to the block.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from kvatlas_core.keys import KEY_BYTES

USUAL_OUTPUT_TOKENS = 128  # of a request whose trace does not tell


@dataclass(slots=True, eq=False)
class Segment:
    """A run of blocks that every prompt contains either whole or not at all."""

    keys: bytes
    blocks: int
    parent: "Segment | None"
    children: "dict[bytes, Segment]" = field(default_factory=dict)  # by their first key


class Row(NamedTuple):
    time_s: float
    keys: bytes  # one per whole block; any tokens beyond them are never reused
    tokens: int
    output_tokens: int
    conversation: int | None = None
    # The pause after the previous reply. If None, the time between the two requests is used.
    think_s: float | None = None
    # The keys of the reply, which follow `keys`, as far as a later prompt repeats the reply.
    reply_keys: bytes = b""


class Job(NamedTuple):
    time_s: float
    path: tuple[Segment, ...]
    tokens: int
    output_tokens: int
    conversation: int | None = None
    # The pause after the previous reply. If None, the time between the two requests is used.
    think_s: float | None = None
    with_reply: tuple[Segment, ...] = ()  # `path` and its repeated reply, if it has one

    @property
    def keys(self) -> bytes:
        return b"".join([segment.keys for segment in self.path])

    @property
    def reply_keys(self) -> bytes:
        return b"".join([segment.keys for segment in self.with_reply[len(self.path) :]])


class Trace(NamedTuple):
    block_size: int
    jobs: list[Job]  # in order of arrival

    @property
    def requests_per_s(self) -> float:
        return arrival_rate([job.time_s for job in self.jobs])


def build_trace(block_size: int, rows: Iterable[Row]) -> Trace:
    """Rows may come in any order. The first arrival becomes time 0."""
    root = Segment(b"", 0, None)
    ends = [
        (
            row._replace(keys=b"", reply_keys=b""),
            _insert(root, row.keys),
            _insert(root, row.keys + row.reply_keys) if row.reply_keys else root,
        )
        for row in rows
    ]
    start = min((row.time_s for row, _, _ in ends), default=0.0)
    jobs = [
        Job(
            row.time_s - start,
            _path(prompt_end),
            row.tokens,
            row.output_tokens,
            row.conversation,
            row.think_s,
            _path(reply_end),
        )
        for row, prompt_end, reply_end in ends
    ]
    return Trace(block_size, sorted(jobs, key=attrgetter("time_s")))


def arrival_rate(times: Sequence[float]) -> float:
    """Between the 5th and 95th percentile of sorted times, so that stragglers do not count."""
    edge = len(times) // 20
    span = times[-1 - edge] - times[edge]
    return (len(times) - 1 - 2 * edge) / span if span else 0.0


def spoken_duration(seconds: float) -> str:
    for unit, length_s in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:,.1f} {unit}"
    return f"{seconds:.3g} s"


def _insert(root: Segment, keys: bytes) -> Segment:
    """The segment in which these keys end."""
    segment, at = root, 0
    while at < len(keys):
        first = keys[at : at + KEY_BYTES]
        child = segment.children.get(first)
        if not child:
            child = Segment(keys[at:], (len(keys) - at) // KEY_BYTES, segment)
        elif not keys.startswith(child.keys, at):
            child = _split(child, _common_blocks(child.keys, keys[at:]))
        segment.children[first] = child
        segment = child
        at += len(child.keys)
    return segment


def _split(segment: Segment, blocks: int) -> Segment:
    """Split off and return a segment's first `blocks` blocks.

    The existing object keeps the tail, since earlier prompts refer to the segment in which they
    end.
    """
    cut = blocks * KEY_BYTES
    head = Segment(segment.keys[:cut], blocks, segment.parent)
    segment.keys, segment.blocks, segment.parent = segment.keys[cut:], segment.blocks - blocks, head
    head.children[segment.keys[:KEY_BYTES]] = segment
    return head


def _common_blocks(keys: bytes, other: bytes) -> int:
    low, high = 0, len(keys) // KEY_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(keys[: middle * KEY_BYTES]):
            low = middle
        else:
            high = middle - 1
    return low


def _path(segment: Segment) -> tuple[Segment, ...]:
    path = []
    while segment.parent:
        path.append(segment)
        segment = segment.parent
    return tuple(reversed(path))
