"""Speeds, learned from reports that may be missing, tiny or absurd."""

from dataclasses import dataclass
from math import exp, inf
from typing import Final

DEFAULT_TOKENS_PER_MS: Final = 10.0
_SLOWEST_TOKENS_PER_MS: Final = 0.005
_FASTEST_TOKENS_PER_MS: Final = 250.0
_QUICKEST_MS: Final = 5.0
_OUTLIER: Final = 4.0  # a report counts as at most this many times what was expected
_TRUSTED_SAMPLES: Final = 4
_SLOPE_MEMORY: Final = 2_048  # how many samples the fit of the slope spans
_STEEPEST: Final = 1 / 8_192


def plausible(tokens: int, elapsed_ms: float) -> bool:
    """Whether an engine could have been so quick. False for NaN."""
    return elapsed_ms >= max(_QUICKEST_MS, tokens / _FASTEST_TOKENS_PER_MS)


@dataclass(slots=True)
class Rate:
    """A speed: the ratio of decaying sums of tokens and of time.

    Summing first evens out the errors of requests that were prefilled in the same step.
    """

    memory: int  # in samples
    _tokens: float = 0.0
    _positions: float = 0.0  # the sum of every token's position
    _ms: float = 0.0
    _credit: int = 0

    def tokens_per_ms(self, slope: float = 0.0) -> float | None:
        """The speed at a prompt's start, or None until most recent reports have been plausible.

        Old samples are weighed by today's `slope`, so the two together fit the mean time of the
        samples even if the slope is wrong.
        """
        if self._credit < _TRUSTED_SAMPLES:
            return None
        rate = (self._tokens + slope * self._positions) / (self._ms + 1e-9)
        return min(max(rate, _SLOWEST_TOKENS_PER_MS), _FASTEST_TOKENS_PER_MS)

    def add(self, tokens: float, ms: float, expected_ms: float, positions: float = 0.0) -> None:
        kept = 1 - 1 / self.memory
        self._tokens = self._tokens * kept + tokens
        self._positions = self._positions * kept + positions
        self._ms = self._ms * kept + min(ms, _OUTLIER * expected_ms)
        if self._credit < 2 * _TRUSTED_SAMPLES:
            self._credit += 1

    def doubt(self) -> None:
        """Count an implausible report against the measured speed.

        If most reports are impossibly fast, the few plausible ones have most likely just arrived
        late.
        """
        self._credit = max(self._credit - 1, 0)

    def forget(self) -> None:
        self._tokens, self._positions, self._ms, self._credit = 0.0, 0.0, 0.0, 0


class Slope:
    """How much more a token's prefill costs for each token of context before it.

    It fits `time = a x tokens + b x tokens x position` by least squares, and gives b / a.
    """

    def __init__(self) -> None:
        self.value = 0.0
        self._xx = self._xy = self._yy = self._xt = self._yt = 0.0
        self._samples = 0

    def add(self, tokens: int, position: float, time: float) -> None:
        x, y, kept = float(tokens), tokens * position, 1 - 1 / _SLOPE_MEMORY
        self._xx, self._xy = self._xx * kept + x * x, self._xy * kept + x * y
        self._xt, self._yt = self._xt * kept + x * time, self._yt * kept + y * time
        self._yy = self._yy * kept + y * y
        self._samples += 1
        a = self._yy * self._xt - self._xy * self._yt
        b = self._xx * self._yt - self._xy * self._xt
        # The fit can separate a from b only if the samples differ enough in position.
        varied = self._xy * self._xy < 0.98 * self._xx * self._yy
        if varied and a > 0 and self._samples > 4 * _TRUSTED_SAMPLES:
            self.value += (min(max(b / a, 0.0), _STEEPEST) - self.value) / 16


class FadingRate:
    """A rate per second, averaged over about the last `memory_s`."""

    def __init__(self, memory_s: float) -> None:
        self._memory_s = memory_s
        self._sum, self._at, self._since = 0.0, 0.0, inf

    def add(self, amount: float, now: float) -> None:
        self._sum, self._at, self._since = self.faded(now) + amount, now, min(self._since, now)

    def per_s(self, now: float) -> float:
        observed_s = max(now - self._since, self._memory_s / 10)
        return self.faded(now) / (self._memory_s * (1 - exp(-observed_s / self._memory_s)))

    def faded(self, now: float) -> float:
        """The sum of the amounts, each weighed less the older it is."""
        return self._sum * exp(min(self._at - now, 0.0) / self._memory_s)
