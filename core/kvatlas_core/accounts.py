"""Accounts for every prompt token that a pool places.

An entry is opened with a placement and settled once: by the engine's count if that is reported,
and otherwise by the prediction when the booking ends. Nothing is counted before, so totals only
grow.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from kvatlas_core.fleet import Fleet
from kvatlas_core.index import Match
from kvatlas_core.misses import Entry, divide
from kvatlas_core.node import Node, Role
from kvatlas_core.placement import Placement
from kvatlas_core.request import Request
from kvatlas_core.sightings import SKETCH_START, Sightings
from kvatlas_core.tally import Tally

WINDOW_S = 60.0
_PERIODS = 6  # the window moves on in this many steps
SAMPLE_S = 2.0
_SAMPLES = 450
LULL_REQUESTS = 5  # fewer prove nothing, since a request may be dropped before its prefill
_CROWD = 4  # bookings on a node, beside the new one
_SURE_STORE_TOKENS = 128  # computing this many, and two blocks, makes an engine store something
_DISTANCE_BITS = 4


class Sample(NamedTuple):
    """Totals at one moment."""

    at: float
    prompt_tokens: int
    hit_tokens: int


@dataclass(slots=True)
class Lull:
    """Requests that should have changed a node's keys, since those last changed."""

    sequence: int
    last_at: float
    due_at: float  # when the last of the first few ended
    requests: int = 1


