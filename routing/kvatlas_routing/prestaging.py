"""Acting on the server's advice to warm another node with the start of a prompt."""

import asyncio
import time
from collections.abc import Sequence

from kvatlas import Prestage
from kvatlas_routing.counters import Counters
from kvatlas_routing.engine_client import EngineClient
from kvatlas_routing.prefill import prefill
from kvatlas_routing.request import ApiRequest

_BURST_S = 10.0


class Budget:
    """A token bucket that may go into debt, so that no prefix is too long ever to be sent."""

    def __init__(self, tokens_per_s: float, now: float) -> None:
        self._rate = tokens_per_s
        self._balance = tokens_per_s * _BURST_S
        self._updated_at = now

    def spend(self, tokens: int, now: float) -> bool:
        earned = (now - self._updated_at) * self._rate
        self._balance = min(self._balance + earned, self._rate * _BURST_S)
        self._updated_at = now
        if self._balance <= 0:
            return False
        self._balance -= tokens
        return True


class Prestager:
    def __init__(self, engines: EngineClient, tokens_per_s: float, counters: Counters) -> None:
        self._engines = engines
        self._budget = Budget(tokens_per_s, time.monotonic())
        self._counters = counters
        self._sending: dict[str, asyncio.Task[None]] = {}

    def offer(self, request: ApiRequest, tokens: Sequence[int], hint: Prestage) -> None:
        """Returns at once. A node gets one such request at a time, so real ones are not crowded."""
        node = hint.target.node
        if node in self._sending:
            self._counters.count("prestages", request.pool, "skipped")
        elif not self._budget.spend(hint.tokens, time.monotonic()):
            self._counters.count("prestages", request.pool, "over_budget")
        else:
            self._sending[node] = asyncio.create_task(self._send(request, tokens, hint))

    async def close(self) -> None:
        for task in self._sending.values():
            task.cancel()
        await asyncio.gather(*self._sending.values(), return_exceptions=True)

    async def _send(self, request: ApiRequest, tokens: Sequence[int], hint: Prestage) -> None:
        target, prefix = hint.target, tokens[: hint.tokens]
        try:
            is_sent = await prefill(self._engines, target, request.pool, prefix, request.salt)
        finally:
            del self._sending[target.node]
        self._counters.count("prestages", request.pool, "sent" if is_sent else "failed")
