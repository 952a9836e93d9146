"""The last hour of a pool's traffic, and of each node's, in intervals of a few seconds."""

from array import array
from collections import OrderedDict
from math import log
from typing import Final

from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.miss import Cause, corrected

INTERVAL_S: Final = 5.0
KEPT_S: Final = 3_900.0
POOL: Final = ""  # in place of a node's id
COLUMNS: Final = (
    "interval",  # its end, as a number of intervals since the timeline began
    "requests",
    "first_tokens",
    "first_token_p50_ms",
    "first_token_p90_ms",
    "hit_tokens",
    *(f"{cause.value}_tokens" for cause in Cause),
)
_CAUSES: Final = {cause: position for position, cause in enumerate(Cause, 1)}
_MAX_SERIES: Final = 4_096
_MOST: Final = 2**32 - 1


class Interval:
    """One that is still being counted."""

    def __init__(self) -> None:
        self.requests = 0
        self.tokens = [0] * (1 + len(_CAUSES))  # hits, and then misses by cause
        self.hit_shares = 0.0  # the sum of each request's own hit rate
        self.waits_ms: list[int] = []  # for a first token, since the router got the request
        self.log_engine_ms = 0.0  # the sum of the logarithms of the node's part in those

    def add(self, other: "Interval") -> None:
        self.requests += other.requests
        self.waits_ms += other.waits_ms
        for position, tokens in enumerate(other.tokens):
            self.tokens[position] += tokens

    def row(self, number: int) -> list[int]:
        waits, count = sorted(self.waits_ms) or [0], len(self.waits_ms)
        row = [number, self.requests, count, waits[count // 2], waits[count * 9 // 10]]
        return [min(value, _MOST) for value in row + self.tokens]


class Timeline:
    def __init__(self) -> None:
        self.first_request_at: float | None = None
        self._began_at: float | None = None
        self._number = 0
        self._open: dict[str, Interval] = {}
        # By node, the rows of the intervals that had traffic. The least recently active is first.
        self._series: OrderedDict[str, array[int]] = OrderedDict()

    def first_token(self, booking: Booking, now: float) -> None:
        if booking.timed:
            request, interval = booking.request, self._interval(booking)
            waited_s = now - request.arrived_at + request.tokenize_s + request.router_wait_s
            interval.waits_ms.append(max(int(waited_s * 1000), 0))
            interval.log_engine_ms += log(max((now - booking.placed_at) * 1000, 1.0))

    def ran(self, booking: Booking) -> None:
        """What the largest cause of its miss does not explain counts as new."""
        tokens, expected, found = (
            booking.request.tokens,
            booking.expected_tokens,
            booking.found_tokens,
        )
        if not tokens:
            return
        interval, hit = self._interval(booking), min(expected if found is None else found, tokens)
        miss = corrected(booking.miss, expected, expected, found)
        explained = min(miss.tokens, tokens - hit) if miss else 0
        interval.requests += 1
        interval.hit_shares += hit / tokens
        interval.tokens[0] += hit
        interval.tokens[_CAUSES[miss.cause if miss else Cause.NEW]] += explained
        interval.tokens[_CAUSES[Cause.NEW]] += tokens - hit - explained

    def tick(self, now: float) -> dict[str, Interval] | None:
        """If an interval has just ended, the nodes' counts in it."""
        if self._began_at is None:
            self._began_at = now
        if (number := int((now - self._began_at) / INTERVAL_S)) <= self._number:
            return None
        ended, whole = self._open, Interval()
        self._open, self._number = {}, number
        for node_id, interval in ended.items():
            whole.add(interval)
            self._append(node_id, interval)
        if ended:
            self._append(POOL, whole)
        while self._series:
            rows = next(iter(self._series.values()))
            if len(self._series) <= _MAX_SERIES and not self._is_old(rows[-len(COLUMNS)]):
                break
            self._series.popitem(last=False)
        return ended

    def nodes(self) -> list[str]:
        """Those that have had traffic, also if they have left since."""
        return sorted(self._series.keys() - {POOL})

    def columns(self, node_id: str) -> dict[str, list[int]]:
        rows = self._series.get(node_id) or array("I")
        return {name: rows[at :: len(COLUMNS)].tolist() for at, name in enumerate(COLUMNS)}

    def end_of(self, interval: int) -> float:
        return (self._began_at or 0.0) + interval * INTERVAL_S

    def _interval(self, booking: Booking) -> Interval:
        if (interval := self._open.get(booking.node.id)) is None:
            interval = self._open[booking.node.id] = Interval()
            if self.first_request_at is None:
                self.first_request_at = booking.placed_at
        return interval

    def _append(self, node_id: str, interval: Interval) -> None:
        rows = self._series.setdefault(node_id, array("I"))
        rows.extend(interval.row(self._number))
        self._series.move_to_end(node_id)
        while self._is_old(rows[0]):
            del rows[: len(COLUMNS)]

    def _is_old(self, interval: int) -> bool:
        return (self._number - interval) * INTERVAL_S > KEPT_S
