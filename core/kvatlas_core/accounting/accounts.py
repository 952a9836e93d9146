"""Accounts for every prompt token that a pool places.

Each placement opens a `Split`, which divides the prompt into hits and kinds of misses. A split is
settled once: by the engine's count of cached tokens if that is reported, and otherwise by the
prediction when the booking ends. Nothing is counted before that, so totals only grow.
"""

from collections import deque
from dataclasses import dataclass
from typing import Final

from kvatlas_core.accounting.seen_prompts import SKETCH_START, SeenPrompts
from kvatlas_core.accounting.split import Split
from kvatlas_core.accounting.totals import Tally
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Node, Role
from kvatlas_core.index import Match
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.offers import Offer
from kvatlas_core.placement.retention import Sighting

WINDOW_S: Final = 60.0
_PERIODS: Final = 6  # the window moves on in this many steps
# A node is missing events only after this many requests without any. Fewer prove nothing, since a
# request may be dropped before its prefill.
MISSING_EVENTS_REQUESTS: Final = 5
_BUSY_BOOKINGS: Final = 4  # a node with more bookings than this, including the new one, is busy
# A request that computes this many tokens, and at least two blocks, must store something.
_SURE_STORE_TOKENS: Final = 128


@dataclass(slots=True)
class MissingEvents:
    """Counts the requests that should have caused KV events since a node's keys last changed."""

    sequence: int
    last_at: float
    due_at: float  # when the last of the first MISSING_EVENTS_REQUESTS requests was served
    requests: int = 1


