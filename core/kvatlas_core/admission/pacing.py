"""The throttle of `auto`: it stops a pool from thrashing by spacing out its uncached turns.

A conversation's history survives between its turns only if the caches turn over slowly enough.
Uncached turns are what turns them over. So once conversations lose their history, uncached turns
get only a share of the pool's prefill time. The share grows while little is lost, and pacing ends
when it has reached all of the time. It never falls below a floor, which bounds their wait to about
twice what it would have been.

This pays only where most turns are soon continued. Elsewhere the time that it takes from uncached
requests would stay unused, so it keeps out.
"""

from math import inf
from typing import Final

from kvatlas_core.admission.conversations import Conversations
from kvatlas_core.admission.throttle import Throttle
from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Node
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.estimates import Estimates

_LEAST_SHARE: Final = 0.5  # of the pool's prefill time, for uncached turns
_GAIN: Final = 0.2  # how far that share moves in one turnover of the caches
_TOLERATED_LOSS: Final = 0.06  # of the history of the turns that are continued
# The share of turns that must be continued for pacing to start, and for it to go on.
_CONTINUED_TO_START: Final = 0.6
_CONTINUED_TO_GO_ON: Final = 0.4
# A turn that has lost this much of its prompt is paced, like one that is not cached at all.
_EVICTED: Final = 0.2
# Conversations are followed for this long after a backlog. A pool without one needs no pacing.
_WATCH_S: Final = 60.0
_CATCH_UP_S: Final = 0.1  # the queue is not looked at the very moment that a request is due
_SMALL_SHARE: Final = 0.01  # of a node's cache; a request that stores less is never paced


class Pacing(Throttle):
    def __init__(self, fleet: Fleet, estimates: Estimates) -> None:
        self._fleet, self._estimates = fleet, estimates
        self._conversations = Conversations(fleet.grain)
        self._share = 1.0
        self._next_at = self._watch_until = -inf

    @property
    def is_on(self) -> bool:
        return self._share < 1

    def arrived(self, arrival: Arrival, backlog: int) -> None:
        request, now, conversations = arrival.request, arrival.now, self._conversations
        if backlog:
            self._watch_until = now + _WATCH_S
        if now > self._watch_until:
            self._share = 1.0
            return
        conversations.arrived(request, request.tokens - arrival.demand.new_tokens, now)
        needed = _CONTINUED_TO_GO_ON if self.is_on else _CONTINUED_TO_START
        if conversations.continued_share < needed:
            self._share = 1.0
        elif not self.is_on and conversations.lost_share > _TOLERATED_LOSS:
            self._share = _LEAST_SHARE

    def finished(self, booking: Booking, now: float) -> None:
        request, estimates = booking.request, self._estimates
        if now <= self._watch_until and request.tokens:
            # The time in which a node would overwrite its cache with prompts like this one.
            prefill_s = estimates.work(request.tokens, 0) / estimates.averages.tokens_per_ms / 1000
            turnover_s = prefill_s * booking.node.load.size_tokens / request.tokens
            self._conversations.ended(request, now + turnover_s, estimates.capacity_tokens)

    def throttles(self, arrival: Arrival) -> bool:
        if not self.is_on:
            return False
        demand = arrival.demand
        if demand.new_tokens < _SMALL_SHARE * self._estimates.capacity_tokens / len(
            self._fleet.nodes
        ):
            return False
        lost = arrival.request.history_tokens - (demand.tokens - demand.new_tokens)
        return not demand.is_warm or lost >= _EVICTED * demand.tokens

    def holder(self, arrival: Arrival) -> Node | None:
        """In an engine's queue, the prefills ahead of a turn could evict its history unnoticed.

        So it waits here until its node is ready, and is then matched again.
        """
        return arrival.cheapest(1)[0] if self.is_on and arrival.request.history_tokens else None

    def released(self, arrival: Arrival, work: float) -> None:
        if not self.is_on:
            return
        estimates = self._estimates
        # A request that was sent on early, since its wait was over, delays no other.
        if arrival.now >= self._next_at:
            work_per_s = estimates.averages.tokens_per_ms * 1000 * len(arrival.nodes)
            began = max(self._next_at, arrival.now - _CATCH_UP_S)
            self._next_at = began + work / work_per_s / self._share
        turnovers = arrival.demand.new_tokens / max(estimates.capacity_tokens, 1)
        slack = 1 - self._conversations.lost_share / _TOLERATED_LOSS
        self._share = max(self._share + _GAIN * turnovers * slack, _LEAST_SHARE)

    def open_nodes(self, mask: bytes, now: float) -> bytes:
        return mask if self._is_due(now) else bytes(len(mask))

    def goes_first(self, now: float) -> bool:
        return self._is_due(now)

    def is_starving(self, now: float) -> bool:
        return self._is_due(now)

    def _is_due(self, now: float) -> bool:
        return not self.is_on or now >= self._next_at
