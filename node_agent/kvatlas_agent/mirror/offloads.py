"""Applies events of the tiers below the GPU, which differ in block size, hashes and fields.

An engine's own offloading has the GPU's hashes, but may lack the tokens, or name only a chunk's
last block. LMCache and Mooncake send chunks with their tokens, but with neither salt nor adapter.
What an event leaves out is taken from the GPU blocks that it copies.
"""

from collections import deque
from collections.abc import Iterator

from cachetools import FIFOCache

from kvatlas_agent.events.decode import Stored
from kvatlas_agent.events.msgpack import split_hashes
from kvatlas_agent.mirror import scans
from kvatlas_agent.mirror.blocks import Blocks
from kvatlas_agent.mirror.chains import Chain, chain_of, ending_of
from kvatlas_agent.mirror.orphans import without_first
from kvatlas_agent.mirror.state import GroupState, MirrorState
from kvatlas_core.index.planes import Tier
from kvatlas_core.keys import GRAIN, KEY_BYTES, TOKEN_BYTES, chain_keys, key_at, root_seed

MAX_PIECES = 4096  # the most pieces of a block, so that an absurd size cannot exhaust memory
AGES = 8  # a claim that is not renewed expires after this many calls of `age`

_RECENT_BYTES = 4 << 20  # how many bytes of tokens of recent GPU stores are kept
_RECENT_STORES = 256
# An engine that has stored `_PROOF_BYTES` and offloaded nothing most likely never will.
# `_FEW_BYTES` of its stores are still kept, in case its prompts have only been too short for a
# chunk.
_PROOF_BYTES, _FEW_BYTES = 1 << 20, 128 << 10
_MAX_ROOTS = 256
_MAX_ALIASES = 16
_OWN_MEDIA = ("CPU", "STORAGE")  # as an engine's own offloading names its tiers
_UNSEEN = "the agent never saw them on the GPU"


