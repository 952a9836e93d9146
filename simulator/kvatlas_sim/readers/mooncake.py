"""Mooncake's rows: a request each, timed in ms, with an id for every 512 tokens."""

from collections.abc import Iterator

from kvatlas_sim.readers.blocks import HashedRow, block_size_of, chained, whole_blocks
from kvatlas_sim.readers.reading import Reading
from kvatlas_sim.readers.rows import Line, convert, drain
from kvatlas_sim.readers.timestamps import timed
from kvatlas_sim.trace import Row, Trace, build_trace

BLOCK_SIZE = 512


def read(lines: Iterator[Line], reading: Reading) -> Trace:
    reading.format = "Mooncake"
    rows = [(line, convert(line, HashedRow)) for line in lines]
    block_size = block_size_of(rows, reading.block_size, BLOCK_SIZE)
    reading.note_missing_ids(sum(not r.hash_ids and r.input_length >= block_size for _, r in rows))

    def requests() -> Iterator[tuple[Line, Row]]:
        for line, row in drain(rows):
            keys = chained(whole_blocks(line, row.hash_ids, row.input_length, block_size))
            yield line, Row(0, keys, row.input_length, row.output_length)

    return build_trace(block_size, timed(requests(), reading))
