"""The options for reading a trace, and what the reader detected in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from kvatlas_sim.trace import arrival_rate, spoken_duration


class TimeUnit(StrEnum):
    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"


_SECONDS = {TimeUnit.S: 1.0, TimeUnit.MS: 1e-3, TimeUnit.US: 1e-6, TimeUnit.NS: 1e-9}
_EPOCH_S = 1.2e9, 2.5e9  # the years 2008 to 2049
# Plausible request rates. The bounds are less than a factor of 1,000 apart, so a trace's rate is
# plausible in at most one unit of time.
_USUAL_REQUESTS_PER_S = 0.06, 50.0


@dataclass(kw_only=True)
class Reading:
    block_size: int | None = None
    seed: int = 0
    time_unit: TimeUnit | None = None  # after reading, the unit that was used
    tokenizer: str | None = None
    model: str | None = None  # after reading, the model whose requests were kept

    format: str = ""
    notes: list[str] = field(default_factory=list)  # warnings to show the user

    # The real fleet's figures, which only a recording has.
    nodes: int | None = None
    cache_tokens: int | None = None
    hit_rate: float | None = None

    def note_missing_ids(self, requests: int) -> None:
        if requests:
            self.notes.append(f"Requests without `hash_ids` ({requests:,}) never hit the cache.")

    def seconds_per_unit(self, times: Sequence[float], usual: TimeUnit, each: float = 1) -> float:
        """Picks the unit of `times`: the user's, else that of a Unix time, else the `usual` one.

        `each` is the number of requests per timestamp, for traces that time only some rows.
        """
        if not self.time_unit:
            self.time_unit = _epoch_unit(min(times, default=0))
        if not self.time_unit:
            self.time_unit = usual
            self._note_doubt(sorted(times), usual, each)
        return _SECONDS[self.time_unit]

    def _note_doubt(self, times: list[float], unit: TimeUnit, each: float) -> None:
        if not times or times[0] == times[-1]:
            return
        span = times[-1] - times[0]
        rate = each * (arrival_rate(times) or len(times) / span) / _SECONDS[unit]
        slowest, fastest = _USUAL_REQUESTS_PER_S
        if rate > fastest and unit is TimeUnit.MS:
            other = TimeUnit.S
        elif rate < slowest:
            other = TimeUnit.MS if unit is TimeUnit.S else TimeUnit.US
        else:
            return
        ours, theirs = (spoken_duration(span * _SECONDS[one]) for one in (unit, other))
        self.notes.append(
            f"The unit of time is in doubt. Read as {unit}, as is usual in this format, the trace "
            f"lasts {ours}; as {other} it would last {theirs}. "
            f"Settle it with --time-unit {unit} or --time-unit {other}."
        )


def _epoch_unit(time: float) -> TimeUnit | None:
    """The unit in which `time` is a plausible Unix timestamp, if there is one."""
    earliest, latest = _EPOCH_S
    return next((unit for unit, s in _SECONDS.items() if earliest < time * s < latest), None)
