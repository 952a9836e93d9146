"""Turns `hash_ids` into cache keys, and infers the block size when a trace does not state it."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from kvatlas_core.keys import GRAIN, KEY_BYTES, TOKEN_BYTES, chain_keys
from kvatlas_sim.readers.rows import BadRowError, Count, Line
from kvatlas_sim.trace import USUAL_OUTPUT_TOKENS


class HashedRow(msgspec.Struct, kw_only=True):
    input_length: Count
    output_length: Count = USUAL_OUTPUT_TOKENS
    hash_ids: list[int] = msgspec.field(default_factory=list)

    def fits(self, block_size: int) -> bool:
        tokens = self.input_length
        return tokens // block_size <= len(self.hash_ids) <= -(-tokens // block_size)


def block_size_of(rows: Sequence[tuple[Line, HashedRow]], given: int | None, usual: int) -> int:
    """The given block size, or else the inferred one.

    A few rows may have too few ids. If most rows do not fit, the size is wrong and would distort
    the hit rate, so the trace is refused.
    """
    rows = [(line, row) for line, row in rows if row.hash_ids]
    block_size = given or _guess((row for _, row in rows), usual)
    misfits = [(line, row) for line, row in rows if not row.fits(block_size)]
    if 2 * len(misfits) > len(rows):
        line, row = misfits[0]
        cause = (
            f"{len(row.hash_ids)} hash_ids do not fit {row.input_length} tokens in blocks of "
            f"{block_size}, and most rows are alike; give the tokens for each id as --block-size"
        )
        raise BadRowError(line, cause)
    return block_size


def whole_blocks(line: Line, ids: list[int], tokens: int, block_size: int) -> list[int]:
    if len(ids) > tokens // block_size + 1:
        cause = f"{len(ids)} hash_ids are too many for {tokens} tokens in blocks of {block_size}"
        raise BadRowError(line, cause)
    return ids[: tokens // block_size]


def chained(ids: Sequence[int], seed: int = 0) -> bytes:
    """One key for each id. A key also hashes all earlier ids, so equal keys mean equal prefixes."""
    try:
        words = array("Q", ids)
    except OverflowError:
        words = array("Q", [block_id % 2**64 for block_id in ids])
    # `chain_keys` makes one key for every GRAIN tokens, so pad each id to that many bytes.
    stride = GRAIN * TOKEN_BYTES // KEY_BYTES
    grains = array("Q", [0]) * (stride * len(ids))
    grains[::stride] = words
    return chain_keys(grains.tobytes(), seed)


def _guess(rows: Iterable[HashedRow], usual: int) -> int:
    """The power of two that explains the most rows' numbers of ids; the usual one on a tie."""
    votes = Counter({usual: 0})
    sizes = [2**power for power in range(13)]
    for row in rows:
        votes.update(size for size in sizes if row.fits(size))
    return votes.most_common(1)[0][0]
