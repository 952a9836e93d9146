"""Reads a caller's deadlines, which are on its own clock, on ours.

A timeout would not do: it cannot tell how long a query lay in buffers before it was read.
"""

_DRIFT = 0.001  # the fastest that two clocks are assumed to drift apart, in seconds a second


class CallerClock:
    """Estimates how far our clock is ahead of a caller's, from its least delayed message."""

    def __init__(self) -> None:
        self._ahead_s = float("inf")
        self._heard_at = 0.0

    def hear(self, clock_ms: int, now: float) -> None:
        if clock_ms:
            drifted_s = self._ahead_s + _DRIFT * (now - self._heard_at)
            self._ahead_s, self._heard_at = min(drifted_s, now - clock_ms / 1000), now

    def has_passed(self, deadline_ms: int, now: float) -> bool:
        return bool(deadline_ms) and now > deadline_ms / 1000 + self._ahead_s
