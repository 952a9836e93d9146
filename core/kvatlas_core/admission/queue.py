"""The admission queue that all routers of a pool share. It has no I/O and no clock.

A request is queued while no eligible node could start it soon, and its node is chosen only when it
is released. Call `release` whenever load has fallen, and every few hundredths of a second.
"""

from collections.abc import Callable, Iterator
from itertools import count, islice
from math import inf
from typing import Final, NamedTuple

from kvatlas_core.admission.backlog import QueuedRequests
from kvatlas_core.admission.forecast import Forecast
from kvatlas_core.admission.modes import MODES, new_throttle
from kvatlas_core.admission.node_demand import NodeDemand
from kvatlas_core.admission.queued_request import QueuedRequest, QueueOrder
from kvatlas_core.admission.readiness import Readiness
from kvatlas_core.admission.recomputation import Recomputation
from kvatlas_core.admission.tally import QueueTally
from kvatlas_core.fleet.node import Role
from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.filters import Eligible, NoCandidatesError
from kvatlas_core.placement.offers import PlacementResult
from kvatlas_core.placement.policy import Placer

MAX_QUEUED: Final = 65_536  # for a pool
# Added to every request's work, so that a tenant is charged even for fully cached prompts.
_LEAST_WORK: Final = 16.0
_REVIEW_S: Final = 0.1
_REVIEWED: Final = 32


class QueueRejectedError(Exception):
    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class QueueResult(NamedTuple):
    queued: QueuedRequest
    result: PlacementResult | QueueRejectedError | NoCandidatesError


