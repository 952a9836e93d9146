"""Recent GPU stores under unknown parents, and where in a router's prompt they belong."""

import math
from collections import deque
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvatlas_agent.events.decode import Removed, Stored
from kvatlas_agent.mirror.chains import chain_of
from kvatlas_core.keys import GRAIN, KEY_BYTES, TOKEN_BYTES, key_at
from kvatlas_core.keys.chain import find_grain

_MAX_EVENTS = 1024
_MAX_BYTES = 32 << 20
_MAX_CANDIDATES = 8


class Location(NamedTuple):
    """Where a chain of orphans lies in a prompt. Positions are in tokens."""

    path: list[Stored]  # each is the parent of the next
    start: int
    aligned: int  # the first position from `start` on where both a block and a grain end
    end: int  # up to here, the prompt's keys and the orphans' tokens agree

    @property
    def stop(self) -> int:
        return self.start + sum(len(event.tokens) for event in self.path) // TOKEN_BYTES


class Orphans:
    """Keeps recent orphans and the removals that followed, to replay both after an adoption."""

    def __init__(self) -> None:
        self._events: deque[Stored | Removed] = deque()
        self._bytes = 0
        self._by_last_hash: dict[tuple[int, int], Stored] = {}

    def keep(self, event: Stored | Removed) -> None:
        self._events.append(event)
        self._bytes += _size(event)
        if isinstance(event, Stored):
            self._by_last_hash[_ending(event)] = event
        while self._events and (
            len(self._events) > _MAX_EVENTS
            or self._bytes > _MAX_BYTES
            or isinstance(self._events[0], Removed)
        ):
            oldest = self._events.popleft()
            self._bytes -= _size(oldest)
            if isinstance(oldest, Stored) and self._by_last_hash.get(_ending(oldest)) is oldest:
                del self._by_last_hash[_ending(oldest)]

    def note(self, removal: Removed) -> None:
        if self._events:
            self.keep(removal)

    def take(self) -> deque[Stored | Removed]:
        events, self._events, self._bytes, self._by_last_hash = self._events, deque(), 0, {}
        return events

    def locate(self, event: Stored, keys: bytes, end: int) -> list[Location]:
        """Where an orphan may lie in a prompt, if it has the grain that ends at `end`.

        Text that repeats itself fits in several places. The earliest few are returned, in order.
        """
        offsets = offsets_of(event, keys, end)
        path = self._path_to(event) if offsets else []
        first = end - GRAIN - sum(len(each.tokens) for each in path[:-1]) // TOKEN_BYTES
        fits = (_fit(path, first - at, keys, end) for at in offsets[::-1][:_MAX_CANDIDATES])
        return [found for found in fits if found]

    def _path_to(self, event: Stored) -> list[Stored]:
        path = [event]
        while len(path) <= len(self._events):  # an engine's parents could form a loop
            parent = self._by_last_hash.get((event.group, path[-1].parent))
            if parent is None or not parent.is_dense:
                break
            path.append(parent)
        return path[::-1]


def offsets_of(event: Stored, keys: bytes, end: int) -> list[int]:
    """Where a store has the tokens of the prompt's grain that ends at `end`."""
    grains = end // GRAIN
    if grains < 2:
        return []
    seed, key = key_at(keys, grains - 2), key_at(keys, grains - 1)
    return find_grain(event.tokens, seed, key, math.gcd(event.block_size, GRAIN))


def without_first(event: Stored, blocks: int) -> Stored:
    """The same store event without its first `blocks` blocks."""
    return replace(
        event,
        hashes=event.hashes[blocks * KEY_BYTES :],
        parent=key_at(event.hashes, blocks - 1) if blocks else event.parent,
        tokens=event.tokens[blocks * event.block_size * TOKEN_BYTES :],
        extra_keys=event.extra_keys and event.extra_keys[blocks:],
    )


def _fit(path: list[Stored], start: int, keys: bytes, end: int) -> Location | None:
    size = path[0].block_size
    step = math.lcm(size, GRAIN)
    aligned = -(-start // step) * step
    if start <= 0 or start % size or aligned >= end:
        return None
    rest = without_first(_joined(path), (aligned - start) // size)
    found = chain_of(rest, (key_at(keys, aligned // GRAIN - 1), b""), GRAIN, b"")
    expected = keys[aligned // GRAIN * KEY_BYTES :]
    agree = found.keys[: len(expected)] == expected[: len(found.keys)]
    return Location(path, start, aligned, end) if agree else None


def _joined(path: list[Stored]) -> Stored:
    extra_keys: list[Any] = []
    for each in path if any(each.extra_keys for each in path) else ():
        extra_keys += each.extra_keys or [None] * (len(each.hashes) // KEY_BYTES)
    hashes, tokens = b"".join(e.hashes for e in path), b"".join(e.tokens for e in path)
    return replace(path[0], hashes=hashes, tokens=tokens, extra_keys=extra_keys)


def _ending(event: Stored) -> tuple[int, int]:
    return event.group, int.from_bytes(event.hashes[-KEY_BYTES:], "little")


def _size(event: Stored | Removed) -> int:
    return len(event.hashes) + (len(event.tokens) if isinstance(event, Stored) else 0)
