"""Finds the positions of the blocks that a sliding-window group kept.

The full-attention group has larger blocks, so the two groups share a hash only where one of those
ends. An engine keeps the window before such an end. So the hashes listed just before a shared hash
belong to the blocks just before it.
"""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from kvatlas_agent.mirror.chains import Chain
from kvatlas_core.keys import GRAIN, KEY_BYTES, TOKEN_BYTES, key_at


def kept_runs(
    hashes: bytes, chain: Chain, size: int, window: int, key_of: Callable[[int], int]
) -> Iterator[tuple[bytes, Chain]]:
    """Each run of consecutive blocks among `hashes`. `chain` covers the skipped blocks too.

    `key_of` gives the key that a hash has in any group, or 0. A run is placed only if `chain`
    arrives at that very key, so a salt or a media item that it lacks can cause no false claim.
    """
    stride = size // GRAIN
    ends = {key_at(chain.keys, end * stride - 1): end for end in range(1, chain.named + 1)}
    placed = reached = 0
    for count in range(1, len(hashes) // KEY_BYTES + 1):
        if (end := ends.get(key_of(key_at(hashes, count - 1)), 0)) <= reached:
            continue
        length = min(count - placed, end - reached, window)
        start = end - length
        yield (
            hashes[(count - length) * KEY_BYTES : count * KEY_BYTES],
            replace(
                chain,
                parent=0,
                tokens=chain.tokens[start * size * TOKEN_BYTES : end * size * TOKEN_BYTES],
                keys=chain.keys[start * stride * KEY_BYTES : end * stride * KEY_BYTES],
                named=length,
            ),
        )
        placed, reached = count, end
