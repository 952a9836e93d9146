"""How fast a pool's nodes decode, learned from the lengths and times of their replies."""

from typing import Final

from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.rates import Rate

_MEMORY: Final = 256  # in replies
_SAMPLE_TOKENS: Final = 16  # a shorter reply's time is mostly noise
_SAME_SPEED: Final = 1.25  # nodes within this factor of the typical speed differ only by load
_MOST_DIFFERENT: Final = 20.0


class DecodeSpeeds:
    def __init__(self) -> None:
        self.output_tokens = 0.0  # of a typical reply
        self.ms_per_token = 0.0  # on a typical node; 0 until it is measured
        self._typical = Rate(memory=_MEMORY)
        self._replies = 0

    def observe(self, booking: Booking, output_tokens: int, now: float) -> None:
        """Call it when a reply has ended. Time that its node spent on prefills does not count."""
        self._replies = min(self._replies + 1, _MEMORY)
        self.output_tokens += (output_tokens - self.output_tokens) / self._replies
        if booking.prefilled_at is None or output_tokens < _SAMPLE_TOKENS or not booking.timed:
            return
        load = (booking.decode_node or booking.node).load
        elapsed_ms = (now - booking.prefilled_at) * 1000
        ms = elapsed_ms - (load.prefilled_ms - booking.node_prefilled_ms)
        if 2 * ms <= elapsed_ms:  # so much was taken off that the rest is mostly error
            return
        expected = load.decode_rate.tokens_per_ms() or self._typical.tokens_per_ms()
        for rate in (load.decode_rate, self._typical):
            rate.add(output_tokens, ms, output_tokens / expected if expected else ms)
        load.last_decoded = now
        own, typical = load.decode_rate.tokens_per_ms(), self._typical.tokens_per_ms()
        slowness = typical / own if own and typical else 1.0
        load.decode_slowness = min(slowness, _MOST_DIFFERENT) if slowness > _SAME_SPEED else 1.0
        self.ms_per_token = 1 / typical if typical else 0.0