class Offloads:
    def __init__(self, state: MirrorState, tables: list[Blocks], secret: bytes) -> None:
        self._state, self._tables, self._secret = state, tables, secret
        self._recent: deque[tuple[Stored, Chain]] = deque()  # recent GPU stores, with their keys
        self._recent_bytes = self._all_bytes = 0
        # The adapter of each seed that a recent prompt began with.
        self._roots: FIFOCache[int, int] = FIFOCache(_MAX_ROOTS)
        # The hashes of recent stores on these tiers, each with the mirror's clock at the time.
        self._stored: deque[tuple[int, bytes]] = deque(maxlen=4096)

    def note_gpu_store(self, event: Stored, chain: Chain) -> None:
        self._recent.append((event, chain))
        self._recent_bytes += len(event.tokens)
        self._all_bytes += len(event.tokens)
        may_offload = self._all_bytes < _PROOF_BYTES or self._stored or self._state.lasting_tiers
        room = _RECENT_BYTES if may_offload else _FEW_BYTES
        while len(self._recent) > _RECENT_STORES or (
            self._recent_bytes > room and len(self._recent) > 1
        ):
            self._recent_bytes -= len(self._recent.popleft()[0].tokens)
        if not event.parent:
            # Inserting the seed again makes it the newest, so the least recently stored goes first.
            self._roots[chain.seed] = self._roots.pop(chain.seed, chain.adapter)

    def forget_recent(self) -> None:
        self._recent, self._recent_bytes = deque(), 0

    def store(self, event: Stored, group: GroupState, blocks: Blocks, clock: int) -> None:
        state, tier = self._state, event.tier
        if tier >= Tier.DISK or event.medium == "cpu":
            state.lasting_tiers.add(tier)
        pieces = self._pieces(event, group, blocks)
        if not pieces:
            return state.pass_over(event, f"chunks of {event.block_size} tokens are not its size")
        hashes = split_hashes(event.hashes, pieces)
        self._stored.append((clock, hashes))
        larger = pieces * blocks.size > group.block_size
        if event.tokens and (larger or not group.from_gpu):
            # Such chunks come from a connector, whose cache outlasts a flush.
            state.lasting_tiers.add(tier)
        once = self._may_repeat(event, hashes, blocks, larger)
        ending = ending_of(event.parent, blocks, self._tables) if event.parent else None
        if event.is_dense and (ending or not event.parent) and self._tells_all(event):
            return blocks.store(
                tier, hashes, chain_of(event, ending, blocks.size, self._secret), once
            )
        if not larger and not blocks.store_known(tier, hashes, self._tables, once):
            return None
        for number in range(len(event.hashes) // KEY_BYTES):
            chunk = without_first(event, number)
            chunk.hashes = chunk.hashes[:KEY_BYTES]
            if not larger and blocks.holds(tier, split_hashes(chunk.hashes, pieces)):
                continue
            if alias := self._store_chunk(chunk, pieces, blocks, event.is_dense):
                self._stored.append((clock, alias))
            else:
                state.pass_over(chunk, _UNSEEN)
        return None

    def remove(self, tier: int, hashes: bytes, pieces: int, blocks: Blocks) -> None:
        self._state.removing_tiers.add(tier)
        for number in range(self._state.aliases):
            blocks.remove(tier, split_hashes(_aliases(hashes, number), pieces))

    def withdraw(self, keys: bytes, since: int, tiers: list[Tier]) -> int:
        """Give up claims, except those that were stored again after `since`."""
        again = b"".join(hashes for clock, hashes in self._stored if clock > since)
        spared, withdrawn = set(memoryview(again).cast("Q")), 0
        for blocks in self._tables:
            for tier in (tier for tier in tiers if blocks.claims.held(tier, keys)):
                held = memoryview(scans.on_tier(blocks, tier, keys)).cast("Q")
                missed = (h.to_bytes(KEY_BYTES, "little") for h in held if h not in spared)
                withdrawn += blocks.drop(tier, b"".join(missed))
        return withdrawn

    def age(self) -> None:
        """Expire old claims on the tiers that never report removals."""
        silent = self._state.lasting_tiers - self._state.removing_tiers
        for blocks in self._tables if silent else ():
            expired = scans.aged(blocks, blocks.claims, AGES)
            for tier in silent:
                blocks.drop(tier, expired)

    def drop_tier(self, tier: int) -> None:
        for blocks in self._tables:
            blocks.drop(tier, scans.on_tier(blocks, tier))

    def _pieces(self, event: Stored, group: GroupState, blocks: Blocks) -> int:
        """How many mirror blocks make one block of the event's tier; 0 if its size does not fit."""
        pieces, rest = divmod(event.block_size or group.block_size, blocks.size)
        known = group.pieces.get(event.tier, 0)
        if rest or not known <= pieces <= MAX_PIECES:
            return 0
        # The size seen earlier was only that of a partial chunk at the end of a prompt.
        if 0 < known < pieces:
            blocks.drop(event.tier, scans.on_tier(blocks, event.tier))
        group.pieces[event.tier] = pieces
        return pieces

    def _may_repeat(self, event: Stored, hashes: bytes, blocks: Blocks, larger: bool) -> bool:
        """Whether the event may repeat blocks that the tier already has, without adding a copy.

        An external store may announce a block several times, but removes it only once. The engine's
        own offloading differs: each event lists the blocks of one chunk. Two prompts that diverge
        inside a chunk give two chunks with hashes in common, and each chunk's removal lists those
        hashes again.
        """
        lasting = event.tier in self._state.lasting_tiers
        if not event.tokens:
            return lasting or not event.parent
        if lasting:
            lists_one_chunk = event.medium in _OWN_MEDIA and not larger
            return not lists_one_chunk or blocks.holds(event.tier, hashes)
        # A model with several groups also offloads a prompt's tail, which a chunk may contain.
        return not event.parent and len(self._tables) == 1 and blocks.holds(event.tier, hashes)

    def _tells_all(self, event: Stored) -> bool:
        """Whether keys can be computed from the event alone, which may omit salt and adapter."""
        state = self._state
        unnamed_adapter = state.adapters_seen and not event.lora
        if state.gpu_first or (unnamed_adapter and event.tier in state.lasting_tiers):
            return False
        # If events were missed, a prompt's first block may have a salt that the agent never saw.
        return bool(event.parent) or not state.incomplete_reason

    def _store_chunk(self, chunk: Stored, pieces: int, blocks: Blocks, has_tokens: bool) -> bytes:
        """Store the first chunk of an event. Returns the hashes that it got, if any."""
        if blocks.size < GRAIN:
            return b""
        size = pieces * blocks.size * TOKEN_BYTES
        if has_tokens:
            chain = self._by_tokens(chunk.tokens[:size], chunk.parent, blocks)
        else:
            chain = _by_last_hash(key_at(chunk.hashes, 0), pieces, blocks)
        if chain is None:
            return b""
        # One hash may stand for the same tokens under several salts or adapters.
        last_key = key_at(chain.keys, len(chain.keys) // KEY_BYTES - 1)
        for number in range(_MAX_ALIASES):
            alias = _aliases(chunk.hashes, number)
            if blocks.ending(key_at(alias, 0)) in (None, (last_key, b"")):
                self._state.aliases = max(self._state.aliases, number + 1)
                blocks.store(chunk.tier, hashes := split_hashes(alias, pieces), chain, True)
                return hashes
        return b""

    def _by_tokens(self, tokens: bytes, parent: int, blocks: Blocks) -> Chain | None:
        """The GPU's keys for these tokens. If several chains fit, the one that was stored last."""
        chains = {
            keys[-KEY_BYTES:]: Chain(0, seed, tokens, keys, len(tokens), adapter)
            for seed, adapter in self._seeds(tokens, parent, blocks)
            if seed and (keys := chain_keys(tokens, seed))
        }
        held = [last for last in chains if blocks.claims.held(Tier.GPU, last)]
        if len(held) == 1:
            return chains[held[0]]
        recent = (
            last for _, gpu in reversed(self._recent) for last in held or chains if last in gpu.keys
        )
        return chains.get(next(recent, b""))

    def _seeds(self, tokens: bytes, parent: int, blocks: Blocks) -> Iterator[tuple[int, int]]:
        """The keys that a chunk may follow, with their adapters."""
        if not parent:
            yield root_seed(secret=self._secret), 0
            yield from self._roots.items()
            return
        for number in range(self._state.aliases):
            keys, adapter = scans.lineage(
                blocks, key_at(_aliases(parent.to_bytes(8, "little"), number), 0), 1
            )
            yield from ((key, adapter) for key in keys)
        # LMCache gives no true parent for a request's first new chunk, so search the recent GPU
        # stores for the chunk's last block.
        block_bytes = blocks.size * TOKEN_BYTES
        last_block, count = tokens[-block_bytes:], len(tokens) // block_bytes + 1
        for event, _ in reversed(self._recent):
            at = event.tokens.rfind(last_block) if event.block_size == blocks.size else -1
            while at >= 0:
                keys, adapter = scans.lineage(
                    blocks, key_at(event.hashes, at // block_bytes), count
                )
                if len(keys) == count and at % block_bytes == 0:
                    yield keys[0], adapter
                at = event.tokens.rfind(last_block, 0, at)


def _by_last_hash(hash_id: int, pieces: int, blocks: Blocks) -> Chain | None:
    keys, adapter = scans.lineage(blocks, hash_id, pieces)
    if len(keys) < pieces:
        return None
    stride = blocks.size // GRAIN
    packed = b"".join(key.to_bytes(KEY_BYTES, "little") * stride for key in keys)
    return Chain(0, 0, bytes(pieces * blocks.size * TOKEN_BYTES), packed, pieces, adapter)


def _aliases(hashes: bytes, number: int) -> bytes:
    if not number:
        return hashes
    shift = number * 0x9E3779B97F4A7C15
    numbers = ((h + shift) % 2**64 or 1 for h in memoryview(hashes).cast("Q"))
    return b"".join(n.to_bytes(KEY_BYTES, "little") for n in numbers)
