"""One model's nodes, bookings and policy. The server and the simulator both drive this."""

from collections.abc import Sequence

from kvatlas_core.audit import Dispute, audit
from kvatlas_core.bookings import Booking, Bookings
from kvatlas_core.fleet import Fleet
from kvatlas_core.index import Match
from kvatlas_core.keys import GRAIN
from kvatlas_core.load import EngineLoad
from kvatlas_core.node import Node
from kvatlas_core.placement import Placement, Policy
from kvatlas_core.prefixes import Prefix, Prefixes, Ranking, rank
from kvatlas_core.request import Request


class Pool:
    """Times are in seconds, on any clock that never goes back."""

    def __init__(self, grain: int = GRAIN) -> None:
        self.fleet = Fleet(grain)
        self.bookings = Bookings(self.fleet)
        self.prefixes = Prefixes(grain)
        self.policy = Policy(self.fleet)

    def place(self, request: Request, match: Match, now: float) -> Placement:
        """Choose a node and book it. Raises NoEligibleNodeError."""
        self.finish(request.booking_id, now)
        placement = self.policy.choose(request, match, now)
        node = placement.chosen.node
        self.prefixes.record(request, match.expected(node.slot), now)
        gpu_tokens = match.reach(node.slot)[0] * self.fleet.grain
        booking = Booking(request, node, now, placement.chosen.cached_tokens, gpu_tokens)
        if placement.decode:
            booking.decode_node = placement.decode.node
        self.bookings.open(booking)
        return placement

    def rebook(self, booking: Booking) -> None:
        """Book a request on a node that its router names, in place of any booking of that id."""
        self.finish(booking.request.booking_id, booking.placed_at)
        self.bookings.open(booking)

    def first_token(self, booking_id: str, now: float, elapsed_ms: float | None = None) -> None:
        booking = self.bookings.get(booking_id)
        if booking and not booking.decoding:
            self.bookings.start_decoding(booking, now)

    def report_cached(self, booking_id: str, cached_tokens: int) -> Dispute | None:
        """Take the engine's own count, once. Call it before `first_token` or `finish`."""
        booking = self.bookings.get(booking_id)
        if not booking or booking.audited:
            return None
        booking.audited = True
        return audit(booking, cached_tokens, self.fleet.grain)

    def finish(self, booking_id: str, now: float) -> None:
        if booking := self.bookings.get(booking_id):
            self.bookings.close(booking)

    def scraped(self, node: Node, engine: EngineLoad | None, now: float) -> None:
        node.load.scraped(engine)

    def expire(self, now: float, most: int = 256) -> bool:
        """End some bookings whose lease is over. True if more are left."""
        for _ in range(most):
            booking = self.bookings.first_expired(now)
            if not booking:
                return False
            self.finish(booking.request.booking_id, now)
        return True

    def drop_bookings(self) -> None:
        """Forget every booking, because another server has been keeping them."""
        for booking in self.bookings:
            self.bookings.close(booking)

    def ranked_prefixes(self, now: float) -> list[Prefix]:
        """The prefixes worth ranking. Match each one's `request`, and give both to `rank`."""
        return self.prefixes.most_valuable(now)

    def rank(self, prefixes: Sequence[Prefix], matches: Sequence[Match], now: float) -> Ranking:
        return rank(self.fleet, prefixes, matches, now)
