"""The prefixes that a pool's requests reuse, and what keeping them is worth."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from math import exp, inf
from typing import Final, NamedTuple

from kvatlas_core.arc import Arc
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match
from kvatlas_core.keys import KEY_BYTES, key_at

MAX_RANKED: Final = 256
TABLE_BYTES: Final = 4 << 20
_ENTRY_BYTES: Final = 512  # the memory of an entry, apart from its keys
_MEMORY_S: Final = 300.0  # hit rates are averaged over about this long
_MEMORY_ARRIVALS: Final = 256  # and shares of the traffic over about this many requests


@dataclass(slots=True, eq=False)
class Prefix:
    """The longest part of a prompt that any node had cached. Each request counts for one prefix."""

    keys: bytes
    tokens: int
    lora: str
    first_seen: float
    last_seen: float
    last_arrival: int  # the number of the request that last reused it
    hits: int = 1
    recent_hits: float = 1.0  # a count of hits that decays with time
    recent_arrivals: float = 1.0  # a count of hits that decays with each request to the pool
    hinted_at: float = -inf

    @property
    def request(self) -> Request:
        """A request whose prompt is just long enough to reuse the whole prefix."""
        return Request(self.keys, self.tokens + 1, self.lora)

    def hits_per_s(self, now: float) -> float:
        return self.recent_hits * exp(min(self.last_seen - now, 0) / _MEMORY_S) / _MEMORY_S

    def share(self, arrival: int) -> float:
        """The share of the pool's recent requests that reused this prefix."""
        fading = exp((self.last_arrival - arrival) / _MEMORY_ARRIVALS)
        return self.recent_arrivals * fading / _MEMORY_ARRIVALS


class Prefixes:
    """An ARC table, so that one-off prompts do not push out the prefixes that keep coming."""

    def __init__(self, grain: int) -> None:
        self._grain = grain
        self._table: Arc[bytes, Prefix] = Arc(TABLE_BYTES, max_ghosts=4096)
        self.arrivals = 0

    def __len__(self) -> int:
        return len(self._table)

    @property
    def nbytes(self) -> int:
        return self._table.weight

    def find(self, keys: bytes, grains: int) -> Prefix | None:
        return self._table.peek(keys[(grains - 1) * KEY_BYTES : grains * KEY_BYTES])

    def record(self, request: Request, grains: int, now: float) -> Prefix | None:
        """Count a request that found its first `grains` somewhere in the pool."""
        self.arrivals += 1
        if not grains:
            return None
        end = grains * KEY_BYTES
        last_key = request.keys[end - KEY_BYTES : end]
        if prefix := self._table.get(last_key):
            prefix.hits += 1
            prefix.recent_hits = prefix.hits_per_s(now) * _MEMORY_S + 1
            prefix.recent_arrivals = prefix.share(self.arrivals) * _MEMORY_ARRIVALS + 1
            prefix.last_seen, prefix.last_arrival = now, self.arrivals
        else:
            tokens = grains * self._grain
            prefix = Prefix(request.keys[:end], tokens, request.lora, now, now, self.arrivals)
            self._table.put(last_key, prefix, end + _ENTRY_BYTES)
        return prefix

    def most_valuable(self, now: float) -> list[Prefix]:
        prefixes = (prefix for _, prefix in self._table.items())
        return nlargest(MAX_RANKED, prefixes, key=lambda p: p.tokens * p.hits_per_s(now))


class PrefixValue(NamedTuple):
    key: int
    tokens: int
    hits: int
    age_s: float
    idle_s: float
    holders: list[str]
    saved_tokens_per_s: float


class NodeValue(NamedTuple):
    node: str
    lost_tokens_per_s: float


class Ranking(NamedTuple):
    prefixes: list[PrefixValue]  # most valuable first
    nodes: list[NodeValue]  # cheapest to remove first


def rank(fleet: Fleet, prefixes: Sequence[Prefix], matches: Sequence[Match], now: float) -> Ranking:
    """Rank prefixes by the prefill that they save, and nodes by what removing them would lose.

    A node's loss is the part of each prefix that it holds beyond the best node that remains.
    """
    staying = bytearray(fleet.index.slots)
    for slot, node in fleet.by_slot.items():
        staying[slot] = not node.health.drained
    values = []
    lost: defaultdict[int, float] = defaultdict(float)
    shared: defaultdict[int, float] = defaultdict(float)
    for prefix, match in zip(prefixes, matches, strict=True):
        rate = prefix.hits_per_s(now)
        grains = prefix.tokens // fleet.grain
        slots = [slot for slot in match.holders(grains) if slot in fleet.by_slot]
        for slot in slots:
            shared[slot] += rate * prefix.tokens / len(slots)
        if sum(staying[slot] for slot in slots) <= 1:
            for slot in slots:
                others = staying.copy()
                others[slot] = False
                lost[slot] += rate * (grains - match.longest(bytes(others))) * fleet.grain
        holders = sorted(fleet.by_slot[slot].id for slot in slots)
        key = key_at(prefix.keys, grains - 1)
        ages = now - prefix.first_seen, now - prefix.last_seen
        values.append(
            PrefixValue(key, prefix.tokens, prefix.hits, *ages, holders, rate * prefix.tokens)
        )
    values.sort(key=lambda value: -value.saved_tokens_per_s)
    nodes = sorted(fleet.nodes.values(), key=lambda n: (lost[n.slot], shared[n.slot], n.id))
    return Ranking(values, [NodeValue(node.id, lost[node.slot]) for node in nodes])
