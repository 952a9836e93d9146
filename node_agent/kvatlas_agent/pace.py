"""When to wake. Waking costs an agent far more than the work that it wakes for."""

import asyncio
import time

_PAUSE_PER_BATCH_S = 0.02
_LONGEST_PAUSE_S = 0.1
_BURST_S = 1.0  # this much of the pauses is waived after a quiet period


class RoundPacer:
    """Handles a batch at once after a quiet period, and a steady flow of batches in rounds."""

    def __init__(self) -> None:
        self._paused_until = 0.0

    def handled(self, batches: int, now: float) -> None:
        pause = min(batches * _PAUSE_PER_BATCH_S, _LONGEST_PAUSE_S)
        self._paused_until = max(self._paused_until, now) + pause

    def wait(self, now: float) -> float:
        return max(self._paused_until - now - _BURST_S, 0)


async def next_tick(interval: float) -> None:
    """Sleep until a multiple of `interval`, so that periodic tasks wake together."""
    early = 0.002  # timers are rounded to milliseconds
    await asyncio.sleep(interval + early - (time.monotonic() + early) % interval)
