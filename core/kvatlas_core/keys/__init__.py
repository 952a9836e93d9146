"""The fleet-wide key space, as published in docs/reference/keys.md.

Keys travel packed: 8 little-endian bytes each, one per grain of the prompt.
"""

import hashlib
import hmac
from collections.abc import Iterable
from functools import lru_cache

from kvatlas_core.keys.chain import (
    GRAIN,
    KEY_BYTES,
    TOKEN_BYTES,
    chain,
    common_keys,
    fold,
    pack_tokens,
)
from kvatlas_core.keys.chain import read_key as key_at

__all__ = [
    "GRAIN",
    "KEY_BYTES",
    "TOKEN_BYTES",
    "chain_keys",
    "common_keys",
    "fold",
    "key_at",
    "pack_tokens",
    "root_seed",
    "stable_hash",
]


@lru_cache(maxsize=4096)
def root_seed(lora: str | None = None, salt: str | None = None, secret: bytes = b"") -> int:
    """The seed of a prompt's first grain. An empty name or salt is the same as none."""
    return _keyed_hash(secret, _length_prefixed(lora or "") + _length_prefixed(salt or ""))


def chain_keys(packed: bytes, seed: int, media: Iterable[tuple[int, str]] = ()) -> bytes:
    """The keys of the whole grains in `packed`, continuing from `seed`.

    `media` holds (token offset into `packed`, id) of each media item that starts there.
    """
    if not media:
        return chain(packed, seed)
    parts = []
    done = 0
    for offset, media_id in sorted(media):
        if not 0 <= offset < len(packed) // TOKEN_BYTES:
            raise ValueError(f"media item {media_id!r} starts at {offset}, outside the prompt")
        start = offset // GRAIN * GRAIN * TOKEN_BYTES
        if part := chain(packed[done:start], seed):
            parts.append(part)
            seed = int.from_bytes(part[-KEY_BYTES:], "little")
        seed = _keyed_hash(seed.to_bytes(KEY_BYTES, "little"), _utf8(media_id))
        done = start
    parts.append(chain(packed[done:], seed))
    return b"".join(parts)


def stable_hash(*names: str) -> int:
    """A 64-bit hash of names that every process computes alike, unlike `hash`."""
    digest = hashlib.sha256(b"".join(map(_length_prefixed, names))).digest()
    return int.from_bytes(digest[:KEY_BYTES], "little")


def _keyed_hash(key: bytes, message: bytes) -> int:
    return int.from_bytes(hmac.digest(key, message, "sha256")[:KEY_BYTES], "little")


def _length_prefixed(text: str) -> bytes:
    encoded = _utf8(text)
    return len(encoded).to_bytes(4, "little") + encoded


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
