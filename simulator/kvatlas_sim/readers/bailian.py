"""Qwen Bailian traces. Each row is a whole request, timed in seconds, with its parent's id."""

from collections.abc import Iterator

from kvatlas_sim.readers.blocks import HashedRow, block_size_of, chained, whole_blocks
from kvatlas_sim.readers.reading import Reading, TimeUnit
from kvatlas_sim.readers.rows import Count, Line, Time, convert
from kvatlas_sim.trace import Row, Trace, build_trace

_BLOCK_SIZE = 16
_NO_PARENT = ("-1", "None", "")


class _Request(HashedRow, kw_only=True):
    timestamp: Time
    output_length: Count
    hash_ids: list[int]
    chat_id: int | str
    parent_chat_id: int | str | None = None
    turn: int = 0


def read(lines: Iterator[Line], reading: Reading) -> Trace:
    reading.format = "Bailian"
    rows = [(line._replace(row=None), convert(line, _Request)) for line in lines]
    block_size = block_size_of(rows, reading.block_size, _BLOCK_SIZE)
    unit_s = reading.seconds_per_unit([row.timestamp for _, row in rows], TimeUnit.S)
    rows.sort(key=lambda each: (each[1].timestamp, each[1].turn))

    def requests() -> Iterator[Row]:
        conversations: dict[str, int] = {}  # by chat id
        for number, (line, row) in enumerate(rows):
            own, parent = str(row.chat_id), str(row.parent_chat_id)
            # The parent may be from before the trace began.
            conversation = conversations.setdefault(own if parent in _NO_PARENT else parent, number)
            conversations[own] = conversation
            keys = chained(whole_blocks(line, row.hash_ids, row.input_length, block_size))
            time_s = row.timestamp * unit_s
            yield Row(time_s, keys, row.input_length, row.output_length, conversation)

    return build_trace(block_size, requests())