class Accounts:
    def __init__(self, fleet: Fleet) -> None:
        self.history: deque[Sample] = deque(maxlen=_SAMPLES)
        self.lulls: dict[Node, Lull] = {}
        self._fleet = fleet
        self._sightings = Sightings()
        self._open: dict[str, Entry] = {}
        self._invalidated_at: dict[str, int] = {}  # an arrival, by adapter; "" for all prompts
        self._tally = Tally()
        self._period_began: float | None = None
        self._periods: deque[Tally] = deque(maxlen=_PERIODS - 1)
        self._window = Tally()  # the sum of those periods
        self._before = Tally()  # the sum of all periods but the current one

    def __len__(self) -> int:
        return len(self._open)

    def open(
        self,
        request: Request,
        match: Match,
        placement: Placement,
        sketch: int,
        earlier: Entry | None,
    ) -> None:
        """Call it once the request is booked. `earlier` is its taken entry, if this is a retry."""
        fleet, tally, sightings = self._fleet, self._tally, self._sightings
        grain, version, best = fleet.grain, request.version, placement.reused_grains
        node, expected = placement.chosen.node, placement.chosen.cached_tokens
        gpu, cpu, disk, external = match.reach(node.slot)
        reach = gpu * grain, cpu * grain, disk * grain, external * grain
        scope = hash(version) & 0xFFFF_FFFF
        seen, arrival, distance = sightings.see(request.keys, match.grains, scope, best)
        entry = Entry(
            node, request.tokens, reach, expected, best * grain, seen * grain, node.sequence
        )
        if seen > best:
            usable = fleet.derived(("usable", version), lambda: self._usable(version))
            marks = self._invalidated_at
            entry.best = max(best, match.longest(usable)) * grain
            entry.seen -= entry.seen % self._block_tokens(node)
            entry.invalidated = arrival <= max(marks.get("", 0), marks.get(request.lora, 0))
            entry.distance = distance * grain
        self._open[request.booking_id] = entry
        if earlier:  # It has been counted, and has not been seen before just because it saw itself.
            entry.seen = min(entry.seen, earlier.seen)
            entry.invalidated, entry.distance = earlier.invalidated, earlier.distance
            return
        if sketch and sightings.see_sketch(sketch) and max(seen, best) * grain < SKETCH_START:
            tally.diverged += 1
        tally.placements += 1
        tally.by_node[node.id] += 1
        if node.load.bookings > _CROWD:
            tally.crowded[node.id] += 1

    def take(self, booking_id: str) -> Entry | None:
        """Remove an entry without counting it, because its request is being placed anew."""
        return self._open.pop(booking_id, None)

    def move(self, booking_id: str, entry: Entry, node: Node, expected_tokens: int) -> None:
        """Put a taken entry back, on the node that its router went on to."""
        if node is not entry.node:
            entry.node, entry.expected = node, min(expected_tokens, entry.tokens)
            entry.reach, entry.sequence = (entry.expected,) * 4, node.sequence
        self._open[booking_id] = entry

    def settle(self, booking_id: str, cached_tokens: int | None = None) -> Entry | None:
        """None if there is nothing left to settle."""
        entry = self._open.pop(booking_id, None)
        if not entry:
            return None
        tally = self._tally
        tally.settled += 1
        tally.claimed_tokens += entry.reach[3]
        if cached_tokens is None:
            hit = entry.expected
        else:
            hit = min(cached_tokens, entry.tokens)
            self._compare(entry, hit)
        if evicted := divide(entry, hit, tally.buckets):
            tally.evicted_by_distance[_round_up(entry.distance)] += evicted
        return entry

    def served(self, booking_id: str, cached_tokens: int | None, now: float) -> None:
        """Settle a request that its router saw run, and expect its node to tell of it."""
        entry = self.settle(booking_id, cached_tokens)
        if not entry:
            return
        node, hit = entry.node, cached_tokens or 0
        computed = entry.tokens - max(entry.expected, hit)
        stored = computed >= _SURE_STORE_TOKENS and computed >= 2 * self._block_tokens(node)
        if stored or (hit and not node.info.groups):
            lull = self.lulls.get(node)
            if lull and lull.sequence == entry.sequence:
                lull.requests += 1
                lull.last_at = now
                if lull.requests <= LULL_REQUESTS:
                    lull.due_at = now
            else:
                self.lulls[node] = Lull(entry.sequence, now, now)

    def invalidate(self, adapter: str = "") -> None:
        """Prompts seen so far, of one adapter or of all, may have been lost to other weights."""
        if not adapter:
            self._invalidated_at.clear()
        self._invalidated_at[adapter] = self._sightings.arrivals

    def tick(self, now: float) -> None:
        """Call it about once a second, to move the window on and extend the history."""
        if self._period_began is None:
            self._period_began = now
        passed = int((now - self._period_began) * _PERIODS / WINDOW_S)
        if passed:
            self._period_began += passed * WINDOW_S / _PERIODS
            self._end_periods(passed)
            self.lulls = {n: s for n, s in self.lulls.items() if now - s.last_at < WINDOW_S}
        if not self.history or now - self.history[-1].at >= SAMPLE_S:
            total = self.total()
            self.history.append(Sample(now, total.prompt_tokens, total.hit_tokens))

    def total(self) -> Tally:
        """Since the start, without the breakdowns."""
        total = Tally()
        total.add_counts(self._before)
        total.add_counts(self._tally)
        return total

    def recent(self) -> Tally:
        """Over the window."""
        recent = Tally()
        recent.add(self._window)
        recent.add(self._tally)
        return recent

    def _end_periods(self, count: int) -> None:
        self._before.add_counts(self._tally)
        self._periods.append(self._tally)
        self._periods.extend(Tally() for _ in range(min(count - 1, _PERIODS)))
        self._tally, self._window = Tally(), Tally()
        for period in self._periods:
            self._window.add(period)

    def _compare(self, entry: Entry, hit: int) -> None:
        tally, health = self._tally, entry.node.health
        tally.reported += 1
        known = (health.synced or health.remote) and not (health.incomplete or health.silent)
        if hit and known and entry.node.info.groups:
            tally.confirmed_tokens += min(hit, entry.reach[3])
            if hit > entry.expected:
                tally.unpredicted += 1
                tally.unpredicted_tokens += hit - entry.expected

    def _usable(self, version: str) -> bytes:
        """The slots whose caches a request could use, whether or not they are eligible."""
        mask = bytearray(self._fleet.index.slots)
        for slot, node in self._fleet.by_slot.items():
            mask[slot] = self._fleet.serves(node, version) and node.info.role is not Role.DECODE
        return bytes(mask)

    def _block_tokens(self, node: Node) -> int:
        groups = node.info.groups
        return self._fleet.grain * (max(groups)[0] if groups else 1)


def _round_up(distance: int) -> int:
    """To a few significant bits, so that a tally holds few different distances."""
    shift = max(distance.bit_length() - _DISTANCE_BITS, 0)
    return -(-distance >> shift) << shift
