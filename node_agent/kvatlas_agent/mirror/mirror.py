"""What one node's cache holds, as far as its events prove. Under-claiming is the safe side."""

import math
from collections.abc import Set
from typing import NamedTuple

from msgspec.structs import replace

from kvatlas_agent.events.decode import Removed, Stored, tier_of
from kvatlas_agent.events.msgpack import split_hashes
from kvatlas_agent.mirror import scans
from kvatlas_agent.mirror.anchors import Anchors
from kvatlas_agent.mirror.blocks import Blocks
from kvatlas_agent.mirror.chains import Chain, adapter_id, chain_of, ending_of
from kvatlas_agent.mirror.offloads import AGES, MAX_PIECES, Offloads
from kvatlas_agent.mirror.orphans import Orphans
from kvatlas_agent.mirror.state import FULL_ATTENTION, SLIDING_WINDOW, GroupState, MirrorState
from kvatlas_agent.mirror.windows import kept_runs
from kvatlas_core.index import MAX_GROUPS
from kvatlas_core.index.planes import Tier
from kvatlas_core.keys import GRAIN, KEY_BYTES, root_seed

EVERY_ADAPTER = ""  # in a ban, stands for all adapters; no real adapter has this name

_UNSEEN_PARENT = "a parent that was never seen"  # in place of a salt
_NEVER_REUSED = {"encoder_only_attention", "cross_attention"}

_ORPHANED = "the engine stored blocks whose prefix the agent never saw"
_DISPUTED = "the engine missed blocks that it had announced, so they were withdrawn"


class Change(NamedTuple):
    tier: int
    group: int
    removed: bytes
    added: bytes