class Queue:
    def __init__(self, placer: Placer, book: Callable[[Arrival], PlacementResult]) -> None:
        fleet, estimates = placer.fleet, placer.estimates
        self._placer, self._book = placer, book
        self._admission = placer.settings.admission
        self._mode = MODES[self._admission]
        self._backlog = QueuedRequests(self._new_order)
        self._forecast = Forecast(fleet, estimates.averages)
        self._numbers = count(1)
        self._reviewed_at, self._review_from = -inf, 0
        self.max_queued = MAX_QUEUED
        self.on_cancel: Callable[[Request, float], None] = lambda request, now: None
        self.waiting = self._backlog.waiting  # by booking id, oldest first
        self.readiness = Readiness(fleet, estimates, self._mode)
        self.recomputation, self.tally = Recomputation(), QueueTally()
        self.throttle = new_throttle(placer, self.recomputation)
        self.demand = NodeDemand(fleet, estimates.averages)
        # Whether the last `release` hit its limit, so that more requests may be ready.
        self.has_more = False

    @property
    def work(self) -> float:
        return self._backlog.work

    def admit(
        self, arrival: Arrival, match: Callable[[], Match]
    ) -> PlacementResult | QueuedRequest:
        """Place the request now or queue it. Raises QueueRejectedError if it cannot wait."""
        request, now, demand = arrival.request, arrival.now, arrival.demand
        self._follow_settings()
        if request.waited_s:
            self.readiness.note_failover(now)
        self.throttle.arrived(arrival, len(self.waiting))
        throttled, mask, tokens = (
            self.throttle.throttles(arrival),
            arrival.eligible.mask,
            demand.new_tokens,
        )
        holder = None if throttled else self.throttle.holder(arrival)
        if holder:  # its history is cached, but is not in use, so it needs free KV cache too
            mask, tokens = (1 << 8 * holder.slot).to_bytes(len(mask), "little"), request.tokens
        if not (self.waiting or throttled) and self.readiness.could_start(mask, tokens, now):
            placement = self._book(arrival)
            placement.waited_s = request.waited_s
            return placement
        queued = self._new(request, match, mask, demand.new_tokens, demand.family)
        turn_s = self._forecast.drain_s(self.work, len(arrival.nodes)) + self._mode.lead_ms / 1000
        queued.overdue_at = now + self._mode.patience * turn_s
        queued.new_tokens, queued.throttled, queued.awaits_holder = tokens, throttled, bool(holder)
        self._add(queued, now)
        first_in_line = not (self._backlog.work_before(queued) or self._throttled_are_starving(now))
        if first_in_line and (nodes := self._nodes_for(queued, 0, now)):
            costed = self._placer.cost(request, arrival.match, nodes, now)
            return self._dequeue_and_book(queued, costed)
        queued.expected_s = self._expected_s(queued, now)
        if refusal := self._past_limit(queued) or self._too_late(queued, now):
            if not self._mode.refuses:
                return self._dequeue_and_book(queued, arrival)
            raise self._refuse(queued, refusal, now)
        return queued

    def await_node(self, request: Request, match: Callable[[], Match], now: float) -> QueuedRequest:
        """Queue a request while the pool is out. Raises QueueRejectedError if the queue is full."""
        self._follow_settings()
        queued = self._new(request, match, b"", request.tokens, None)
        queued.expected_s = request.wait_s
        self.demand.unserved(now)
        self._add(queued, now)
        if refusal := self._past_limit(queued):
            raise self._refuse(queued, refusal, now)
        return queued

    def release(self, now: float, most: int = 64) -> list[QueueResult]:
        """Place or reject the requests that are due. Call it again while `has_more` is true."""
        self._follow_settings()
        outcomes: list[QueueResult] = []
        deadlines, is_out = self._backlog.deadlines, self.readiness.is_out and self._mode.queues
        steps = 0  # moving a request to the throttled queue also counts as a step
        while steps < most and self.waiting and not is_out and (step := self._next(now)):
            steps += 1
            if isinstance(step, QueueResult):
                outcomes.append(step)
        while self.waiting and len(outcomes) < most and deadlines[0][0] <= now:
            outcomes.append(self._time_out(deadlines[0][2], now))
        if self._mode.refuses and not is_out and now - self._reviewed_at >= _REVIEW_S:
            self._reviewed_at = now
            outcomes.extend(self._review(now))
        self.has_more = max(steps, len(outcomes)) >= most
        return outcomes

    def cancel(self, booking_id: str, now: float) -> QueuedRequest | None:
        if queued := self.waiting.get(booking_id):
            self._remove(queued, now)
            self.on_cancel(queued.request, now)
        return queued

    def count_of(self, tenant: str) -> int:
        return self._backlog.count_of(tenant)

    def expected_wait_s(self, arrival: Arrival, node_queue_s: float) -> float:
        """How long a request would wait for its prefill to begin, here and in its node's queue."""
        now, mask, tokens = arrival.now, arrival.eligible.mask, arrival.demand.new_tokens
        self._follow_settings()
        wait_s = max(self.readiness.soonest_s(mask, tokens, now), node_queue_s)
        if not self.waiting:
            return wait_s
        queued = self._new(arrival.request, lambda: arrival.match, mask, tokens, None)
        self._backlog.add(queued)
        work = self._backlog.work_before(queued)
        self._backlog.remove(queued, 0.0)
        return wait_s + self._forecast.drain_s(work, len(arrival.nodes))

    def needed_nodes(self, now: float) -> dict[Role, float]:
        return self.demand.needed_nodes(len(self.waiting), self.work, now)

    def front(self, count: int) -> list[QueuedRequest]:
        """Up to `count` requests from the front of each of the two queues."""
        queues = self._backlog.regular, self._backlog.throttled
        return [queued for queue in queues for queued in islice(queue.heads(), count)]

    def _next(self, now: float) -> QueueResult | QueuedRequest | None:
        """Release or throttle the next request, or return None if all must wait.

        A request that must wait reserves its eligible nodes against the requests behind it, so that
        it cannot starve.
        """
        first, second = self._backlog.regular, self._backlog.throttled
        if first and second:
            lead = next(second.heads()).request.priority - next(first.heads()).request.priority
            if lead < 0 or (self.throttle.goes_first(now) and not lead):
                first, second = second, first
        reserved = 0
        for fair_queue in (first, second):
            if not (first is self._backlog.throttled and self._throttled_are_starving(now)):
                reserved = 0
            for queued in fair_queue.heads():
                try:
                    nodes = self._nodes_for(queued, reserved, now)
                except NoCandidatesError as error:
                    self._remove(queued, now)
                    return QueueResult(queued, error)
                if nodes:
                    return self._reconsider(queued, nodes, now)
                reserved |= queued.awaited(self._placer.filter(queued.request).mask)
                if not self.readiness.could_any_start(reserved, now):
                    break
        return None

    def _throttled_are_starving(self, now: float) -> bool:
        return bool(self._backlog.throttled) and self.throttle.is_starving(now)

    def _nodes_for(self, queued: QueuedRequest, reserved: int, now: float) -> Eligible | None:
        """The unreserved nodes to choose among, or None if the request cannot start yet."""
        eligible = self._placer.filter(queued.request)
        mask = eligible.mask
        if reserved or queued.awaits_holder:
            mask = (queued.awaited(mask) & ~reserved).to_bytes(len(mask), "little")
        if queued.throttled:
            mask = self.throttle.open_nodes(mask, now)
        if not self.readiness.could_start(mask, queued.new_tokens, now):
            return None
        if mask == eligible.mask or queued.awaits_holder:
            return eligible
        return Eligible([n for n in eligible.nodes if mask[n.slot]], mask, eligible.degraded)

    def _reconsider(
        self, queued: QueuedRequest, nodes: Eligible, now: float
    ) -> QueueResult | QueuedRequest:
        """Place a request whose turn has come, after matching its prompt again.

        Its prefix may have been evicted while it waited. If it is now to be throttled, it moves to
        the throttled queue instead.
        """
        arrival = self._placer.cost(queued.request, queued.match(), nodes, now)
        if not queued.throttled and self.throttle.throttles(arrival):
            self._remove(queued, now)
            queued.throttled, queued.awaits_holder = True, False
            queued.mask = self._placer.filter(queued.request).mask
            self._add(queued, now)
            return queued
        return QueueResult(queued, self._dequeue_and_book(queued, arrival))

    def _time_out(self, queued: QueuedRequest, now: float) -> QueueResult:
        try:
            nodes = self._placer.filter(queued.request)
        except NoCandidatesError as error:
            self._remove(queued, now)
            self.tally.refusals += 1
            return QueueResult(queued, error)
        if self._mode.refuses:
            message = f"no node was ready for it within {queued.request.wait_s:g} s"
            refusal = QueueRejectedError(message, self._expected_s(queued, now))
            return QueueResult(queued, self._refuse(queued, refusal, now))
        arrival = self._placer.cost(queued.request, queued.match(), nodes, now)
        return QueueResult(queued, self._dequeue_and_book(queued, arrival))

    def _review(self, now: float) -> Iterator[QueueResult]:
        """Check a few queued requests, and reject those that can no longer meet their deadline.

        Other requests may have overtaken them since they arrived, or the pool may have slowed down.
        """
        deadlines = self._backlog.deadlines
        start = self._review_from if self._review_from < len(deadlines) else 0
        self._review_from = start + _REVIEWED
        for _, _, queued in deadlines[start : start + _REVIEWED]:
            queued.expected_s = self._expected_s(queued, now)
            if refusal := self._too_late(queued, now):
                self._review_from -= 1
                yield QueueResult(queued, self._refuse(queued, refusal, now))

    def _expected_s(self, queued: QueuedRequest, now: float) -> float:
        """How much longer the request will be queued, if nothing else arrives."""
        try:
            eligible = self._placer.filter(queued.request)
        except NoCandidatesError:
            return 1.0
        drain_s = self._forecast.drain_s(self._backlog.work_before(queued), len(eligible.nodes))
        return drain_s + self.readiness.soonest_s(eligible.mask, queued.new_tokens, now)

    def _too_late(self, queued: QueuedRequest, now: float) -> QueueRejectedError | None:
        estimates = self._placer.estimates
        needs_s = queued.expected_s + queued.work / estimates.averages.tokens_per_ms / 1000
        if now + needs_s <= queued.deadline or not (estimates.knows_speed and self._mode.refuses):
            return None
        message = (
            f"its first token would take about {now + needs_s - queued.arrived_at:.1f} s, and it "
            f"may wait {queued.request.wait_s:g} s"
        )
        return QueueRejectedError(message, min(needs_s - queued.request.wait_s, queued.expected_s))

    def _past_limit(self, queued: QueuedRequest) -> QueueRejectedError | None:
        message = self._backlog.why_full(queued.request.tenant, self.max_queued)
        return QueueRejectedError(message, queued.expected_s / 10) if message else None

    def _dequeue_and_book(self, queued: QueuedRequest, arrival: Arrival) -> PlacementResult:
        placement, now = self._book(arrival), arrival.now
        work = self._placer.estimates.work(queued.request.tokens, placement.chosen.cached_tokens)
        self._remove(queued, now, served=work + _LEAST_WORK)
        if queued.throttled:
            self.throttle.released(arrival, work)
        placement.waited_s = now - queued.arrived_at
        if placement.waited_s:
            self.tally.released(placement.waited_s, now)
        return placement

    def _refuse(
        self, queued: QueuedRequest, refusal: QueueRejectedError, now: float
    ) -> QueueRejectedError:
        self._remove(queued, now)
        self.tally.refusals += 1
        self.demand.refused(now)
        refusal.retry_after_s = max(refusal.retry_after_s, _REVIEW_S)
        return refusal

    def _new(
        self,
        request: Request,
        match: Callable[[], Match],
        mask: bytes,
        new_tokens: int,
        family: int | None,
    ) -> QueuedRequest:
        work = self._placer.estimates.work(request.tokens, request.tokens - new_tokens)
        return QueuedRequest(
            request=request,
            match=match,
            number=next(self._numbers),
            arrived_at=request.arrived_at,
            mask=mask,
            new_tokens=new_tokens,
            work=work + _LEAST_WORK,
            family=family,
        )

    def _add(self, queued: QueuedRequest, now: float) -> None:
        self._forecast.advance(now, backlogged=bool(self.waiting))
        if queued.throttled and not self._backlog.throttled:
            self.throttle.began(now)
        self._backlog.add(queued)

    def _remove(self, queued: QueuedRequest, now: float, served: float = 0.0) -> None:
        self._forecast.advance(now, backlogged=True, released=served * (now > queued.arrived_at))
        self._backlog.remove(queued, served)

    def _new_order(self) -> QueueOrder:
        return self._mode.new_order(self._placer.estimates.averages.tokens_per_ms * 1000)

    def _follow_settings(self) -> None:
        if self._admission is not self._placer.settings.admission:
            self._admission = self._placer.settings.admission
            self._mode = self.readiness.mode = MODES[self._admission]
            self.throttle = new_throttle(self._placer, self.recomputation)
            self._backlog.reorder()
