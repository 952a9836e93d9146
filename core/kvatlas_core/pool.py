"""One model's nodes, bookings, policy and accounts. Server and simulator both drive this."""

from collections.abc import Callable

from kvatlas_core.accounting.accounts import Accounts
from kvatlas_core.accounting.diagnosis import Diagnosis
from kvatlas_core.accounting.journal import Journal
from kvatlas_core.accounting.outages import outages
from kvatlas_core.accounting.outliers import Outliers
from kvatlas_core.accounting.overload import overload
from kvatlas_core.accounting.request_log import RequestEnd, RequestLog
from kvatlas_core.accounting.timeline import Timeline
from kvatlas_core.accounting.warnings import PoolWarning, diagnose
from kvatlas_core.admission.overflow import Overflow
from kvatlas_core.admission.queue import Queue, QueueRejectedError
from kvatlas_core.admission.queued_request import QueuedRequest
from kvatlas_core.clock import RetentionClock
from kvatlas_core.fleet.audit import Dispute, audit
from kvatlas_core.fleet.bookings import Booking, Bookings
from kvatlas_core.fleet.ejection import Ejection
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.load import EngineLoad
from kvatlas_core.fleet.node import Eviction, Node
from kvatlas_core.fleet.request import GaveWay, Request, TokenCounts
from kvatlas_core.index import Match
from kvatlas_core.keeping.keeper import Keeper
from kvatlas_core.keys import GRAIN
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.filters import NoCandidatesError
from kvatlas_core.placement.offers import PlacementResult
from kvatlas_core.placement.policy import DefaultPolicy, Placer, Policy
from kvatlas_core.placement.retention import Retention, Sighting
from kvatlas_core.placement.settings import Admission
from kvatlas_core.tenants.quota import QuotaExceededError
from kvatlas_core.tenants.tenancy import Tenancy


