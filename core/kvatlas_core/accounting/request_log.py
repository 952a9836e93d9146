"""The most recent requests of a pool, and what became of each. It holds no text and no keys."""

from collections import OrderedDict
from collections.abc import Iterator
from enum import StrEnum
from typing import Final

from kvatlas_core.fleet.bookings import Booking, Bookings
from kvatlas_core.fleet.miss import Miss, corrected
from kvatlas_core.fleet.request import Request
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.offers import PlacementResult

MAX_LOGGED: Final = 10_000


class RequestEnd(StrEnum):
    OPEN = "open"
    SERVED = "served"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REFUSED = "refused"
    UNKNOWN = "unknown"  # its lease ran out, or another server took over


class LoggedRequest:
    """Times that end in `_at` are on the pool's clock."""

    node: str = ""  # that ran it
    chosen: str = ""  # differs from `node` if its router went on to a fallback
    reason: str = ""  # why that node was chosen, or why none was
    runner_up: str = ""
    runner_up_tokens: int = 0  # cached there
    planned_tokens: int = 0  # cached on the chosen node
    expected_tokens: int = 0  # cached on `node`
    found_tokens: int | None = None  # by the engine's count
    output_tokens: int = 0
    planned_miss: Miss | None = None
    prefilled_at: float | None = None
    ended_at: float | None = None
    end: RequestEnd = RequestEnd.OPEN

    def __init__(self, request: Request, now: float) -> None:
        self.id = request.request_id or request.booking_id
        self.tenant, self.router, self.tokens = request.tenant, request.router, request.tokens
        self.tokenize_s, self.router_wait_s = request.tokenize_s, request.router_wait_s
        self.arrived_at, self.placed_at = request.arrived_at, now

    @property
    def miss(self) -> Miss | None:
        return corrected(
            self.planned_miss, self.planned_tokens, self.expected_tokens, self.found_tokens
        )

    @property
    def began_at(self) -> float:
        """When its router got it."""
        return self.arrived_at - self.tokenize_s - self.router_wait_s

    def waited_s(self, now: float) -> float:
        """For its first token. If that was not seen, this is until its end, or else until now."""
        return (self.prefilled_at or self.ended_at or now) - self.began_at

    def follow(self, booking: Booking) -> None:
        self.node, self.expected_tokens = booking.node.id, booking.expected_tokens
        self.prefilled_at = self.prefilled_at or booking.prefilled_at
        if booking.found_tokens is not None:
            self.found_tokens = booking.found_tokens


class RequestLog:
    def __init__(self, bookings: Bookings) -> None:
        self._bookings = bookings
        self._by_booking: OrderedDict[str, LoggedRequest] = OrderedDict()

    def placed(self, arrival: Arrival, placement: PlacementResult) -> LoggedRequest:
        """Call it before the placement is booked, which changes the nodes' costs."""
        logged, node = self._add(arrival.request, arrival.now), placement.chosen.node
        logged.node = logged.chosen = node.id
        logged.reason = placement.reason
        logged.planned_tokens = logged.expected_tokens = arrival.cached_tokens(node)
        others = [each.node for each in placement.fallbacks] or arrival.cheapest(2)
        for other in others:
            if other is not node:
                logged.runner_up, logged.runner_up_tokens = other.id, arrival.cached_tokens(other)
                break
        return logged

    def refused(self, request: Request, reason: str, now: float) -> None:
        logged = self._add(request, now)
        logged.reason, logged.end, logged.ended_at = reason, RequestEnd.REFUSED, now

    def opened(self, booking: Booking) -> None:
        """It may be booked again, on a fallback or after a failover."""
        if logged := self._by_booking.get(booking.request.booking_id):
            logged.end, logged.ended_at = RequestEnd.OPEN, None

    def closed(self, booking: Booking, now: float) -> None:
        if logged := self._by_booking.get(booking.request.booking_id):
            logged.follow(booking)
            logged.end, logged.ended_at = RequestEnd.UNKNOWN, now

    def finished(self, booking_id: str, end: RequestEnd, output_tokens: int) -> None:
        if logged := self._by_booking.get(booking_id):
            logged.end, logged.output_tokens = end, output_tokens

    def recent(self) -> Iterator[LoggedRequest]:
        """The newest first."""
        for booking_id, logged in reversed(list(self._by_booking.items())):
            if booking := self._bookings.get(booking_id):
                logged.follow(booking)
            # An empty prompt that was cancelled only held a place while the pool had no node.
            if logged.tokens or logged.end is not RequestEnd.CANCELLED:
                yield logged

    def _add(self, request: Request, now: float) -> LoggedRequest:
        logged = self._by_booking[request.booking_id] = LoggedRequest(request, now)
        if len(self._by_booking) > MAX_LOGGED:
            self._by_booking.popitem(last=False)
        return logged
