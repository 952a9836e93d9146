"""vLLM's block pool: which blocks hit, which are evicted, and the KV events that result."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

Event = dict[str, Any]


class Adapter(NamedTuple):
    id: int
    name: str


@dataclass(eq=False)
class Block:
    hash: int | None = None
    users: int = 0


@dataclass
class Sequence:
    """One request's tokens, and the blocks that it pins."""

    tokens: list[int]
    salt: str | None = None
    adapter: Adapter | None = None
    blocks: list[Block] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)  # Of the leading blocks that are cached.

    def extra_keys(self, position: int) -> list[str] | None:
        keys = [self.adapter.name] if self.adapter else []
        if self.salt and position == 0:
            keys.append(self.salt)
        return keys or None


class BlockPool:
    def __init__(self, blocks: int, block_size: int) -> None:
        self._size = block_size
        self._usable = blocks - 1
        # Unpinned blocks, the next to be taken first. They keep their content until then.
        self._free = OrderedDict.fromkeys(Block() for _ in range(self._usable))
        self._copies: dict[int, list[Block]] = {}
        self._events: list[Event] = []

    @property
    def usage(self) -> float:
        """The share of blocks that requests pin; an idle full cache reads 0."""
        return 1 - len(self._free) / self._usable

    def admit(self, sequence: Sequence, output_tokens: int) -> int | None:
        """Pin the blocks of a whole request and return its cached tokens, or None without room.

        vLLM takes the output's blocks as it goes, and preempts when it runs out. Taking them now
        evicts a little earlier, and needs no preemption.
        """
        hashes = self._leading_hits(sequence)
        hits = [self._copies[block_hash][0] for block_hash in hashes]
        needed = -(-(len(sequence.tokens) + output_tokens - 1) // self._size) - len(hits)
        if needed > len(self._free) - sum(block in self._free for block in hits):
            return None
        for block in hits:
            self._free.pop(block, None)
        sequence.hashes = hashes
        sequence.blocks = hits + [self._take_oldest() for _ in range(needed)]
        for block in sequence.blocks:
            block.users += 1
        return len(hits) * self._size

    def store(self, sequence: Sequence) -> None:
        """Cache the blocks that have filled up, even those of which there is a copy already."""
        first, end = len(sequence.hashes), len(sequence.tokens) // self._size
        if first == end:
            return
        for block in sequence.blocks[first:end]:
            block.hash = self._next_hash(sequence, sequence.hashes)
            sequence.hashes.append(block.hash)
            self._copies.setdefault(block.hash, []).append(block)
        self._events.append(
            {
                "type": "BlockStored",
                "block_hashes": sequence.hashes[first:],
                "parent_block_hash": sequence.hashes[first - 1] if first else None,
                "token_ids": sequence.tokens[first * self._size : end * self._size],
                "block_size": self._size,
                "lora_id": sequence.adapter.id if sequence.adapter else None,
                "medium": "GPU",
                "lora_name": sequence.adapter.name if sequence.adapter else None,
                "extra_keys": [sequence.extra_keys(position) for position in range(first, end)],
                "group_idx": 0,
                "kv_cache_spec_kind": "full_attention",
            }
        )

    def release(self, sequence: Sequence) -> None:
        """Unpin, so that a request's tail is evicted before its head and empty blocks go first."""
        while sequence.blocks:
            block = sequence.blocks.pop()
            block.users -= 1
            if not block.users:
                self._free[block] = None
                self._free.move_to_end(block, last=block.hash is not None)

    def clear(self) -> bool:
        """Empty the cache, unless a request pins some of it."""
        if len(self._free) < self._usable:
            return False
        for block in self._free:
            block.hash = None
        self._copies.clear()
        self._events.append({"type": "AllBlocksCleared"})
        return True

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _leading_hits(self, sequence: Sequence) -> list[int]:
        hashes: list[int] = []
        # The last token is always computed again, for its logits.
        while len(hashes) < (len(sequence.tokens) - 1) // self._size:
            block_hash = self._next_hash(sequence, hashes)
            if block_hash not in self._copies:
                break
            hashes.append(block_hash)
        return hashes

    def _next_hash(self, sequence: Sequence, earlier: list[int]) -> int:
        start = len(earlier) * self._size
        tokens = sequence.tokens[start : start + self._size]
        content = (earlier[-1:], tokens, sequence.adapter, sequence.extra_keys(len(earlier)))
        digest = hashlib.blake2b(msgspec.msgpack.encode(content), digest_size=8).digest()
        return int.from_bytes(digest)

    def _take_oldest(self) -> Block:
        block, _ = self._free.popitem(last=False)
        if block.hash is not None:
            self._copies[block.hash].remove(block)
            if not self._copies[block.hash]:
                del self._copies[block.hash]
            removal = {"block_hashes": [block.hash], "medium": "GPU", "group_idx": 0}
            self._events.append({"type": "BlockRemoved", **removal})
            block.hash = None
        return block
