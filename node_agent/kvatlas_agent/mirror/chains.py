"""Computes the keys of a store event's blocks from its tokens, salt, adapter and parent."""

from functools import lru_cache

from msgspec import Struct

from kvatlas_agent.events.decode import Stored
from kvatlas_agent.mirror.blocks import Blocks
from kvatlas_core.keys import GRAIN, TOKEN_BYTES, chain_keys, root_seed, stable_hash


class Chain(Struct, frozen=True, gc=False):
    parent: int
    seed: int
    tokens: bytes  # from the start of the grain in which the first block begins
    keys: bytes  # one for each whole grain of `tokens`
    named: int  # how many leading blocks a router can match
    adapter: int


def chain_of(event: Stored, ending: tuple[int, bytes] | None, size: int, secret: bytes) -> Chain:
    """The keys of a store event's blocks.

    `ending` is `Blocks.ending` of the parent, or None at the start of a prompt. `size` is the
    mirror's block size.
    """
    salt, media, named_tokens = _extras(event)
    seed, tail = ending or (root_seed(event.lora, salt, secret), b"")
    # Another group's block may end inside one of ours.
    misaligned = len(tail) % (size * TOKEN_BYTES)
    if not seed or event.anonymous_lora or misaligned:
        named_tokens = 0
    if media and size < GRAIN:
        # Pages do not record the media items that start in them, so keys are known only up to the
        # first item.
        named_tokens, media = min(named_tokens, min(media)[0]), []
    tokens = event.tokens if misaligned else tail + event.tokens
    keys = chain_keys(tokens, seed, media)
    return Chain(event.parent, seed, tokens, keys, named_tokens // size, adapter_id(event.lora))


def ending_of(hash_id: int, own: Blocks, tables: list[Blocks]) -> tuple[int, bytes] | None:
    """A block's `Blocks.ending`, from its own attention group or else from any other."""
    return own.ending(hash_id) or next(filter(None, (t.ending(hash_id) for t in tables)), None)


@lru_cache(maxsize=4096)
def adapter_id(name: str | None) -> int:
    return stable_hash(name) % 0xFFFFFFFF + 1 if name else 0


def _extras(event: Stored) -> tuple[str | None, list[tuple[int, str]], int]:
    """The salt and media in vLLM's untagged `extra_keys`, and how many tokens a router can name."""
    salt, size = event.salt, event.block_size
    media: list[tuple[int, str]] = []
    tokens = len(event.tokens) // TOKEN_BYTES
    if not event.extra_keys:
        return salt, media, tokens
    for start, entry in zip(range(0, tokens, size), event.extra_keys, strict=False):
        items = entry if isinstance(entry, list) else [entry] if entry else []
        for item in items[1:] if event.lora and items[:1] == [event.lora] else items:
            match item:
                case [str(media_id), int(offset)] if offset < size:
                    # The offset is from the block's start: negative if the item began earlier.
                    if offset >= 0:
                        media.append((start + offset, media_id))
                case str() if not (start or event.parent or salt):
                    salt = item
                case _:
                    return salt, media, start
    return salt, media, tokens
