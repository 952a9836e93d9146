from typing import Final

GRAIN: Final = 16
KEY_BYTES: Final = 8
TOKEN_BYTES: Final = 4

def pack_tokens(tokens: object) -> bytes:
    """Token ids as little-endian u32. Raises ValueError naming the first that is not one."""

def chain(packed: bytes, seed: int) -> bytes:
    """The packed keys of the whole grains in `packed`, each seeded by the one before."""

def find_grain(packed: bytes, seed: int, key: int, step: int) -> list[int]:
    """The token offsets, in steps from 0, of the grains that lead from `seed` to `key`."""

def common_keys(keys: bytes, other: bytes) -> int:
    """How many keys two packed chains have in common before they part."""

def read_key(keys: bytes, position: int) -> int:
    """One key of a packed chain, counting from 0. It is 0 outside the chain."""

def fold(keys: bytes) -> int:
    """The XOR of packed keys."""
