"""Whether a pool's requests are turns of conversations that soon go on, and lose their cache."""

from collections import OrderedDict
from math import exp
from typing import Final, NamedTuple

from kvatlas_core.fleet.request import Request
from kvatlas_core.keys import KEY_BYTES, key_at
from kvatlas_core.placement.history import REWRITTEN_GRAINS

_REMEMBERED: Final = 16_384
# The shares start as if this part of the caches had been seen, with nothing continued or lost.
_PRIOR: Final = 0.1


class _Turn(NamedTuple):
    tokens: int
    expires_at: float


class Conversations:
    """All amounts are prompt tokens. The sums fade over about one turnover of the caches."""

    def __init__(self, grain: int) -> None:
        self._grain = grain
        # The turns that have ended, by a key near the prompt's end.
        self._paused: OrderedDict[int, _Turn] = OrderedDict()
        self._ended = self._continued = self._lost = self._prior = 0.0

    @property
    def continued_share(self) -> float:
        """Of the turns that ended, those whose next turn came soon."""
        return self._continued / max(self._ended, self._prior, 1.0)

    @property
    def lost_share(self) -> float:
        """Of the turns that were continued, what had been evicted by then."""
        return self._lost / max(self._continued, self._prior, 1.0)

    def ended(self, request: Request, expires_at: float, capacity_tokens: int) -> None:
        """A turn that comes after `expires_at` does not count as continuing this one."""
        kept = exp(-request.tokens / max(capacity_tokens, 1))
        self._ended = self._ended * kept + request.tokens
        self._continued, self._lost = self._continued * kept, self._lost * kept
        self._prior = _PRIOR * capacity_tokens
        if (position := len(request.keys) // KEY_BYTES - 1 - REWRITTEN_GRAINS) >= 0:
            self._paused[key_at(request.keys, position)] = _Turn(request.tokens, expires_at)
            if len(self._paused) > _REMEMBERED:
                self._paused.popitem(last=False)

    def arrived(self, request: Request, cached_tokens: int, now: float) -> None:
        """Sets the request's `history_tokens`, if it continues a turn."""
        keys = memoryview(request.keys).cast("Q")
        # A turn seldom doubles its conversation, so only the later keys are looked up.
        for key in self._paused.keys() & keys[len(keys) // 2 :]:
            turn = self._paused[key]
            # Another question on the same document shares as much, but is no longer.
            grew = request.tokens >= turn.tokens + REWRITTEN_GRAINS * self._grain
            if grew and now <= self._paused.pop(key).expires_at:
                request.history_tokens = turn.tokens
                self._continued += turn.tokens
                self._lost += max(turn.tokens - cached_tokens, 0)