class Accounts:
    def __init__(self, fleet: Fleet) -> None:
        self.missing_events: dict[Node, MissingEvents] = {}
        self.unsettled: dict[str, Split] = {}  # by booking id
        self._fleet = fleet
        self._seen = SeenPrompts()
        # By adapter, the number of the last request before its invalidation. "" stands for all
        # prompts.
        self._invalidated_at: dict[str, int] = {}
        self._tally = Tally()
        self._period_began: float | None = None
        self._periods: deque[Tally] = deque(maxlen=_PERIODS - 1)
        self._window = Tally()  # the sum of those periods
        self._before = Tally()  # the sum of all periods but the current one

    def open(self, arrival: Arrival, chosen: Offer, with_distance: bool) -> Sighting:
        """Without `with_distance`, the reuse distance is counted only for a miss."""
        request, match, node = arrival.request, arrival.match, chosen.node
        earlier = self.unsettled.get(request.booking_id)  # if this is a retry
        tally, seen_prompts, version = self._tally, self._seen, request.version
        grain, best = self._fleet.grain, arrival.demand.grains
        scope = hash(version) & 0xFFFF_FFFF if version else 0
        seen, last, distance = seen_prompts.see(
            request.keys, match.grains, scope, 0 if with_distance else best
        )
        seen_tokens = (seen - seen % node.block_grains) * grain
        sighting = Sighting(seen_prompts.arrivals, seen_tokens, last, distance * grain)
        if seen > best:
            all_eligible = len(arrival.nodes) == len(self._fleet.nodes)
            elsewhere = 0 if all_eligible else self._longest_usable(match, version)
            seen -= seen % node.block_grains
            split = Split(request.tokens, grain, max(best, elsewhere), seen)
            split.distance = distance * grain
            if marks := self._invalidated_at:
                split.invalidated = last <= max(marks.get("", 0), marks.get(request.lora, 0))
        else:
            split = Split(request.tokens, grain, best, seen)
        split.put_on(node, match.reach(node.slot), chosen.cached_tokens)
        self.unsettled[request.booking_id] = split
        # A retry is not counted again, and its first attempt does not make its prompt a repeat.
        if earlier:
            split.seen = min(split.seen, earlier.seen)
            split.invalidated, split.distance = earlier.invalidated, earlier.distance
            return sighting
        resembles = request.sketch and seen_prompts.see_sketch(request.sketch)
        if resembles and seen * grain < SKETCH_START and best * grain < SKETCH_START:
            tally.diverged += 1
        tally.placements += 1
        tally.degraded += arrival.eligible.degraded
        if not request.tokens and request.session:
            tally.untokenized += 1
        tally.by_node[node.id] += 1
        if node.load.bookings > _BUSY_BOOKINGS:
            tally.crowded[node.id] += 1
        return sighting

    def refuse(self, booking_id: str, in_outage: bool = False) -> None:
        self.discard(booking_id)
        self._tally.refused += 1
        self._tally.refused_in_outage += in_outage

    def count_degraded(self, count: int) -> None:
        """Count placements that a router made by itself, without an answer from a server."""
        self._tally.degraded += count

    def move(self, booking_id: str, node: Node, expected_tokens: int) -> None:
        """Follow a request to the node that its router went on to."""
        if (split := self.unsettled.get(booking_id)) and node is not split.node:
            split.put_on(node, (expected_tokens // self._fleet.grain,) * 4, expected_tokens)

    def turn_away(self, booking_id: str) -> None:
        """The request was placed, but its engines refused it because they were full."""
        self.refuse(booking_id)
        self._tally.turned_away += 1

    def discard(self, booking_id: str) -> None:
        """No engine ran the request, so its tokens are neither hits nor misses."""
        self.unsettled.pop(booking_id, None)

    def settle_unobserved(self, booking_id: str) -> None:
        """Settle a request that nobody saw run."""
        if split := self.unsettled.pop(booking_id, None):
            split.settle(self._tally, None)

    def served(self, booking_id: str, cached_tokens: int | None, now: float) -> None:
        """Settle a request that its router saw run, and expect KV events from its node."""
        if not (split := self.unsettled.pop(booking_id, None)):
            return
        computed, node = split.settle(self._tally, cached_tokens), split.node
        grains = computed // self._fleet.grain
        stored = computed >= _SURE_STORE_TOKENS and grains >= 2 * node.block_grains
        if stored or (cached_tokens and not node.info.groups):
            missing = self.missing_events.get(node)
            if missing and missing.sequence == split.sequence:
                missing.requests += 1
                missing.last_at = now
                if missing.requests <= MISSING_EVENTS_REQUESTS:
                    missing.due_at = now
            else:
                self.missing_events[node] = MissingEvents(split.sequence, now, now)

    def invalidate(self, adapter: str = "") -> None:
        """Count later misses of the prompts seen so far as invalidated and not as evicted.

        This applies to one adapter's prompts, or by default to all.
        """
        if not adapter:
            self._invalidated_at.clear()
        self._invalidated_at[adapter] = self._seen.arrivals

    def tick(self, now: float) -> None:
        """Call it about once a second, to move the window on."""
        if self._period_began is None:
            self._period_began = now
        passed = int((now - self._period_began) * _PERIODS / WINDOW_S)
        if passed:
            self._period_began += passed * WINDOW_S / _PERIODS
            self._end_periods(passed)
            self.missing_events = {
                node: missing
                for node, missing in self.missing_events.items()
                if now - missing.last_at < WINDOW_S
            }

    def total(self) -> Tally:
        """The totals since the start, without the breakdowns by node and by reuse distance."""
        total = Tally()
        total.add_counts(self._before)
        total.add_counts(self._tally)
        return total

    def recent(self) -> Tally:
        """The totals of about the last WINDOW_S."""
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

    def _longest_usable(self, match: Match, version: str) -> int:
        """The longest cached prefix on any node of a usable version and role, eligible or not."""
        fleet = self._fleet

        def usable() -> bytes:
            mask = bytearray(fleet.index.slots)
            for slot, node in fleet.by_slot.items():
                mask[slot] = fleet.serves(node, version) and node.info.role is not Role.DECODE
            return bytes(mask)

        return match.longest(fleet.derived_for_requests(("usable", version), usable))
