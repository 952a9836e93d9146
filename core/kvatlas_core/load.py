"""How busy a node is, from its bookings and its engine's metrics, with nothing counted twice."""

from dataclasses import dataclass
from typing import NamedTuple


class EngineLoad(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    capacity_tokens: int = 0  # 0 if unknown


@dataclass(slots=True)
class NodeLoad:
    bookings: int = 0
    queued_tokens: int = 0  # booked, and still to be prefilled
    held_tokens: int = 0  # the whole prompts of all bookings
    engine: EngineLoad | None = None
    foreign_running: int = 0  # requests that bypassed kvatlas
    foreign_waiting: int = 0
    prefill_tokens_per_ms: float = 10.0
    _peak: int = 0  # the most bookings since the last scrape
    _earlier_peak: int = 0  # and in the period before that

    def book(self, prompt_tokens: int, prefill_tokens: int) -> None:
        self.bookings += 1
        self.held_tokens += prompt_tokens
        self.queued_tokens += prefill_tokens
        self._peak = max(self._peak, self.bookings)

    def prefilled(self, prefill_tokens: int) -> None:
        self.queued_tokens -= prefill_tokens

    def release(self, prompt_tokens: int) -> None:
        self.bookings -= 1
        self.held_tokens -= prompt_tokens

    def scraped(self, engine: EngineLoad | None) -> None:
        """A scrape is old when it arrives, so any recent booking may be among its requests."""
        self.engine = engine
        running, waiting = (engine.running, engine.waiting) if engine else (0, 0)
        foreign = max(0, running + waiting - max(self._peak, self._earlier_peak))
        self.foreign_waiting = min(foreign, waiting)
        self.foreign_running = foreign - self.foreign_waiting
        self._earlier_peak, self._peak = self._peak, self.bookings
