from msgspec import Raw

def hash_id(engine_hash: int | bytes) -> int:
    """An engine's hash as 64 bits, never 0. Signed and unsigned forms agree."""

def pack_hashes(hashes: list[int | bytes]) -> bytes:
    """The `hash_id` of each, 8 bytes apiece."""

def split_hashes(hashes: bytes, pieces: int) -> bytes:
    """Hashes for `pieces` equal parts of each block. The last part keeps the block's own."""

def pack_token_ids(raw: Raw | bytes) -> tuple[bytes, bool]:
    """A msgpack array as packed tokens, and whether it held pairs. A pair gives its first item."""

def merge_removals(payload: bytes) -> bytes:
    """The same batch, with consecutive removals that differ only in their hash merged."""
