"""Keyed digests of a conversation's parts, by which a server tells which part has changed."""

from collections.abc import Sequence
from hashlib import blake2b

import msgspec

from kvatlas_core.fleet.request import DIGEST_BYTES, MAX_MESSAGES, MAX_TOOLS, PromptParts

# They tell a hosted API what to cache. Clients move them every turn, and no engine renders them.
_MARKERS = frozenset(("cache_control", "prompt_cache_breakpoint"))


def digest_parts(
    seed: int,
    system: object,
    tools: Sequence[object],
    messages: Sequence[object],
    first_message: int,
) -> PromptParts:
    keyed = blake2b(key=seed.to_bytes(8, "little"), digest_size=DIGEST_BYTES)

    def digest(part: object) -> bytes:
        hashing = keyed.copy()
        hashing.update(msgspec.json.encode(part))
        return hashing.digest()

    return PromptParts(
        system=digest(_content(system)),
        tools=b"".join([digest(_unmarked(tool)) for tool in tools[:MAX_TOOLS]]),
        messages=b"".join([digest(_message(each)) for each in messages[:MAX_MESSAGES]]),
        first_message=first_message,
    )


def _message(message: object) -> object:
    """Neither the order of a message's own fields nor its empty ones reach the prompt."""
    if not isinstance(message, dict):
        return message
    fields = sorted(message.items())
    return [(n, _content(value)) for n, value in fields if value and n not in _MARKERS]


def _content(content: object) -> object:
    """A lone text block is the same as its text."""
    if not isinstance(content, list):
        return content
    blocks = [_unmarked(block) for block in content]
    if len(blocks) == 1 and isinstance(lone := blocks[0], dict) and lone.keys() == {"type", "text"}:
        return lone["text"]
    return blocks


def _unmarked(block: object) -> object:
    if isinstance(block, dict) and not _MARKERS.isdisjoint(block):
        return {name: value for name, value in block.items() if name not in _MARKERS}
    return block
