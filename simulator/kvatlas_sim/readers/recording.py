"""Recordings, which a router writes with `--record`."""

from array import array
from collections import Counter
from collections.abc import Iterator
from math import gcd
from statistics import median_low
from typing import Annotated

import msgspec

from kvatlas import SetupError
from kvatlas_core.keys import GRAIN, KEY_BYTES
from kvatlas_sim.readers.blocks import chained
from kvatlas_sim.readers.conversations import Seen, with_conversations
from kvatlas_sim.readers.reading import Reading, TimeUnit
from kvatlas_sim.readers.rows import BadRowError, Count, Line, Time, convert
from kvatlas_sim.trace import USUAL_OUTPUT_TOKENS, Row, Trace

MARK = "kvatlas_trace"  # its value is the version of the format
_VERSION = 1
_ID_BYTES = 4
_ENOUGH_HITS = 4
_LATEST_TIME_S = 1e11  # a larger Unix time is in ms or a finer unit
_OPENING = f'{{"{MARK}"'


class _Request(msgspec.Struct):
    time_s: Time
    model: str
    input_length: Count
    blocks: bytes
    output_length: Count = USUAL_OUTPUT_TOKENS
    duration_s: Time | None = None
    cached_tokens: Count | None = None
    session: str | None = None
    nodes: Annotated[int, msgspec.Meta(ge=0, le=2**20)] = 0
    cache_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**50)] = 0


def is_unfinished(line: str) -> bool:
    """Whether this is a recording's row that was cut short, as by a full disk or a kill."""
    begun = line.startswith(_OPENING) or (len(line) > 2 and _OPENING.startswith(line))
    return begun and "}" not in line[-2:]


def read(lines: Iterator[Line], reading: Reading) -> Trace:
    if reading.time_unit not in (None, TimeUnit.S):
        raise SetupError("a recording's times are in seconds, so it takes no other --time-unit")
    reading.format, reading.time_unit = "recording", TimeUnit.S
    requests = _of_one_model([_request(line) for line in lines], reading)
    reading.nodes = median_low(each.nodes for each in requests) or None
    reading.cache_tokens = median_low(each.cache_tokens for each in requests) or None
    counted = [each for each in requests if each.cached_tokens is not None]
    if tokens := sum(each.input_length for each in counted):
        reading.hit_rate = sum(each.cached_tokens or 0 for each in counted) / tokens
    if reading.block_size and reading.block_size % GRAIN:
        raise SetupError(f"for a recording, --block-size must be a multiple of {GRAIN}")
    grains = (reading.block_size or _engines_block_size(counted)) // GRAIN
    sessions: dict[str, int] = {}
    rows = [
        Row(
            time_s=each.time_s,
            keys=_keys(each, grains),
            tokens=each.input_length,
            output_tokens=each.output_length,
            conversation=sessions.setdefault(each.session, len(sessions)) if each.session else None,
        )
        for each in requests
    ]
    seen = [Seen(each.duration_s, each.cached_tokens) for each in requests]
    return with_conversations(grains * GRAIN, rows, seen)


def _request(line: Line) -> _Request:
    version = line.row.get(MARK) if isinstance(line.row, dict) else None
    if version is None:
        raise BadRowError(line, f"it lacks `{MARK}`, so it is no row of a recording")
    if str(version).removesuffix(".0") != str(_VERSION):
        raise BadRowError(line, f"it has format {version!r:.20}; this kvatlas reads {_VERSION}")
    request = convert(line, _Request)
    if request.time_s > _LATEST_TIME_S:
        raise BadRowError(line, f"`time_s` is {request.time_s:.0f}, but must be in seconds")
    if len(request.blocks) % _ID_BYTES:
        raise BadRowError(line, f"`blocks` must hold ids of {_ID_BYTES} bytes")
    return request


def _of_one_model(requests: list[_Request], reading: Reading) -> list[_Request]:
    models = Counter(each.model for each in requests)
    names = ", ".join(map(repr, models))
    if reading.model and reading.model not in models:
        raise SetupError(f"the recording has no model {reading.model!r}, only {names}")
    if not reading.model:
        reading.model = models.most_common(1)[0][0]
        if len(models) > 1:
            choice = f"This is the busiest, {reading.model!r}; --model takes another."
            reading.notes.append(f"The recording has the models {names}. {choice}")
    return [each for each in requests if each.model == reading.model]


def _engines_block_size(requests: list[_Request]) -> int:
    """Engines reuse whole blocks, so the GCD of enough distinct hit lengths is the block size."""
    hits = {each.cached_tokens for each in requests if each.cached_tokens}
    size = gcd(*hits)
    return size if len(hits) >= _ENOUGH_HITS and size % GRAIN == 0 else GRAIN


def _keys(request: _Request, grains: int) -> bytes:
    keys = chained(array("I", request.blocks))[: request.input_length // GRAIN * KEY_BYTES]
    return memoryview(keys).cast("Q")[grains - 1 :: grains].tobytes()
