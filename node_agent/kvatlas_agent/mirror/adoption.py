"""Learns the contents of a warm cache from the requests that are placed on it.

An **orphan** is a store event whose parent block the agent never saw, so its keys cannot be
computed. A **hint** from the server has the keys of a prompt that was just booked on this node. If
an orphan's tokens produce that prompt's last keys, the orphan is **adopted**: it gets its keys, and
its parent becomes an anchor for the prefix before it.

The same tokens could also be the end of another prompt. But a request that ran must have stored its
own end. So an adoption is on trial until the request's outcome is known. It is undone unless the
request ran, had something to store, and no other store event fits it equally well.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from kvatlas_agent.events.decode import Removed, Stored
from kvatlas_agent.mirror.chains import Chain, adapter_id
from kvatlas_agent.mirror.mirror import Mirror
from kvatlas_agent.mirror.orphans import Location, offsets_of, without_first
from kvatlas_core.index.planes import Tier
from kvatlas_core.keys import GRAIN, KEY_BYTES, key_at
from kvatlas_proto.v1 import uplink_pb2 as pb

_LATE_STORES = 64  # how many recent stores are kept, in case their hint arrives late
_MAX_HINTS = 512
_LONGEST_WAIT_S = 600.0  # how long a hint waits for its request's outcome


class _Trial(NamedTuple):
    location: Location
    roots: list[int]  # the block hashes that the adoption made anchors


@dataclass(slots=True, eq=False)
class _Hint:
    keys: bytes
    tokens: int
    lora: str
    since: int  # the node's last delta before the request was placed
    due_at: float
    ran: bool = False
    cached: int | None = None
    spent: bool = False  # the request's store event has been found, or is ambiguous
    candidate: Stored | None = None  # the first orphan that fitted this prompt
    trial: _Trial | None = None

    def ends(self, event: Stored) -> list[int]:
        """The token positions at which this prompt's stores may end, for the event's block size.

        The prompt's last whole block is stored at once, and the next when output has filled it.
        """
        if (event.lora or "") != self.lora or event.anonymous_lora:
            return []
        whole = self.tokens // event.block_size * event.block_size
        return sorted({whole // GRAIN * GRAIN, self.tokens // GRAIN * GRAIN})


class Adoptions:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._hints: dict[str, _Hint] = {}  # by booking id
        self._recent: deque[tuple[int, Stored, Chain | None]] = deque(maxlen=_LATE_STORES)
        self.expects_hints = True
        self._unkept = 0  # the last delta with a store that was not kept for a late hint
        self._era = mirror.era
        # The outcomes that would confirm these adoptions were sent to an earlier agent process.
        mirror.disown(mirror.state.on_trial)

    def hint(self, message: pb.Hint, now: float) -> None:
        self._follow_era()
        if message.booking_id in self._hints:
            self._judge(message.booking_id)
        keys, tokens = message.keys, message.tokens
        since = max(self._mirror.era_began, self._unkept)
        usable = message.sequence >= since and len(self._hints) < _MAX_HINTS
        if usable and len(keys) == tokens // GRAIN * KEY_BYTES:
            hint = _Hint(keys, tokens, message.lora, message.sequence, now + _LONGEST_WAIT_S)
            self._hints[message.booking_id] = hint
            self._look_back(hint)

    def outcome(self, message: pb.Outcome, due_at: float) -> None:
        """Record a request's outcome. It is judged at `due_at`, after events in flight arrive."""
        self._follow_era()
        if hint := self._hints.get(message.booking_id):
            hint.ran, hint.due_at = message.ran, due_at
            hint.cached = message.cached_tokens if message.HasField("cached_tokens") else None
            if hint.ran and not hint.spent:
                self._look_back(hint)

    def judge(self, now: float) -> bool:
        """Confirm or undo the adoptions of the hints that are due. True if there were any."""
        self._follow_era()
        due = [booking_id for booking_id, hint in self._hints.items() if hint.due_at <= now]
        for booking_id in due:
            self._judge(booking_id)
        return bool(due)

    def stored(self, event: Stored, chain: Chain | None, delta: int) -> None:
        """Check a GPU store event against the hints. `chain` has its keys, if they are known."""
        self._follow_era()
        if self.expects_hints or self._hints or chain is None:
            self._recent.append((delta, event, chain))
        else:
            self._unkept = delta
            self._recent.clear()
        if self._hints:
            self._examine(event, chain, list(self._hints.values()))

    def _follow_era(self) -> None:
        """Drop all hints after lost events or a clear, since their stores may never arrive."""
        if self._era != self._mirror.era:
            self._era = self._mirror.era
            self._hints.clear()
            self._recent.clear()

    def _look_back(self, hint: _Hint) -> None:
        for delta, event, chain in self._recent:
            if delta > hint.since:
                rivals = [other for other in self._hints.values() if delta > other.since]
                self._examine(event, chain, rivals if chain is None else [hint], hint)

    def _examine(
        self, event: Stored, chain: Chain | None, hints: list[_Hint], only: _Hint | None = None
    ) -> None:
        position = self._position(event)
        if position is None:
            return
        if chain is not None:
            for hint in hints:
                self._take_known(event, chain, position, hint)
        elif only is None or self._locate(event, only):
            self._take_orphan(event, position, hints)

    def _position(self, event: Stored) -> int | None:
        """The position of the event's attention group, or None if it cannot prove a prefix."""
        state = self._mirror.state
        for position, group in enumerate(state.groups if event.is_dense else ()):
            if (group.index, group.block_size) == (event.group, event.block_size):
                return position if state.proves_ancestors(group) else None
        return None

    def _take_known(self, event: Stored, chain: Chain, position: int, hint: _Hint) -> None:
        # A store that arrived before its hint may have been evicted since, and then proves nothing.
        blocks, first = self._mirror.tables[position], event.hashes[:KEY_BYTES]
        for end in (end for end in hint.ends(event) if offsets_of(event, hint.keys, end)):
            key = _key_at(hint, end)
            if _packed(key) in chain.keys:
                hint.spent = True
                if self._mirror.anchors[position].seen_holders(key) > 1:
                    self._undo(hint)
                elif event.parent and chain.named and blocks.holds(Tier.GPU, first):
                    self._mend(chain, position, hint)
            # The store's keys differ from the hint's, so an adoption on trial may have keyed it
            # wrongly.
            elif self._mirror.state.on_trial:
                self._undo(hint)

    def _take_orphan(self, event: Stored, position: int, hints: list[_Hint]) -> None:
        anchors = self._mirror.anchors[position]
        fits = [(hint, place) for hint in hints for place in self._locate(event, hint)]
        for hint, _ in fits:
            hint.candidate = hint.candidate or event
            hint.spent |= hint.candidate is not event
        unexplained = [
            (hint, place)
            for hint, place in fits
            if not (hint.spent or anchors.seen_holders(_key_at(hint, place.end)))
        ]
        if len({_key_at(hint, place.aligned) for hint, place in unexplained}) == 1:
            return self._adopt(*unexplained[0], position)
        # Ambiguous hints are given up. The exception is a single prompt that fits in several
        # places, since its outcome may yet show which is right.
        if len({hint for hint, _ in fits}) > 1 or not unexplained:
            for hint, _ in fits:
                if not (hint.trial and any(event is e for e in hint.trial.location.path)):
                    self._undo(hint)
        return None

    def _locate(self, event: Stored, hint: _Hint) -> list[Location]:
        for end in hint.ends(event):
            if places := self._mirror.orphans.locate(event, hint.keys, end):
                # A prefill stores from the engine's count of cached tokens to the prompt's end.
                span = hint.cached, hint.tokens // event.block_size * event.block_size
                return [p for p in places if (p.start, p.stop) == span] or places
        return []

    def _adopt(self, hint: _Hint, found: Location, position: int) -> None:
        mirror, root = self._mirror, found.path[0].parent
        known = mirror.anchors[position].get(root)
        if known and known.key != _key_at(hint, found.start):
            return
        skipped = (found.aligned - found.start) // found.path[0].block_size
        for first in found.path:
            if skipped <= len(first.hashes) // KEY_BYTES:
                break
            skipped -= len(first.hashes) // KEY_BYTES
        rest = without_first(first, skipped)
        parents, watched = {rest.parent}, {rest.parent, root}
        for event in mirror.orphans.take():
            if isinstance(event, Removed):
                if gone := watched.intersection(memoryview(event.hashes).cast("Q")):
                    mirror.remove(replace(event, hashes=b"".join(map(_packed, gone))))
                mirror.orphans.note(event)
                continue
            if event is found.path[0] and not known:
                self._anchor(root, position, hint, found.start)
            mirror.state.orphans -= (count := len(event.hashes) // KEY_BYTES)
            if (event := rest if event is first else event).parent not in parents:
                mirror.state.orphans += count
                mirror.orphans.keep(event)
                continue
            if event.parent == rest.parent:
                self._anchor(rest.parent, position, hint, found.aligned)
                if (own := self._position(event)) is not None:
                    self._anchor(rest.parent, own, hint, found.aligned)
            mirror.store(event)
            parents.update(memoryview(event.hashes).cast("Q"))
            watched.update(memoryview(event.hashes).cast("Q"))
        roots = [rest.parent] if known else list({root, rest.parent})
        hint.trial, hint.spent = _Trial(found, roots), True
        mirror.state.on_trial += roots

    def _mend(self, chain: Chain, position: int, hint: _Hint) -> None:
        """Claim any missing part of the prefix before a store whose keys match a hint."""
        at = hint.keys.find(_packed(chain.seed))
        if at >= 0:
            end = (at // KEY_BYTES + 1) * GRAIN
            keys = b"".join(map(_packed, self._block_keys(position, hint, end)))
            if self._mirror.tables[position].claims.held(Tier.GPU, keys) < len(keys) // KEY_BYTES:
                ending = self._mirror.tables[position].ending(chain.parent)
                self._anchor(chain.parent, position, hint, end + bool(ending and ending[1]))

    def _anchor(self, hash_id: int, position: int, hint: _Hint, end: int) -> None:
        keys, adapter = self._block_keys(position, hint, end), adapter_id(hint.lora)
        self._mirror.anchors[position].add(hash_id, keys, adapter, exact=end % GRAIN == 0)

    def _block_keys(self, position: int, hint: _Hint, end: int) -> list[int]:
        stride = self._mirror.groups[position].stride
        return list(memoryview(hint.keys).cast("Q")[stride - 1 : end // GRAIN : stride])

    def _judge(self, booking_id: str) -> None:
        hint, state = self._hints.pop(booking_id), self._mirror.state
        if trial := hint.trial:
            first, stored_end = trial.location.start, min(trial.location.end, hint.tokens - 1)
            if not (hint.ran and (hint.cached is None or first - GRAIN < hint.cached < stored_end)):
                self._undo(hint)
            state.on_trial = [root for root in state.on_trial if root not in trial.roots]

    def _undo(self, hint: _Hint) -> None:
        trial, hint.trial, hint.spent = hint.trial, None, True
        if trial:
            self._mirror.disown(trial.roots)


def _key_at(hint: _Hint, tokens: int) -> int:
    """The key of the last whole grain in the prompt's first `tokens` tokens."""
    return key_at(hint.keys, tokens // GRAIN - 1) if tokens >= GRAIN else 0


def _packed(number: int) -> bytes:
    return number.to_bytes(KEY_BYTES, "little")
