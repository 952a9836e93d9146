"""Every vLLM and SGLang event encoding, decoded to one form. See docs/reference/engines.md."""

from itertools import groupby
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from kvatlas_agent.events.msgpack import hash_id, merge_removals, pack_hashes, pack_token_ids
from kvatlas_core.index.planes import Tier
from kvatlas_core.keys import TOKEN_BYTES
from kvatlas_engines.discovery import MAX_RANKS

_TIERS = {
    None: Tier.GPU,
    "GPU": Tier.GPU,
    "CPU": Tier.CPU,
    "CPU_PINNED": Tier.CPU,
    "cpu": Tier.CPU,
    "DISK": Tier.DISK,
    "STORAGE": Tier.DISK,
}
_MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)
_UNREAD_STORE = object()


class Stored(Struct, gc=False):
    hashes: bytes
    parent: int  # 0 at the start of a prompt
    tokens: bytes  # packed; they cover skipped blocks too, and are empty in a store by hash alone
    block_size: int
    tier: Tier = Tier.GPU
    group: int = 0
    kind: str | None = None
    window_tokens: int | None = None
    lora: str | None = None
    salt: str | None = None
    extra_keys: list[Any] | None = None  # vLLM's, one entry a block, unless all are empty
    anonymous_lora: bool = False  # the engine gave only its own number for the adapter
    lookahead: bool = False  # each block depends on a token past its end, as with EAGLE
    medium: str | None = None  # the engine's word for the tier
    lora_id: int | None = None  # vLLM's adapter id, which grows each time that an adapter is loaded

    @property
    def is_dense(self) -> bool:
        """Whether the hashes stand for consecutive blocks that cover all the tokens."""
        return 0 < len(self.tokens) == len(self.hashes) // 8 * self.block_size * TOKEN_BYTES


class Removed(Struct, gc=False):
    hashes: bytes
    tier: Tier | None = Tier.GPU  # None if unreadable: then it stands for every tier and group
    group: int = 0
    medium: str | None = None


class Cleared(Struct, tag="AllBlocksCleared", gc=False):
    pass


Event = Stored | Removed | Cleared


class Batch(Struct, gc=False):
    events: list[Event]
    rank: int = 0
    faults: tuple[str, ...] = ()  # why each event that was left out is unreadable
    torn: bool = False  # the whole batch is unreadable
    unread_stores: bool = False  # some of the faults were stores


_Count = Annotated[int, Meta(ge=0, le=1 << 30)]
_Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]


# The fields are in the order of vLLM's arrays. SGLang's arrays stop after `medium`.
class _Stored(Struct, tag="BlockStored", gc=False):
    block_hashes: list[int | bytes]
    parent_block_hash: int | bytes | None = None
    token_ids: Raw = Raw()
    block_size: Annotated[int, Meta(ge=0, le=1 << 20)] = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[Any] | None = None
    group_idx: _Count | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: _Count | None = None
    locality: Any = None


class _Removed(Struct, tag="BlockRemoved", gc=False):
    block_hashes: list[int | bytes]
    medium: str | None = None
    group_idx: _Count | None = None
    locality: Any = None


class _StoredMap(_Stored, tag="BlockStored"):
    cache_salt: str | None = None
    lookahead_token_ids: list[Any] | None = None


