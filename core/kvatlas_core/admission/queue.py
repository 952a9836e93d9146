"""One queue for all the routers of a pool. It has no I/O and no clock.

A request is held while no node that may take it could start it soon, and gets its node only when
it is released. Call `release` whenever load has fallen, and every few hundredths of a second.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count, islice
from math import inf
from typing import Final, NamedTuple

from sortedcontainers import SortedList

from kvatlas_core.admission.backlog import Backlog, bits
from kvatlas_core.admission.by_arrival import ByArrival
from kvatlas_core.admission.by_prefix import ByPrefix
from kvatlas_core.admission.forecast import Forecast
from kvatlas_core.admission.gate import Gate
from kvatlas_core.admission.held import Held, Order
from kvatlas_core.admission.tally import QueueTally
from kvatlas_core.fleet.node import Role
from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.filters import Eligible, NoEligibleNodeError, barred
from kvatlas_core.placement.offers import Placement
from kvatlas_core.placement.policy import Placer
from kvatlas_core.placement.settings import Admission

MAX_HELD: Final = 65_536  # in a pool; one tenant may have a quarter of this, and of the bytes
_BYTES_EACH: Final = 8_192  # on average: the keys of 16,384 tokens
_LEAST_WORK: Final = 16.0  # so that a tenant's cached prompts are not free
_HAND_OVER_S: Final = 0.5  # for the requests that another server held to get here, and fall in line
_REVIEW_S: Final = 0.1
_REVIEWED: Final = 32


class OverloadedError(Exception):
    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Outcome(NamedTuple):
    held: Held
    result: Placement | OverloadedError | NoEligibleNodeError


class Queue:
    def __init__(self, placer: Placer, book: Callable[[Arrival], Placement]) -> None:
        self.max_held = MAX_HELD
        self.gate, self.tally = Gate(), QueueTally()
        self.forecast = Forecast(placer.fleet, placer.estimates.averages)
        self.held: dict[str, Held] = {}  # by booking id, oldest first
        self.work = 0.0
        self.cut_short = False  # the last release used all its steps, and may have left work
        self._placer, self._book = placer, book
        self._mode = placer.settings.admission
        self._open, self._gated = Backlog(self._new_order), Backlog(ByArrival)
        self._deadlines: SortedList[tuple[float, int, Held]] = SortedList()
        self._counts: Counter[str | None] = Counter()  # by tenant; None for all
        self._bytes: Counter[str | None] = Counter()
        self._numbers = count(1)
        self._paused_until = self._handed_over_at = self._reviewed_at = -inf
        self._review_from = 0

    def admit(self, arrival: Arrival, match: Callable[[], Match]) -> Placement | Held:
        """Raises OverloadedError."""
        request, now, demand = arrival.request, arrival.now, arrival.demand
        self._follow_settings(now)
        if request.waited_s:
            if now - self._handed_over_at > 4 * _HAND_OVER_S:
                self._paused_until = now + _HAND_OVER_S
            self._handed_over_at = now
        gated = self._mode is Admission.AGENTS and self.gate.stops(arrival)
        if not (self.held or gated) and self._could_start(arrival.eligible.mask, request, now):
            placement = self._book(arrival)
            placement.waited_s = request.waited_s
            return placement
        work = self._placer.estimates.work(demand.tokens, demand.tokens - demand.new_tokens)
        held = Held(
            request=request,
            match=match,
            number=next(self._numbers),
            arrived_at=now - request.waited_s,
            mask=arrival.eligible.mask,
            work=work + _LEAST_WORK,
            family=demand.family,
            gated=gated,
        )
        self._add(held, now)
        owed_to_none = not (self._backlog(held).work_before(held) or self._gated_starve(now))
        if owed_to_none and (nodes := self._nodes_for(held, 0, now)):
            return self._let_go(held, self._placer.cost(request, arrival.match, nodes, now))
        if refusal := self._past_limit(held, now) or self._too_late(held, now):
            self.forecast.offered(work, now)
            raise self._refuse(held, refusal, now)
        return held

    def release(self, now: float, most: int = 64) -> list[Outcome]:
        """The requests that are now placed or refused. While `cut_short`, call it again."""
        self._follow_settings(now)
        outcomes: list[Outcome] = []
        steps = 0  # moving a request behind the gate is one too
        while steps < most and self.held and (step := self._next(now)):
            steps += 1
            if isinstance(step, Outcome):
                outcomes.append(step)
        while self.held and len(outcomes) < most and self._deadlines[0][0] <= now:
            held = self._deadlines[0][2]
            message = f"no node was ready for it within {held.request.wait_s:g} s"
            refusal = OverloadedError(message, self._expected_s(held, now))
            outcomes.append(Outcome(held, self._refuse(held, refusal, now)))
        if self.held and now - self._reviewed_at >= _REVIEW_S:
            self._reviewed_at = now
            outcomes.extend(self._review(now))
        self.cut_short = max(steps, len(outcomes)) >= most
        return outcomes

    def cancel(self, booking_id: str, now: float) -> Held | None:
        if held := self.held.get(booking_id):
            self._remove(held, now)
        return held

    def front(self, count: int) -> list[Held]:
        """Some of those that will go next."""
        return [*islice(self._open.heads(), count), *islice(self._gated.heads(), count)]

    def _next(self, now: float) -> Outcome | Held | None:
        """A request that must wait keeps its nodes from those behind it, so none starves."""
        first, second = self._open, self._gated
        if first and second:
            lead = next(second.heads()).request.priority - next(first.heads()).request.priority
            owed = not self.gate.thrashing or self.gate.is_overdue(now)
            first, second = (second, first) if lead < 0 or (owed and not lead) else (first, second)
        everyone = self._placer.fleet.derived("everyone", self._everyone)
        kept = 0
        for backlog in (first, second):
            if not (first is self._gated and self._gated_starve(now)):
                kept = 0
            for held in backlog.heads():
                try:
                    nodes = self._nodes_for(held, kept, now)
                except NoEligibleNodeError as error:
                    self._remove(held, now)
                    return Outcome(held, error)
                if nodes:
                    return self._reconsider(held, nodes, now)
                kept |= bits(self._placer.filter(held.request).mask)
                rest = (everyone & ~kept).to_bytes(self._placer.fleet.index.slots, "little")
                if not self._could_start(rest, None, now):
                    break
        return None

    def _gated_starve(self, now: float) -> bool:
        """The gate has long been wide open, yet none passes: warm turns take all the room."""
        return bool(self._gated) and self.gate.kv_share(now) >= 1

    def _reconsider(self, held: Held, nodes: Eligible, now: float) -> Outcome | Held:
        """Its cache may have gone while it waited. Then it stays held, behind the gate."""
        arrival = self._placer.cost(held.request, held.match(), nodes, now)
        if self._mode is Admission.AGENTS and not held.gated and self.gate.stops(arrival):
            self._remove(held, now)
            held.gated = True
            self._add(held, now)
            return held
        return Outcome(held, self._let_go(held, arrival))

    def _nodes_for(self, held: Held, kept: int, now: float) -> Eligible | None:
        """The nodes to choose among, if it may go now."""
        eligible = self._placer.filter(held.request)
        mask = eligible.mask
        if kept:
            mask = (bits(mask) & ~kept).to_bytes(len(mask), "little")
        if held.gated and self.gate.thrashing:
            mask = self._placer.estimates.quotes(now).emptier_than(mask, self.gate.kv_share(now))
        if not self._could_start(mask, held.request, now):
            return None
        if mask == eligible.mask:
            return eligible
        return Eligible([n for n in eligible.nodes if mask[n.slot]], mask, eligible.degraded)

    def _could_start(self, mask: bytes, request: Request | None, now: float) -> bool:
        if self._mode is Admission.OFF:
            return any(mask)
        return now >= self._paused_until and not self._soonest_s(mask, request, now)

    def _soonest_s(self, mask: bytes, request: Request | None, now: float) -> float:
        estimates, tokens = self._placer.estimates, request.tokens if request else 0
        by_engine = estimates.averages.reported < 0.5
        return estimates.quotes(now).soonest_ms(mask, tokens, now, by_engine) / 1000

    def _everyone(self) -> int:
        """The nodes that take prompts. Any other is idle, and no reason to search the backlog."""
        nodes = [
            node
            for node in self._placer.fleet.nodes.values()
            if node.info.role is not Role.DECODE
            and not barred(node.health)
            and node not in self._placer.fleet.busy
        ]
        return sum(1 << 8 * n.slot for n in nodes if n.health.on_trial or not n.health.ejected)

    def _expected_s(self, held: Held, now: float) -> float:
        """How much longer it will be held, if nothing else arrives."""
        try:
            eligible = self._placer.filter(held.request)
        except NoEligibleNodeError:
            return 1.0
        drain_s = self.forecast.drain_s(self._backlog(held).work_before(held), len(eligible.nodes))
        return drain_s + self._soonest_s(eligible.mask, held.request, now)

    def _too_late(self, held: Held, now: float) -> OverloadedError | None:
        estimates = self._placer.estimates
        held.expected_s = self._expected_s(held, now)
        needs_s = held.expected_s + held.work / estimates.averages.tokens_per_ms / 1000
        late_s = now + needs_s - held.deadline
        if late_s <= 0 or not estimates.knows_speed:
            return None
        message = (
            f"its first token would take about {now + needs_s - held.arrived_at:.1f} s, and it "
            f"may wait {held.request.wait_s:g} s"
        )
        return OverloadedError(message, min(needs_s - held.request.wait_s, held.expected_s))

    def _past_limit(self, held: Held, now: float) -> OverloadedError | None:
        for name, most in ((None, self.max_held), (held.request.tenant, self.max_held // 4)):
            if self._counts[name] > most or self._bytes[name] > most * _BYTES_EACH:
                whose = "the pool's queue" if name is None else "this tenant's part of the queue"
                message = f"{whose} is full, with {self._counts[name] - 1:,} requests (--max-held)"
                return OverloadedError(message, self._expected_s(held, now) / 10)
        return None

    def _review(self, now: float) -> Iterator[Outcome]:
        """Look again at a few, since others may have overtaken them or the pool slowed down."""
        start = self._review_from if self._review_from < len(self._deadlines) else 0
        self._review_from = start + _REVIEWED
        for _, _, held in self._deadlines[start : start + _REVIEWED]:
            if refusal := self._too_late(held, now):
                self._review_from -= 1
                yield Outcome(held, self._refuse(held, refusal, now))

    def _let_go(self, held: Held, arrival: Arrival) -> Placement:
        placement, now = self._book(arrival), arrival.now
        work = self._placer.estimates.work(held.request.tokens, placement.chosen.cached_tokens)
        self._remove(held, now, served=work + _LEAST_WORK)
        if held.gated:
            self.gate.restart_patience(now)
        placement.waited_s = now - held.arrived_at
        if placement.waited_s:
            self.tally.released(placement.waited_s, now)
        return placement

    def _refuse(self, held: Held, refusal: OverloadedError, now: float) -> OverloadedError:
        self._remove(held, now)
        self.tally.refusals += 1
        refusal.retry_after_s = max(refusal.retry_after_s, _REVIEW_S)
        return refusal

    def _add(self, held: Held, now: float) -> None:
        self.forecast.advance(now, backlogged=bool(self.held))
        if held.gated and not self._gated:
            self.gate.restart_patience(now)
        self.held[held.request.booking_id] = held
        self._backlog(held).add(held)
        self._deadlines.add((held.deadline, held.number, held))
        self._count(held, 1)

    def _remove(self, held: Held, now: float, served: float = 0.0) -> None:
        self.forecast.advance(now, backlogged=True, released=served * (now > held.arrived_at))
        del self.held[held.request.booking_id]
        self._backlog(held).remove(held, served)
        self._deadlines.remove((held.deadline, held.number, held))
        self._count(held, -1)

    def _count(self, held: Held, change: int) -> None:
        self.work = self.work + change * held.work if self.held else 0.0
        for name in (None, held.request.tenant):
            self._counts[name] += change
            self._bytes[name] += change * len(held.request.keys)
            if not self._counts[name]:
                del self._counts[name], self._bytes[name]

    def _backlog(self, held: Held) -> Backlog:
        return self._gated if held.gated else self._open

    def _new_order(self) -> Order:
        if self._mode is Admission.BATCH:
            return ByPrefix(self._placer.estimates.averages.tokens_per_ms * 1000)
        return ByArrival()

    def _follow_settings(self, now: float) -> None:
        if self._mode is not self._placer.settings.admission:
            self._mode = self._placer.settings.admission
            self._open, self._gated = Backlog(self._new_order), Backlog(ByArrival)
            for held in self.held.values():
                held.gated = False
                self._open.add(held)
