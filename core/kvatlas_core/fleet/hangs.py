"""Decides whether a node's unanswered requests are hung, or only slow.

Silence alone proves little: a response that is not streamed shows nothing until its end, and a
streamed one may queue or think for minutes. So the engine's metrics and KV events are checked for
progress too.
"""

from typing import Final

from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.load import EngineLoad

LEAST_SILENCE_S: Final = 1.0
_FRESH_S: Final = 5.0  # an older scrape says nothing of the present
# How long a new request may take to show in the metrics. Some engines update them only every few
# dozen decode steps.
_IDLE_LAG_S: Final = 2.0
_WORKING_LAG_S: Final = 5.0
# With large blocks or rounded metrics, a decoding engine may show no progress for this long.
_STALL_S: Final = 60.0
_NEVER: Final = float("-inf")


class HangDetector:
    """Detects hangs on one node. `slow_s` is a wait that is far longer than usual in its pool."""

    def __init__(self) -> None:
        # The node's unanswered bookings, oldest first, except those already counted as hung.
        self.waiting: dict[Booking, None] = {}
        # Since when the node has had requests waiting without answering any.
        self._unanswered_since: float | None = None
        self._engine: EngineLoad | None = None
        self._sequence = 0
        self._scraped_at = _NEVER
        self._changed_at = _NEVER  # when its KV events or metrics last showed any change
        self._progressed_at = _NEVER  # the same, not counting requests that only pile up

    def opened(self, booking: Booking) -> None:
        self.waiting[booking] = None
        if self._unanswered_since is None:
            self._unanswered_since = booking.placed_at

    def answered(self, booking: Booking, now: float) -> None:
        self.waiting.pop(booking, None)
        self._unanswered_since = now if self.waiting else None

    def start_over(self) -> None:
        self.waiting.clear()
        self._unanswered_since = None

    def scraped(self, engine: EngineLoad | None, sequence: int, now: float) -> None:
        """`sequence` numbers the changes of the node's keys."""
        before = self._engine
        if sequence != self._sequence or (engine and _progressed(before or EngineLoad(), engine)):
            self._changed_at = self._progressed_at = now
        elif engine != before:
            self._changed_at = now
        self._engine, self._sequence, self._scraped_at = engine, sequence, now

    def engine(self, now: float) -> EngineLoad | None:
        """The engine's metrics, or None if they are too old."""
        return self._engine if now - self._scraped_at <= _FRESH_S else None

    def is_working(self, now: float) -> bool:
        """Whether the engine's metrics show requests that are making progress."""
        engine = self.engine(now)
        holds = engine is not None and engine.running + engine.waiting > 0
        return holds and now - self._progressed_at < _STALL_S

    def find(self, slow_s: float, now: float) -> list[Booking]:
        """The open bookings that hang."""
        if not self.waiting:
            return []
        timeout_s = self._timeout_s(slow_s)
        if self._silent_s(now) < timeout_s:
            return []
        engine = self.engine(now)
        lag_s = _lag_s(engine)
        late = [b for b in self.waiting if now - b.placed_at > slow_s + lag_s]
        lost: list[Booking] = []
        # If more requests are overdue than the engine has, it has lost the oldest of them.
        if engine:
            due = [b for b in late if now - b.placed_at >= timeout_s + lag_s and _is_here(b)]
            lost = due[: max(len(due) - engine.running - engine.waiting, 0)]
        rest = (b for b in late if self._hangs(b, b.request.stream, timeout_s, now))
        return list(dict.fromkeys([*lost, *rest]))

    def ended_hung(self, booking: Booking, slow_s: float, now: float) -> bool:
        """Whether a waiting booking hung, now that its caller or its lease has given up on it."""
        if now - booking.placed_at <= slow_s:
            return False
        return self._hangs(booking, True, self._timeout_s(slow_s), now)

    def _hangs(self, booking: Booking, answer_due: bool, timeout_s: float, now: float) -> bool:
        still_s = min(self._silent_s(now), now - self._changed_at)
        engine = self.engine(now)
        if not (engine and _is_here(booking)):
            return answer_due and still_s >= timeout_s
        # The engine has shown no activity since the placement, so it never started the request.
        if self._changed_at <= booking.placed_at:
            return still_s >= timeout_s + _lag_s(engine)
        stalled_s = min(self._silent_s(now), now - max(self._progressed_at, booking.placed_at))
        return stalled_s >= timeout_s + _STALL_S

    def _silent_s(self, now: float) -> float:
        return 0.0 if self._unanswered_since is None else now - self._unanswered_since

    def _timeout_s(self, slow_s: float) -> float:
        # The oldest request's prefill may legitimately delay all the others.
        first = next(iter(self.waiting))
        prefill_s = first.prefill_tokens / first.node.load.prefill_tokens_per_ms / 1000
        return max(slow_s, LEAST_SILENCE_S) + 2 * prefill_s


def _progressed(before: EngineLoad, after: EngineLoad) -> bool:
    fewer = after.running < before.running or after.waiting < before.waiting
    return fewer or after.kv_usage != before.kv_usage


def _lag_s(engine: EngineLoad | None) -> float:
    if not engine:
        return 0.0
    return _WORKING_LAG_S if engine.running else _IDLE_LAG_S


def _is_here(booking: Booking) -> bool:
    """Whether the request is known to be still on the node that it was placed on.

    A disaggregated request that is not streamed may have moved on to its decode node without any
    report.
    """
    return booking.request.stream or booking.decode_node in (None, booking.node)