class _StoredArray(_Stored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(_Removed, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(Cleared, tag="AllBlocksCleared", array_like=True):
    pass


_MapEvent = _StoredMap | _Removed | Cleared
_ArrayEvent = _StoredArray | _RemovedArray | _ClearedArray


def _batch_decoder(event: Any) -> msgspec.msgpack.Decoder[Any]:
    fields: Any = [("time", Any), ("events", list[event]), ("rank", _Rank | None, None)]
    return msgspec.msgpack.Decoder(msgspec.defstruct("Batch", fields, array_like=True, gc=False))


_UNIFORM_BATCHES = _batch_decoder(_MapEvent), _batch_decoder(_ArrayEvent)
_ANY_BATCH = _batch_decoder(Raw)


def decode(payload: bytes) -> Batch:
    """Decode a batch. This never raises, and an unreadable event does not affect the others."""
    payload = merge_removals(payload)
    for decoder in _UNIFORM_BATCHES:
        try:
            wire = decoder.decode(payload)
        except _MALFORMED:
            continue
        return _convert(wire.events, wire.rank, [])
    try:
        wire = _ANY_BATCH.decode(payload)
    except _MALFORMED as error:
        return Batch([], faults=(str(error),), torn=True)
    faults: list[str] = []
    return _convert([_decode_one(raw, faults) for raw in wire.events], wire.rank, faults)


def tier_of(medium: str | None) -> Tier:
    return _TIERS.get(medium, Tier.EXTERNAL)


def mentions_removal(payload: bytes) -> bool:
    """Whether an unreadable batch seems to contain a removal or a clear."""
    return b"BlockRemoved" in payload or b"AllBlocksCleared" in payload


def _decode_one(raw: Raw, faults: list[str]) -> object:
    fields = None
    try:
        fields = msgspec.msgpack.decode(raw)
        form: Any = _ArrayEvent if isinstance(fields, list) else _MapEvent
        return msgspec.msgpack.decode(raw, type=form)
    except (*_MALFORMED, TypeError, OverflowError) as error:
        faults.append(str(error))
    # Skipping a removal would over-claim, so its hashes are removed from every tier and group.
    match fields:
        case ["BlockRemoved", [*hashes], *_] | {"type": "BlockRemoved", "block_hashes": [*hashes]}:
            return Removed(pack_hashes([h for h in hashes if isinstance(h, int | bytes)]), None)
        case ["BlockStored", *_] | {"type": "BlockStored"}:
            return _UNREAD_STORE
    return None


def _convert(wire_events: list[Any], rank: int | None, faults: list[str]) -> Batch:
    events: list[Event] = []
    sparse = unread = False
    for wire in wire_events:
        if isinstance(wire, _Removed):
            hashes = pack_hashes(wire.block_hashes)
            events.append(Removed(hashes, _tier(wire), wire.group_idx or 0, wire.medium))
        elif isinstance(wire, _Stored):
            try:
                events.append(stored := _stored(wire))
                sparse = sparse or not stored.is_dense
            except ValueError as error:
                faults.append(str(error))
                unread = True
        elif wire is _UNREAD_STORE:
            unread = True
        elif wire is not None:
            events.append(Cleared() if isinstance(wire, Cleared) else wire)
    ordered = _dense_first(events) if sparse else events
    return Batch(ordered, rank or 0, tuple(faults), unread_stores=unread)


def _tier(wire: _Stored | _Removed) -> Tier:
    tier = tier_of(wire.medium)
    return Tier.EXTERNAL if tier is Tier.DISK and wire.locality == "REMOTE" else tier


def _stored(wire: _Stored) -> Stored:
    tokens, pairs = pack_token_ids(wire.token_ids)
    count, size, tier = len(tokens) // TOKEN_BYTES, wire.block_size, _tier(wire)
    if tier is not Tier.GPU and size > 1 and count == len(wire.block_hashes) * size + 1:
        tokens, count = tokens[:-TOKEN_BYTES], count - 1  # LMCache adds the token after a chunk
    if count and (not size or count % size or count < len(wire.block_hashes) * size):
        raise ValueError(f"{count} tokens do not fill {len(wire.block_hashes)} blocks of {size}")
    stored = Stored(
        pack_hashes(wire.block_hashes),
        0 if wire.parent_block_hash is None else hash_id(wire.parent_block_hash),
        tokens,
        size,
        tier,
        wire.group_idx or 0,
        wire.kv_cache_spec_kind,
        wire.kv_cache_spec_sliding_window,
        lora=wire.lora_name,
        extra_keys=wire.extra_keys if wire.extra_keys and any(wire.extra_keys) else None,
        anonymous_lora=wire.lora_id is not None and not wire.lora_name,
        lookahead=pairs,
        medium=wire.medium,
        lora_id=wire.lora_id,
    )
    if isinstance(wire, _StoredMap):
        stored.salt = wire.cache_salt
        stored.lookahead = pairs or any(wire.lookahead_token_ids or ())
    return stored


def _dense_first(events: list[Event]) -> list[Event]:
    """Put dense stores first in each run, since window groups take their keys from those."""
    ordered: list[Event] = []
    for _, run in groupby(events, key=type):
        ordered += sorted(run, key=lambda event: isinstance(event, Stored) and not event.is_dense)
    return ordered