class Mirror:
    def __init__(self, secret: bytes = b"", state: MirrorState | None = None) -> None:
        self._secret = secret
        self.state = state or MirrorState()
        self._clock = 1
        self.era = 0  # grows whenever events may have been missed, or the cache was emptied
        self.stored_adapters: set[str] = set()  # the adapters with stores since the last `publish`
        # Key blocks whose parent was never seen as if all such parents were one. No router can
        # match those keys, but two nodes that compute the same text after a warm prefix agree.
        self.guesses_parents = False
        self.guessed_parents = 0
        self._start_tables()

    def store(self, event: Stored) -> Chain | None:
        """Apply a store event. Returns its keys if it is on the GPU and they could be computed."""
        position = self._position_for(event)
        if position is None:
            return None
        state, group, blocks = self.state, self.state.groups[position], self.tables[position]
        if event.lora:
            self.stored_adapters.add(event.lora)
            state.adapters_seen = True
        # The engine reuses only whole blocks, so a match may overstate the hit by up to a block.
        if event.lookahead or blocks.size != group.block_size:
            state.slack_tokens = max(state.slack_tokens, group.block_size)
        if event.extra_keys and any(keys and keys != [event.lora] for keys in event.extra_keys):
            state.gpu_first = True
        if event.tier is Tier.GPU:
            return self._store_on_gpu(event, group, blocks)
        self.offloads.store(event, group, blocks, self._clock)
        return None

    def remove(self, event: Removed) -> None:
        for position, group in enumerate(self.state.groups):
            blocks = self.tables[position]
            for tier, pieces in group.pieces.items():
                if event.tier is not None and (event.tier != tier or event.group != group.index):
                    continue
                if tier == Tier.GPU:
                    blocks.remove(tier, split_hashes(event.hashes, pieces))
                    self.anchors[position].release(event.hashes)
                else:
                    self.offloads.remove(tier, event.hashes, pieces, blocks)
        if not event.tier:
            self.orphans.note(event)

    def clear(self) -> None:
        """Forget every block. The engine's groups stay as they are."""
        state = self.state
        state.incomplete_reason, state.passed_over, state.orphans, state.on_trial = "", "", 0, []
        self._start_tables()

    def reset(self) -> None:
        """Forget every block and the attention groups too, because the engine has restarted."""
        before, self.state = self.state, MirrorState()
        self.state.shared_store, self.state.shared_media = before.shared_store, before.shared_media
        self.state.lasting_tiers = {tier for tier in before.lasting_tiers if tier >= Tier.DISK}
        self._start_tables()

    def withdraw_all(self, reason: str) -> None:
        """Claim nothing, but keep the keys, so that later stores can prove blocks resident."""
        self.disown(self.state.on_trial)
        for blocks in self.tables:
            blocks.withdraw_all()
        self._start_helpers()
        self.state.incomplete_reason = reason
        self._publish_all = self.needs_checkpoint = True

    def withdraw(self, keys: bytes, since: int) -> int:
        """Give up GPU claims, except those that the engine has stored again after `since`."""
        inferred = sum(anchors.withdraw(keys) for anchors in self.anchors)
        if inferred:
            self.state.incomplete_reason = self.state.incomplete_reason or _DISPUTED
        return inferred + sum(blocks.withdraw(keys, since) for blocks in self.tables)

    def disown(self, roots: list[int]) -> None:
        """Forget all blocks that descend from these hashes, since their keys may be wrong."""
        for blocks, anchors in zip(self.tables, self.anchors, strict=True) if roots else ():
            below = scans.descendants(blocks, set(roots))
            for tier in Tier:
                blocks.drop(tier, below)
            anchors.release(below + b"".join(root.to_bytes(8, "little") for root in roots))
        self.state.on_trial = [root for root in self.state.on_trial if root not in roots]

    def ban(self, adapters: Set[str]) -> None:
        """Make these adapters' blocks unmatchable, in one pass. `EVERY_ADAPTER` stands for all."""
        ids = None if EVERY_ADAPTER in adapters else set(map(adapter_id, adapters))
        for blocks, anchors in zip(self.tables, self.anchors, strict=True) if adapters else ():
            blocks.ban(ids)
            anchors.ban(ids)
        if adapters:
            self.orphans.take()
            self.offloads.forget_recent()
        self.state.gpu_first = True

    def forget_adapter(self, name: str) -> None:
        """Forget an adapter's blocks.

        Unlike after a ban, they can be learned again from traffic.
        """
        for blocks, anchors in zip(self.tables, self.anchors, strict=True):
            hashes = scans.of_adapter(blocks, adapter_id(name))
            for tier in Tier:
                blocks.drop(tier, hashes)
            anchors.release_adapter(adapter_id(name))
        self.offloads.forget_recent()
        self.state.gpu_first = True

    def share(self, store: str, media: frozenset[str]) -> None:
        """Set the shared store and its media. Saved claims are dropped from tiers that change."""
        state = self.state
        moved = {tier_of(medium) for medium in media ^ state.shared_media}
        if state.shared_store and (store != state.shared_store or moved):
            moved.add(Tier.EXTERNAL)
        for tier in moved:
            self.offloads.drop_tier(tier)
        state.shared_store, state.shared_media = store, media

    def age(self) -> None:
        """Age the claims on tiers that report no removals. Call it `AGES` times in each TTL."""
        self.offloads.age()
        self._orphans_age += 1
        self.state.passed_over_age += bool(self.state.passed_over)
        if self.state.passed_over_age > AGES:
            self.state.passed_over, self.state.passed_over_age = "", 0

    def set_clock(self, clock: int) -> None:
        """Set the delta number that later stores are stamped with, which `withdraw` compares."""
        self._clock = clock
        for blocks in self.tables:
            blocks.clock = clock

    def publish(self) -> tuple[bool, list[Change]]:
        """Returns whether the servers must first drop every key, and the changes to apply."""
        self.stored_adapters.clear()
        changes = [
            Change(tier, group, removed, added)
            for group, blocks in enumerate(self.tables)
            for tier, removed, added in blocks.claims.publish()
        ]
        everything, self._publish_all = self._publish_all, False
        return everything, self.published() if everything else changes

    def published(self) -> list[Change]:
        return [
            Change(tier, group, b"", keys)
            for group, blocks in enumerate(self.tables)
            for tier in Tier
            if (keys := blocks.claims.keys(tier))
        ]

    def digest(self) -> int:
        digest = 0
        for group, blocks in enumerate(self.tables):
            digest ^= blocks.claims.digest(group)
        return digest

    def claimed(self, tier: Tier) -> int:
        return sum(blocks.claims.count(tier) for blocks in self.tables)

    @property
    def gpu_tokens(self) -> int:
        """The tokens claimed on the GPU, in the group that claims fewest."""
        return min((t.claims.count(Tier.GPU) * max(t.size, GRAIN) for t in self.tables), default=0)

    @property
    def incomplete_reason(self) -> str:
        doubts = any(blocks.doubts for blocks in self.tables)
        return self.state.incomplete_reason or (_DISPUTED if doubts else "")

    @property
    def meets_orphans(self) -> bool:
        """Whether stores under unknown parents arrived recently, or are certain to arrive."""
        return self._orphans_age < 2 or any(anchors.inexact for anchors in self.anchors)

    def is_empty(self) -> bool:
        unknown = self.state.incomplete_reason or self.state.orphans
        return not unknown and all(blocks.is_empty() for blocks in self.tables)

    def _start_tables(self) -> None:
        self.tables = [Blocks(group.size) for group in self.state.groups]
        self._start_helpers()
        self._layout_changed()

    def _start_helpers(self) -> None:
        """Reset the anchors, orphans and offloads, which are valid only if no event was missed."""
        self.era, self.era_began = self.era + 1, self._clock
        self.anchors = [Anchors(blocks) for blocks in self.tables]
        self.orphans, self._orphans_age = Orphans(), 2
        self.offloads = Offloads(self.state, self.tables, self._secret)

    def _layout_changed(self) -> None:
        self.groups = tuple(group.needs for group in self.state.groups)
        self._positions = {group.index: i for i, group in enumerate(self.state.groups)}
        self._publish_all = self.needs_checkpoint = True
        self.set_clock(self._clock)

    def _position_for(self, event: Stored) -> int | None:
        """The position of a store's attention group, which is added if new.

        None skips the store.
        """
        groups, on_gpu = self.state.groups, event.tier is Tier.GPU
        position = self._positions.get(event.group)
        if position is not None:
            known = groups[position]
            if not (on_gpu and event.tokens):
                return position
            if event.block_size == known.block_size:
                known.from_gpu = True
                return position
            if known.from_gpu and event.block_size < known.block_size:
                self.state.pass_over(event, "they are parts of blocks, which end between keys")
                return None
        elif event.kind in _NEVER_REUSED:
            return None
        elif len(groups) == MAX_GROUPS:
            self.state.pass_over(event, f"the model has more than {MAX_GROUPS} attention groups")
            return None
        elif not event.block_size or not (on_gpu or event.tokens):
            self.state.pass_over(event, "the agent never saw them on the GPU")
            return None
        else:
            position = len(groups)
        group = GroupState(event.group, event.block_size, event.kind, event.window_tokens, on_gpu)
        groups[position : position + 1] = [group]
        self.tables[position : position + 1] = [Blocks(group.size)]
        self.anchors[position : position + 1] = [Anchors(self.tables[position])]
        self._layout_changed()
        return position

    def _store_on_gpu(self, event: Stored, group: GroupState, blocks: Blocks) -> Chain | None:
        pieces = group.pieces.setdefault(Tier.GPU, group.block_size // blocks.size)
        if pieces > MAX_PIECES or event.block_size not in (0, group.block_size):
            self.state.pass_over(event, f"their size is {event.block_size} tokens")
            return None
        hashes = split_hashes(event.hashes, pieces)
        once = not event.parent and self._may_repeat(blocks, event, hashes)
        if self.state.proves_ancestors(group):
            blocks.heal(event.parent)
        ending = self._ending(blocks, event.parent) if event.parent else None
        if self.guesses_parents and event.parent and event.is_dense and not ending:
            ending = root_seed(event.lora, _UNSEEN_PARENT), b""
            self.guessed_parents += 1
        if event.is_dense and (ending or not event.parent):
            chain = chain_of(event, ending, blocks.size, self._secret)
            blocks.store(Tier.GPU, hashes, chain, once)
            self.offloads.note_gpu_store(event, chain)
            return chain
        if runs := self._runs(event, group, ending):
            for run, chain in runs:
                blocks.store(Tier.GPU, run, chain, once)
            unknown = (len(hashes) - sum(len(run) for run, _ in runs)) // KEY_BYTES
        else:
            unknown = math.ceil(blocks.store_known(Tier.GPU, hashes, self.tables, once) / pieces)
        if unknown:
            self.state.orphans += unknown
            self.state.incomplete_reason = self.state.incomplete_reason or _ORPHANED
            if unknown == len(event.hashes) // KEY_BYTES:
                self.orphans.keep(event)
                self._orphans_age = 0
        return None

    def _may_repeat(self, blocks: Blocks, event: Stored, hashes: bytes) -> bool:
        """Whether a store without a parent may be announcing cached blocks again, and no new copy.

        vLLM repeats announcements on request, and sends no extra removal for them. Only a model
        with several attention groups has reason to recompute a cached prefix. If part of the cache
        is unknown, blocks that look new may be repeats as well.
        """
        if self.state.incomplete_reason or blocks.doubts or not event.tokens:
            return True
        return len(self.tables) == 1 and blocks.holds(event.tier, hashes)

    def _ending(self, own: Blocks, parent: int) -> tuple[int, bytes] | None:
        anchored = (anchors.ending(parent) for anchors in self.anchors)
        return ending_of(parent, own, self.tables) or next(filter(None, anchored), None)

    def _runs(
        self, event: Stored, group: GroupState, ending: tuple[int, bytes] | None
    ) -> list[tuple[bytes, Chain]]:
        """The keys of the blocks that a sliding-window group kept, as runs of consecutive blocks.

        This is needed only if the full-attention groups have larger blocks, and so lack some of the
        hashes.
        """
        size = group.block_size
        if group.kind not in SLIDING_WINDOW or size % GRAIN:
            return []
        others = [g.block_size for g in self.state.groups if g.kind in FULL_ATTENTION]
        if not event.tokens or min(others, default=0) <= size or (event.parent and not ending):
            return []

        def key_of(hash_id: int) -> int:
            return next((found[0] for t in self.tables if (found := t.ending(hash_id))), 0)

        # The extra keys cover only the kept blocks, so their positions are unknown.
        chain = chain_of(replace(event, extra_keys=None), ending, size, self._secret)
        return list(kept_runs(event.hashes, chain, size, group.needs.window, key_of))
