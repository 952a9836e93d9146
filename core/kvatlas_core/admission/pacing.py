"""How `auto` stops a pool from thrashing: it spaces out the turns that are not cached.

A conversation's history survives between its turns only if the caches turn over slowly enough.
Uncached turns are what turns them over, so they get a fixed share of the pool's prefill time, and
the rest goes to cached turns. That bounds their wait too, to a multiple of what it would have been.

This pays only where most requests continue a conversation that paused briefly. Elsewhere the time
that it takes from uncached requests would stay unused, so it keeps out.
"""

from math import exp, inf
from typing import Final, NamedTuple

from cachetools import FIFOCache

from kvatlas_core.admission.thrash_control import ThrashControl
from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.keys import KEY_BYTES, key_at
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.retention import Sighting

_UNCACHED_SHARE: Final = 0.4  # of the pool's prefill time
# Pacing starts when both shares are above the first figure, and ends when either is below the
# second. It lowers the recomputed share by its own success, so that gap is wide.
_RECOMPUTED: Final = (0.4, 0.15)  # of the prefill
_CONTINUED: Final = (0.6, 0.45)  # of the prompt tokens
_CATCH_UP_S: Final = 0.1  # the queue is not looked at the very moment that a request is due
_SMALL_SHARE: Final = 0.01  # of a node's cache; a request that stores less is never paced
# A chat template may rewrite this many grains at a prompt's end in the next turn.
_REWRITTEN_GRAINS: Final = 2
_REMEMBERED: Final = 16_384


class _Turn(NamedTuple):
    position: int  # of a key near its prompt's end
    key: int
    tokens: int
    ended_at: float


class Pacing:
    def __init__(self, thrash_control: ThrashControl) -> None:
        self.is_on = False
        self._thrash_control = thrash_control
        self._turns: FIFOCache[int, _Turn] = FIFOCache(_REMEMBERED)  # by the number of its sighting
        self._prompt_tokens = self._continued_tokens = 0.0
        self._next_at = -inf

    def observe(self, arrival: Arrival, sighting: Sighting) -> None:
        """Call it for each placement."""
        request, capacity = arrival.request, max(arrival.estimates.capacity_tokens, 1)
        kept = exp(-2 * request.tokens / capacity)  # over about half of the caches
        self._prompt_tokens = self._prompt_tokens * kept + request.tokens
        self._continued_tokens = self._continued_tokens * kept + self._continued(arrival, sighting)
        continued = self._continued_tokens / max(self._prompt_tokens, 1)
        recomputed, level = self._thrash_control.recomputed_share, int(self.is_on)
        self.is_on = recomputed >= _RECOMPUTED[level] and continued >= _CONTINUED[level]

    def finished(self, booking: Booking, now: float) -> None:
        keys = booking.request.keys
        if (position := len(keys) // KEY_BYTES - 1 - _REWRITTEN_GRAINS) >= 0:
            turn = _Turn(position, key_at(keys, position), booking.request.tokens, now)
            self._turns[booking.sighting] = turn

    def throttles(self, arrival: Arrival) -> bool:
        demand = arrival.demand
        is_small = demand.new_tokens < _SMALL_SHARE * _node_tokens(arrival)
        return self.is_on and not (demand.is_warm or is_small)

    def is_due(self, now: float) -> bool:
        return not self.is_on or now >= self._next_at

    def released(self, arrival: Arrival, work: float) -> None:
        """A request that was sent on early, since its wait was over, delays no other."""
        if arrival.now >= self._next_at:
            work_per_s = arrival.estimates.averages.tokens_per_ms * 1000 * len(arrival.nodes)
            began = max(self._next_at, arrival.now - _CATCH_UP_S)
            self._next_at = began + work / work_per_s / _UNCACHED_SHARE

    def _continued(self, arrival: Arrival, sighting: Sighting) -> int:
        """The tokens of the turn that this request continues, if pacing could keep them cached."""
        request, estimates = arrival.request, arrival.estimates
        turn = self._turns.pop(sighting.earlier, None) if sighting.seen_tokens else None
        if not turn or turn.position >= len(request.keys) // KEY_BYTES:
            return 0
        # Another question on the same document shares as much, but is no longer.
        grew = request.tokens >= turn.tokens + _REWRITTEN_GRAINS * arrival.fleet.grain
        if not (grew and key_at(request.keys, turn.position) == turn.key):
            return 0
        # The time in which a node would overwrite its cache with prompts like this one.
        prefill_s = estimates.work(request.tokens, 0) / estimates.averages.tokens_per_ms / 1000
        turnover_s = prefill_s * _node_tokens(arrival) / request.tokens
        return turn.tokens if request.arrived_at - turn.ended_at <= turnover_s else 0


def _node_tokens(arrival: Arrival) -> float:
    return arrival.estimates.capacity_tokens / len(arrival.fleet.nodes)
