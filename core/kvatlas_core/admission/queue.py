"""The admission queue that all routers of a pool share. It has no I/O and no clock.

A request is queued while no eligible node could start it soon, and its node is chosen only when it
is released. Call `release` whenever load has fallen, and every few hundredths of a second.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count, islice
from math import inf
from typing import Final, NamedTuple

from sortedcontainers import SortedList

from kvatlas_core.admission.by_arrival import ByArrival
from kvatlas_core.admission.by_prefix import ByPrefix
from kvatlas_core.admission.fair_queue import FairQueue, bits
from kvatlas_core.admission.forecast import Forecast
from kvatlas_core.admission.node_demand import NodeDemand
from kvatlas_core.admission.pacing import Pacing
from kvatlas_core.admission.queued_request import QueuedRequest, QueueOrder
from kvatlas_core.admission.tally import QueueTally
from kvatlas_core.admission.thrash_control import ThrashControl
from kvatlas_core.fleet.node import Role
from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.filters import Eligible, NoCandidatesError, barred
from kvatlas_core.placement.offers import PlacementResult
from kvatlas_core.placement.policy import Placer
from kvatlas_core.placement.settings import Admission

# The limit for a pool. One tenant may use a quarter of it, and a quarter of the byte limit.
MAX_QUEUED: Final = 65_536
# The bytes of keys allowed per queued request, on average. That is a prompt of 16,384 tokens.
_BYTES_EACH: Final = 8_192
# Added to every request's work, so that a tenant is charged even for fully cached prompts.
_LEAST_WORK: Final = 16.0
# After a failover, releases pause for this long, so that the requests that were queued on the other
# server can arrive here and take their places in line.
_FAILOVER_PAUSE_S: Final = 0.5
# A node is ready for another request this long before its prefill queue ends. `auto` leaves engines
# more of a queue, since it must never make one wait for work.
_LEAD_MS: Final = 100.0
_AUTO_LEAD_MS: Final = 500.0
# In the order by prefix, a second of waiting counts as this many seconds less prefill.
_BATCH_AGEING: Final = 0.002
_AUTO_AGEING: Final = 0.01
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
        self.max_queued = MAX_QUEUED
        self.thrash_control, self.tally = ThrashControl(), QueueTally()
        self.pacing = Pacing(self.thrash_control)
        self.demand = NodeDemand(placer.fleet, placer.estimates.averages)
        self.forecast = Forecast(placer.fleet, placer.estimates.averages)
        self.waiting: dict[str, QueuedRequest] = {}  # by booking id, oldest first
        self.work = 0.0
        # Whether the last `release` hit its limit, so that more requests may be ready.
        self.has_more = False
        self._placer, self._book = placer, book
        self._mode = placer.settings.admission
        self._regular, self._throttled = FairQueue(self._new_order), FairQueue(ByArrival)
        self._deadlines: SortedList[tuple[float, int, QueuedRequest]] = SortedList()
        self._counts: Counter[str | None] = Counter()  # by tenant; None for all
        self._bytes: Counter[str | None] = Counter()
        self._numbers = count(1)
        self._paused_until = self._last_failover_at = self._reviewed_at = -inf
        self._review_from = 0

    def admit(
        self, arrival: Arrival, match: Callable[[], Match]
    ) -> PlacementResult | QueuedRequest:
        """Place the request now or queue it. Raises QueueRejectedError if it cannot wait."""
        request, now, demand = arrival.request, arrival.now, arrival.demand
        self._follow_settings(now)
        if request.waited_s:
            if now - self._last_failover_at > 4 * _FAILOVER_PAUSE_S:
                self._paused_until = now + _FAILOVER_PAUSE_S
            self._last_failover_at = now
        throttled = self._throttles(arrival)
        mask = arrival.eligible.mask
        if not (self.waiting or throttled) and self._could_start(mask, demand.new_tokens, now):
            placement = self._book(arrival)
            placement.waited_s = request.waited_s
            return placement
        queued = self._enqueue(
            request, match, mask, demand.new_tokens, demand.family, throttled, now
        )
        work_ahead = self._queue_of(queued).work_before(queued)
        first_in_line = not (work_ahead or self._throttled_are_starving(now))
        if first_in_line and (nodes := self._nodes_for(queued, 0, now)):
            costed = self._placer.cost(request, arrival.match, nodes, now)
            return self._dequeue_and_book(queued, costed)
        if refusal := self._past_limit(queued, now) or self._too_late(queued, now):
            if self._mode is Admission.AUTO:
                return self._dequeue_and_book(queued, arrival)
            self.demand.offered(queued.work, now)
            raise self._refuse(queued, refusal, now)
        return queued

    def await_node(self, request: Request, match: Callable[[], Match], now: float) -> QueuedRequest:
        """Queue a request while the pool `is_out`. Raises QueueRejectedError if that is full."""
        self._follow_settings(now)
        queued = self._enqueue(request, match, b"", request.tokens, None, False, now)
        queued.expected_s = request.wait_s
        if refusal := self._past_limit(queued, now):
            raise self._refuse(queued, refusal, now)
        return queued

    @property
    def is_out(self) -> bool:
        """Whether no node at all takes traffic, as while the only engine restarts."""
        fleet = self._placer.fleet
        return fleet.derived("out", lambda: all(barred(n.health) for n in fleet.nodes.values()))

    def release(self, now: float, most: int = 64) -> list[QueueResult]:
        """Place or reject the requests that are due. Call it again while `has_more` is true."""
        self._follow_settings(now)
        outcomes: list[QueueResult] = []
        steps = 0  # moving a request to the throttled queue also counts as a step
        while steps < most and self.waiting and (step := self._next(now)):
            steps += 1
            if isinstance(step, QueueResult):
                outcomes.append(step)
        while self.waiting and len(outcomes) < most and self._deadlines[0][0] <= now:
            outcomes.append(self._time_out(self._deadlines[0][2], now))
        if self.waiting and now - self._reviewed_at >= _REVIEW_S and not self.is_out:
            self._reviewed_at = now
            outcomes.extend(self._review(now))
        self.has_more = max(steps, len(outcomes)) >= most
        return outcomes

    def cancel(self, booking_id: str, now: float) -> QueuedRequest | None:
        if queued := self.waiting.get(booking_id):
            self._remove(queued, now)
        return queued

    def needed_nodes(self, now: float) -> dict[Role, float]:
        return self.demand.needed_nodes(len(self.waiting), self.work, self.tally.growth(), now)

    def front(self, count: int) -> list[QueuedRequest]:
        """Up to `count` requests from the front of each of the two queues."""
        return [*islice(self._regular.heads(), count), *islice(self._throttled.heads(), count)]

    def _next(self, now: float) -> QueueResult | QueuedRequest | None:
        """Release or throttle the next request, or return None if all must wait.

        A request that must wait reserves its eligible nodes against the requests behind it, so that
        it cannot starve.
        """
        if self.is_out and self._mode is not Admission.OFF:
            return None
        first, second = self._regular, self._throttled
        if first and second:
            lead = next(second.heads()).request.priority - next(first.heads()).request.priority
            if lead < 0 or (self._throttled_go_first(now) and not lead):
                first, second = second, first
        prefill_nodes = self._placer.fleet.derived("prefill nodes", self._prefill_nodes)
        reserved = 0
        for fair_queue in (first, second):
            if not (first is self._throttled and self._throttled_are_starving(now)):
                reserved = 0
            for queued in fair_queue.heads():
                try:
                    nodes = self._nodes_for(queued, reserved, now)
                except NoCandidatesError as error:
                    self._remove(queued, now)
                    return QueueResult(queued, error)
                if nodes:
                    return self._reconsider(queued, nodes, now)
                reserved |= bits(self._placer.filter(queued.request).mask)
                slots = self._placer.fleet.index.slots
                rest = (prefill_nodes & ~reserved).to_bytes(slots, "little")
                if not self._could_start(rest, 0, now):
                    break
        return None

    def _time_out(self, queued: QueuedRequest, now: float) -> QueueResult:
        """Its wait is over. `auto` sends it on, and the other modes reject it."""
        try:
            nodes = self._placer.filter(queued.request)
        except NoCandidatesError as error:
            self._remove(queued, now)
            return QueueResult(queued, error)
        if self._mode is not Admission.AUTO:
            message = f"no node was ready for it within {queued.request.wait_s:g} s"
            refusal = QueueRejectedError(message, self._expected_s(queued, now))
            return QueueResult(queued, self._refuse(queued, refusal, now))
        arrival = self._placer.cost(queued.request, queued.match(), nodes, now)
        return QueueResult(queued, self._dequeue_and_book(queued, arrival))

    def _throttles(self, arrival: Arrival) -> bool:
        if self._mode is Admission.AUTO:
            return self.pacing.throttles(arrival)
        return self._mode is Admission.AGENTS and self.thrash_control.throttles(arrival)

    def _throttled_go_first(self, now: float) -> bool:
        if self._mode is Admission.AUTO:
            return self.pacing.is_due(now)
        return not self.thrash_control.thrashing or self.thrash_control.is_overdue(now)

    def _throttled_are_starving(self, now: float) -> bool:
        """Whether uncached requests are starving because cached ones take all the capacity.

        This is so when none has been released for so long that their KV limit has reached 100%.
        """
        if self._mode is Admission.AUTO:
            return bool(self._throttled) and self.pacing.is_due(now)
        return bool(self._throttled) and self.thrash_control.kv_share(now) >= 1

    def _reconsider(
        self, queued: QueuedRequest, nodes: Eligible, now: float
    ) -> QueueResult | QueuedRequest:
        """Place a request whose turn has come, after matching its prompt again.

        Its prefix may have been evicted while it waited. If thrash control now throttles it, it
        moves to the throttled queue instead.
        """
        arrival = self._placer.cost(queued.request, queued.match(), nodes, now)
        if not queued.throttled and self._throttles(arrival):
            self._remove(queued, now)
            queued.throttled = True
            self._add(queued, now)
            return queued
        return QueueResult(queued, self._dequeue_and_book(queued, arrival))

    def _nodes_for(self, queued: QueuedRequest, reserved: int, now: float) -> Eligible | None:
        """The unreserved nodes to choose among, or None if the request cannot start yet."""
        eligible = self._placer.filter(queued.request)
        mask = eligible.mask
        if reserved:
            mask = (bits(mask) & ~reserved).to_bytes(len(mask), "little")
        if queued.throttled and self._mode is Admission.AUTO:
            if not self.pacing.is_due(now):
                return None
        elif queued.throttled and self.thrash_control.thrashing:
            kv_share = self.thrash_control.kv_share(now)
            mask = self._placer.estimates.quotes(now).emptier_than(mask, kv_share)
        if not self._could_start(mask, queued.new_tokens, now):
            return None
        if mask == eligible.mask:
            return eligible
        return Eligible([n for n in eligible.nodes if mask[n.slot]], mask, eligible.degraded)

    def _could_start(self, mask: bytes, new_tokens: int, now: float) -> bool:
        if self._mode is Admission.OFF:
            return any(mask)
        return now >= self._paused_until and not self._soonest_s(mask, new_tokens, now)

    def _soonest_s(self, mask: bytes, new_tokens: int, now: float) -> float:
        estimates, is_auto = self._placer.estimates, self._mode is Admission.AUTO
        # `auto` holds nothing back by an assumed speed, which may be far too low.
        by_engine = estimates.averages.reported < 0.5 or (is_auto and not estimates.knows_speed)
        lead_ms = _AUTO_LEAD_MS if is_auto else _LEAD_MS
        return estimates.quotes(now).soonest_ms(mask, new_tokens, now, lead_ms, by_engine) / 1000

    def _prefill_nodes(self) -> int:
        """The mask of the nodes that take new prompts.

        Other nodes, such as decode nodes, may look idle, but that is no reason to search the queue.
        """
        nodes = [
            node
            for node in self._placer.fleet.nodes.values()
            if node.info.role is not Role.DECODE
            and not barred(node.health)
            and node not in self._placer.fleet.busy
        ]
        return sum(1 << 8 * n.slot for n in nodes if n.health.on_trial or not n.health.ejected)

    def _expected_s(self, queued: QueuedRequest, now: float) -> float:
        """How much longer the request will be queued, if nothing else arrives."""
        try:
            eligible = self._placer.filter(queued.request)
        except NoCandidatesError:
            return 1.0
        work_ahead = self._queue_of(queued).work_before(queued)
        drain_s = self.forecast.drain_s(work_ahead, len(eligible.nodes))
        return drain_s + self._soonest_s(eligible.mask, queued.new_tokens, now)

    def _too_late(self, queued: QueuedRequest, now: float) -> QueueRejectedError | None:
        estimates = self._placer.estimates
        queued.expected_s = self._expected_s(queued, now)
        needs_s = queued.expected_s + queued.work / estimates.averages.tokens_per_ms / 1000
        late_s = now + needs_s - queued.deadline
        if late_s <= 0 or not estimates.knows_speed or self._mode is Admission.AUTO:
            return None
        message = (
            f"its first token would take about {now + needs_s - queued.arrived_at:.1f} s, and it "
            f"may wait {queued.request.wait_s:g} s"
        )
        return QueueRejectedError(message, min(needs_s - queued.request.wait_s, queued.expected_s))

    def _past_limit(self, queued: QueuedRequest, now: float) -> QueueRejectedError | None:
        for name, most in ((None, self.max_queued), (queued.request.tenant, self.max_queued // 4)):
            if self._counts[name] > most or self._bytes[name] > most * _BYTES_EACH:
                whose = "the pool's queue" if name is None else "this tenant's part of the queue"
                message = f"{whose} is full, with {self._counts[name] - 1:,} requests (--max-held)"
                return QueueRejectedError(message, self._expected_s(queued, now) / 10)
        return None

    def _review(self, now: float) -> Iterator[QueueResult]:
        """Check a few queued requests, and reject those that can no longer meet their deadline.

        Other requests may have overtaken them since they arrived, or the pool may have slowed down.
        """
        start = self._review_from if self._review_from < len(self._deadlines) else 0
        self._review_from = start + _REVIEWED
        for _, _, queued in self._deadlines[start : start + _REVIEWED]:
            if refusal := self._too_late(queued, now):
                self._review_from -= 1
                yield QueueResult(queued, self._refuse(queued, refusal, now))

    def _dequeue_and_book(self, queued: QueuedRequest, arrival: Arrival) -> PlacementResult:
        placement, now = self._book(arrival), arrival.now
        work = self._placer.estimates.work(queued.request.tokens, placement.chosen.cached_tokens)
        self._remove(queued, now, served=work + _LEAST_WORK)
        if queued.throttled:
            self.thrash_control.reset_starvation_timer(now)
            self.pacing.released(arrival, work)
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

    def _enqueue(
        self,
        request: Request,
        match: Callable[[], Match],
        mask: bytes,
        new_tokens: int,
        family: int | None,
        throttled: bool,
        now: float,
    ) -> QueuedRequest:
        work = self._placer.estimates.work(request.tokens, request.tokens - new_tokens)
        queued = QueuedRequest(
            request=request,
            match=match,
            number=next(self._numbers),
            arrived_at=request.arrived_at,
            mask=mask,
            new_tokens=new_tokens,
            work=work + _LEAST_WORK,
            family=family,
            throttled=throttled,
        )
        self._add(queued, now)
        return queued

    def _add(self, queued: QueuedRequest, now: float) -> None:
        self.forecast.advance(now, backlogged=bool(self.waiting))
        if queued.throttled and not self._throttled:
            self.thrash_control.reset_starvation_timer(now)
        self.waiting[queued.request.booking_id] = queued
        self._queue_of(queued).add(queued)
        self._deadlines.add((queued.deadline, queued.number, queued))
        self._count(queued, 1)

    def _remove(self, queued: QueuedRequest, now: float, served: float = 0.0) -> None:
        self.forecast.advance(now, backlogged=True, released=served * (now > queued.arrived_at))
        del self.waiting[queued.request.booking_id]
        self._queue_of(queued).remove(queued, served)
        self._deadlines.remove((queued.deadline, queued.number, queued))
        self._count(queued, -1)

    def _count(self, queued: QueuedRequest, change: int) -> None:
        self.work = self.work + change * queued.work if self.waiting else 0.0
        for name in (None, queued.request.tenant):
            self._counts[name] += change
            self._bytes[name] += change * len(queued.request.keys)
            if not self._counts[name]:
                del self._counts[name], self._bytes[name]

    def _queue_of(self, queued: QueuedRequest) -> FairQueue:
        return self._throttled if queued.throttled else self._regular

    def _new_order(self) -> QueueOrder:
        if self._mode in (Admission.BATCH, Admission.AUTO):
            ageing = _BATCH_AGEING if self._mode is Admission.BATCH else _AUTO_AGEING
            return ByPrefix(self._placer.estimates.averages.tokens_per_ms * 1000, ageing)
        return ByArrival()

    def _follow_settings(self, now: float) -> None:
        if self._mode is not self._placer.settings.admission:
            self._mode = self._placer.settings.admission
            self._regular, self._throttled = FairQueue(self._new_order), FairQueue(ByArrival)
            for queued in self.waiting.values():
                queued.throttled = False
                self._regular.add(queued)
