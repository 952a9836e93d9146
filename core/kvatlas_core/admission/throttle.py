"""What the queue asks of a throttle, which slows uncached requests so that others stay cached."""

from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.node import Node
from kvatlas_core.placement.arrival import Arrival


class Throttle:
    """Throttled requests wait in a queue of their own. This base class throttles none."""

    def arrived(self, arrival: Arrival, backlog: int) -> None:
        """Call it once for each request. `backlog` is how many are queued already."""

    def finished(self, booking: Booking, now: float) -> None:
        """Call it when a request has been served."""

    def throttles(self, arrival: Arrival) -> bool:
        return False

    def holder(self, arrival: Arrival) -> Node | None:
        """The node that a request should wait for if it is not throttled. None means any."""
        return None

    def began(self, now: float) -> None:
        """A request has been throttled, and no other is waiting."""

    def released(self, arrival: Arrival, work: float) -> None:
        """A throttled request has been placed."""

    def open_nodes(self, mask: bytes, now: float) -> bytes:
        """Those nodes of `mask` that may take a throttled request now."""
        return mask

    def goes_first(self, now: float) -> bool:
        """Whether throttled requests are looked at before others of the same priority."""
        return True

    def is_starving(self, now: float) -> bool:
        """Whether other requests must leave the next free node to a throttled one."""
        return False