class Pool:
    """Times are in seconds, on any clock that never goes back."""

    def __init__(self, grain: int = GRAIN, policy: Policy | None = None) -> None:
        self.fleet = Fleet(grain)
        self.accounts = Accounts(self.fleet)
        self.bookings = Bookings(self.fleet)
        self.diagnosis, self.requests = Diagnosis(grain), RequestLog(self.bookings)
        self.timeline, self.journal, self._outliers = Timeline(), Journal(self.fleet), Outliers()
        self.ejection = Ejection(self.fleet)
        self.placer = Placer(self.fleet, policy or DefaultPolicy())
        self.estimates, self.prefixes = self.placer.estimates, self.placer.history.prefixes
        self.queue = Queue(self.placer, self._book)
        self.tenancy, self.overflow = Tenancy(self.placer), Overflow(self.queue, self.estimates)
        self.queue.on_cancel = self.tenancy.refund
        self.keeper, self.clock = Keeper(self.fleet), RetentionClock()
        self._retention: Retention | None = None

    def place(self, request: Request, match: Match, now: float) -> PlacementResult:
        """Choose a node and book it. Raises NoCandidatesError or QuotaExceededError."""
        self._begin(request, now)
        return self._book(self._arrive(request, match, now))

    def admit(
        self, request: Request, match: Match, rematch: Callable[[], Match], now: float
    ) -> PlacementResult | QueuedRequest | GaveWay:
        """Like `place`, but it may give way, be queued, or raise QueueRejectedError."""
        self._begin(request, now)
        may_wait = request.wait_s > 0 and self.placer.settings.admission is not Admission.OFF
        try:
            if self.queue.readiness.is_out:
                self.tenancy.charge(request, TokenCounts(request.tokens, 0, 0), now)
                if gave_way := self.overflow.while_out(request, self.last_version(request), now):
                    self.queue.demand.unserved(now)
                    return self._give_way(request, gave_way, now)
                if may_wait:
                    return self.queue.await_node(request, rematch, now)
            arrival = self._arrive(request, match, now)
            if request.may_give_way and (gave_way := self.overflow.compare(arrival)):
                return self._give_way(request, gave_way, now)
            return self.queue.admit(arrival, rematch) if may_wait else self._book(arrival)
        except QueueRejectedError as error:
            self.refuse(request, error, now)
            raise

    def last_version(self, request: Request) -> str:
        """The one that a request would have got from a pool that cannot serve now."""
        self.placer.rollout.assign(request)
        nodes = self.fleet.nodes.values()
        valid = [node.info.version for node in nodes if not node.health.stale]
        return request.preferred_version or max(self.fleet.serving or valid, default="")

    def refuse(self, request: Request, error: Exception, now: float) -> None:
        """Record that a request got no node."""
        request.arrived_at = request.arrived_at or now
        self.tenancy.refund(request, now)
        self.accounts.refuse(request.booking_id, self.queue.readiness.is_out)
        self.requests.refused(request, str(error), now)

    def rebook(self, booking: Booking, failed_node: str = "", busy: bool = False) -> None:
        """Book a request on a node that its router names, in place of any booking of that id."""
        if left := self.bookings.get(booking.request.booking_id):
            booking.origin = left.origin or left.request
            skips_prefill = booking.node is left.decode_node and not failed_node
            if left.node is not booking.node and not skips_prefill:
                self.ejection.failed(left, failed_node, busy, booking.placed_at)
        self._end(booking.request.booking_id, booking.placed_at)
        self.accounts.move(booking.request.booking_id, booking.node, booking.expected_tokens)
        booking.timed = False
        self._open(booking)
        self.requests.opened(booking)

    def first_token(self, booking_id: str, now: float, elapsed_ms: float | None = None) -> None:
        booking = self.bookings.get(booking_id)
        if booking and not booking.decoding:
            if booking.prefilled_at is None:
                self.timeline.first_token(booking, now)
                together = [*self.bookings.dequeue_before(booking, now), booking]
                self.estimates.prefilled(
                    together, elapsed_ms or (now - booking.placed_at) * 1000, now
                )
            booking.first_token_at = now
            self.ejection.answered(booking, now)
            self.bookings.start_decoding(booking, now)
            booking.note_prefilled(now)
            self.estimates.requote(booking.node)

    def extend_lease(self, booking_id: str, now: float) -> None:
        """A booking that still awaits its prefill gets no more time, since its engine may hang."""
        booking = self.bookings.get(booking_id)
        if not booking:
            self.overflow.extend_lease(booking_id, now)
        elif booking.prefilled_at is not None:
            self.bookings.extend_lease(booking, now)

    def stored(self, node: Node, now: float) -> None:
        """Call it when a node has stored keys, which may show that a prefill is over."""
        if bookings := self.bookings.dequeue_stored(node, now):
            for booking in bookings:
                self.timeline.first_token(booking, now)
            elapsed_ms = (now - bookings[-1].placed_at) * 1000
            self.estimates.prefilled(bookings, elapsed_ms, now, by_event=True)
            self.estimates.requote(node)

    def report_cached(self, booking_id: str, cached_tokens: int, now: float) -> Dispute | None:
        """Record the engine's count of cached tokens, and audit the node's claims against it.

        Call it before `first_token` or `finish`. Only the first count of a booking is used.
        """
        self.accounts.served(booking_id, cached_tokens, now)
        booking = self.bookings.get(booking_id)
        if not booking or booking.audited:
            return None
        booking.audited, booking.found_tokens = True, cached_tokens
        return audit(booking, cached_tokens, self.fleet.grain)

    def finish(
        self,
        booking_id: str,
        now: float,
        failed: bool = False,
        *,
        failed_node: str = "",
        busy: bool = False,
        cancelled: bool = False,
        output_tokens: int = 0,
        usage: TokenCounts | None = None,
    ) -> None:
        """End a booking, and report its outcome to outlier detection unless it was `cancelled`.

        `failed` says that no engine ran the request. `failed_node` is the node at fault, if that is
        known, and `busy` says that this node's queue was full.
        """
        booking = self.bookings.get(booking_id)
        if not booking and (away := self.overflow.end(booking_id, was_served=not failed)):
            self._finish_at_peer(away, failed and not usage, usage, now)
            return
        if booking and not cancelled:
            if failed or failed_node:
                self.ejection.failed(booking, failed_node, busy, now)
                if booking.node.health.silent:
                    self.queue.demand.unserved(now)
            else:
                booking.served = True
                self.ejection.served(booking, now)
        if failed and busy:
            if booking:
                self.accounts.turn_away(booking_id)
                self.queue.demand.refused(now)
        elif failed:
            self.accounts.discard(booking_id)
        else:
            self.accounts.served(booking_id, None, now)
            if booking:
                self.estimates.finished(booking, 0 if cancelled else output_tokens, now)
                self.queue.demand.served(now)
                self.queue.throttle.finished(booking, now)
        self._end(booking_id, now)
        if booking:
            if booking.request.tenant:
                self._settle(booking, failed and not usage, usage, output_tokens, now)
            if not failed:
                self.timeline.ran(booking)
                self.keeper.ran(booking.origin or booking.request, booking.node, output_tokens, now)
            end = RequestEnd.FAILED if failed or failed_node else RequestEnd.SERVED
            self.requests.finished(
                booking_id, RequestEnd.CANCELLED if cancelled else end, output_tokens
            )

    def abandon(self, booking_id: str, now: float) -> None:
        """End a booking without knowing what became of its request."""
        self.accounts.settle_unobserved(booking_id)
        self._end(booking_id, now)

    def scraped(self, node: Node, engine: EngineLoad | None, now: float) -> None:
        size_tokens = node.load.size_tokens
        node.load.scraped(engine)
        if node.load.size_tokens != size_tokens:
            self.estimates.resized()
        self.ejection.scraped(node, now)
        self.estimates.age(node.load, now)
        self.estimates.requote(node)

    def expire(self, now: float, most: int = 256) -> bool:
        """End some bookings whose lease is over. True if more are left."""
        for _ in range(most):
            booking = self.bookings.first_expired(now)
            if not booking:
                return False
            self._close(booking, now)
            self.accounts.settle_unobserved(booking.request.booking_id)
        return True

    def drop_bookings(self) -> None:
        """Forget every booking, because another server has been keeping them."""
        for booking in self.bookings:
            self._close(booking, booking.placed_at)
            self.accounts.settle_unobserved(booking.request.booking_id)

    def tick(self, now: float) -> None:
        """Run the pool's periodic work. Call it about once a second."""
        self.accounts.tick(now)
        self.fleet.tick(now)
        self.ejection.tick(now)
        self.tenancy.tick(now)
        self.overflow.expire(now)
        self.estimates.reloads.age(now)
        self._budget_keeping()
        self.keeper.tick(now)
        if self.queue.waiting:
            for node in self.bookings.dequeue_overdue(now):
                self.estimates.requote(node)
        if self.queue.waiting and self.queue.readiness.is_out:
            self.queue.demand.unserved(now)
        backlog = len(self.queue.waiting) + self.bookings.queued
        self.queue.tally.sample(backlog, now)
        self.queue.demand.sample(backlog, now)
        self.journal.follow_nodes(now)
        if (ended := self.timeline.tick(now)) is not None:
            self._outliers.observe(ended, self.fleet.nodes)
            self.journal.follow_warnings(self.warnings(now), now)

    def evicts_by_priority(self) -> bool:
        """Whether any node's engine evicts by priority and can be sent retention priorities."""

        def find() -> bool:
            nodes = self.fleet.nodes.values()
            return any(node.info.engine.eviction is Eviction.PRIORITY for node in nodes)

        return self.fleet.derived("priority", find)

    def warnings(self, now: float) -> list[PoolWarning]:
        hit_rate = diagnose(self.fleet, self.accounts, self.placer.settings.max_share, now)
        recent = self.accounts.recent()
        return (
            outages(self.fleet, recent, len(self.queue.waiting))
            + overload(self.fleet, self.queue, recent, now)
            + self._outliers.warnings()
            + hit_rate
        )

    def _begin(self, request: Request, now: float) -> None:
        self._end(request.booking_id, now)
        request.arrived_at = now - request.waited_s
        if quota := self.tenancy.quotas.get(request.tenant):
            tenant = request.tenant
            waiting = self.queue.count_of(tenant) + self.overflow.away_by_tenant[tenant]
            try:
                running = self.bookings.count_by_tenant.get(tenant, 0)
                self.tenancy.admit(request, quota, running + waiting, now)
            except QuotaExceededError as error:
                self.requests.refused(request, str(error), now)
                raise
        self.ejection.steer(request, now)

    def _arrive(self, request: Request, match: Match, now: float) -> Arrival:
        try:
            eligible = self.placer.filter(request)
        except NoCandidatesError as error:
            self.refuse(request, error, now)
            if self.queue.readiness.is_out:
                self.queue.demand.unserved(now)
            raise
        arrival = self.placer.cost(request, match, eligible, now)
        if request.tenant:
            cached_tokens = request.tokens - arrival.demand.new_tokens
            self.tenancy.charge(request, TokenCounts(request.tokens, cached_tokens, 0), now)
        return arrival

    def _give_way(self, request: Request, gave_way: GaveWay, now: float) -> GaveWay:
        if request.offer_s is not None:
            self.tenancy.decline(request, now)
        return gave_way

    def _settle(
        self, booking: Booking, never_ran: bool, usage: TokenCounts | None, output: int, now: float
    ) -> None:
        if never_ran:
            self.tenancy.refund(booking.origin or booking.request, now)
            return
        cached = booking.expected_tokens if booking.found_tokens is None else booking.found_tokens
        if not (usage and usage.prompt):
            usage = TokenCounts(booking.request.tokens, cached, usage.output if usage else output)
        self.tenancy.ran(booking, usage, now)

    def _finish_at_peer(
        self, request: Request, never_ran: bool, usage: TokenCounts | None, now: float
    ) -> None:
        if never_ran:
            self.tenancy.refund(request, now)
            return
        self.queue.demand.refused(now)  # more nodes would have kept it here
        if request.tenant:
            self.tenancy.ran_at_peer(request, usage or TokenCounts(request.tokens, 0, 0), now)

    def _book(self, arrival: Arrival) -> PlacementResult:
        request, now, placement = arrival.request, arrival.now, self.placer.choose(arrival)
        node, logged = placement.chosen.node, self.requests.placed(arrival, placement)
        reach, grain = arrival.match.reach(node.slot), self.fleet.grain
        booking = Booking(request, node, now, arrival.cached_tokens(node))
        booking.gpu_tokens, booking.claimed_tokens = reach[0] * grain, reach[-1] * grain
        booking.reach = reach
        if placement.decode:
            booking.decode_node = placement.decode.node
        prefix = self.prefixes.record(request, arrival.demand.grains, now)
        if prefix and placement.prestage:
            prefix.hinted_at = now
        self.estimates.arrived(booking, self.bookings.queues)
        self._open(booking)
        retains = self.evicts_by_priority()
        sighting = self.accounts.open(arrival, placement.chosen, with_distance=retains)
        split = self.accounts.unsettled[request.booking_id]
        if request.compared_turn:
            placement.comparison = self.diagnosis.compare(request, split)
        placement.miss = logged.planned_miss = booking.miss = self.diagnosis.miss(booking, split)
        recomputed_tokens = max(sighting.seen_tokens - booking.expected_tokens, 0)
        capacity_tokens = self.estimates.capacity_tokens
        self.queue.recomputation.observe(booking.prefill_tokens, recomputed_tokens, capacity_tokens)
        self.queue.demand.placed(booking.work, now)
        if request.marks:
            self._budget_keeping()
        if retains:
            placement.retention = self._retain(arrival, sighting)
        return placement

    def _retain(self, arrival: Arrival, sighting: Sighting) -> int:
        request, now = arrival.request, arrival.now
        retention = self._retention = self._retention or Retention()
        cached = request.tokens - arrival.demand.new_tokens
        retention.observe(request.tokens, cached, sighting, self.estimates.capacity_tokens)
        turnover_s, weight = self.estimates.turnover_s(now), self.placer.settings.weights.retention
        handicap_s = retention.handicap_s(request.tokens, sighting, turnover_s, weight)
        if request.marks and self.keeper.would_keep(request.tenant, now):
            handicap_s = 0.0  # or it might be evicted before its renewal is due
        return self.clock.read(now) - int(handicap_s * 1000)

    def _budget_keeping(self) -> None:
        self.keeper.budget = self.placer.settings.keep_share * self.estimates.capacity_tokens

    def _end(self, booking_id: str, now: float) -> None:
        if booking := self.bookings.get(booking_id):
            if booking.first_token_at is not None:
                self.estimates.decoded((now - booking.first_token_at) * 1000)
            self._close(booking, now)

    def _open(self, booking: Booking) -> None:
        booking.work = self.estimates.work(booking.request.tokens, booking.expected_tokens)
        self.placer.history.record(booking.request, booking.node)
        self.placer.guesses.record(booking.request, booking.node)
        self.bookings.open(booking)
        self.ejection.opened(booking)
        self.keeper.review(booking.node, booking.placed_at)
        self._requote(booking)

    def _close(self, booking: Booking, now: float) -> None:
        self.ejection.closed(booking, now)
        self.requests.closed(booking, now)
        self.bookings.close(booking, now)
        self._requote(booking)

    def _requote(self, booking: Booking) -> None:
        self.estimates.requote(booking.node)
        if booking.decode_node:
            self.estimates.requote(booking.decode_node)
