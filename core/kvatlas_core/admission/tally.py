"""What a queue has done, for status, metrics and warnings."""

from bisect import bisect_left
from collections import deque
from typing import Final

from kvatlas_core.fleet.rates import FadingRate

WAIT_BOUNDS_S: Final = (0.05, 0.25, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
_RECENT_S: Final = 60.0
_SAMPLE_S: Final = 5.0
_SAMPLES: Final = 4
GROWTH_S: Final = _SAMPLE_S * (_SAMPLES - 1)


class QueueTally:
    def __init__(self) -> None:
        # A histogram of waits: one count for each bound, and one for longer waits.
        self.waits = [0] * (len(WAIT_BOUNDS_S) + 1)
        self.waited_s = 0.0
        self.refusals = 0
        self.backlog = 0  # the requests that await a first token, here or in an engine
        self._released, self._waited = FadingRate(_RECENT_S), FadingRate(_RECENT_S)
        self._backlogs: deque[int] = deque(maxlen=_SAMPLES)
        self._sampled_at = float("-inf")

    def released(self, waited_s: float, now: float) -> None:
        self.waits[bisect_left(WAIT_BOUNDS_S, waited_s)] += 1
        self.waited_s += waited_s
        self._released.add(1, now)
        self._waited.add(waited_s, now)

    def recent_wait_s(self, now: float) -> float:
        """The mean wait of the requests that were recently released from the queue."""
        per_s = self._released.per_s(now)
        return self._waited.per_s(now) / per_s if per_s * _RECENT_S >= 0.5 else 0.0

    def sample(self, backlog: int, now: float) -> None:
        self.backlog = backlog
        if now - self._sampled_at >= _SAMPLE_S:
            self._sampled_at = now
            self._backlogs.append(backlog)

    def growth(self) -> tuple[int, int] | None:
        """The backlog GROWTH_S ago and now, or None unless it grew with every sample."""
        sizes = list(self._backlogs)
        if len(sizes) == _SAMPLES and sizes == sorted(set(sizes)):
            return sizes[0], sizes[-1]
        return None
