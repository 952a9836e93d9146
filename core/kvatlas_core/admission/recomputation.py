"""How much of a pool's prefill repeats work that it had done before, and lost to eviction."""

from math import exp
from typing import Final

_THRASHING: Final = 0.5  # the pool is thrashing from this share on
# The share is judged only once this part of the pool's cache capacity has been prefilled.
_ENOUGH: Final = 0.1


class Recomputation:
    def __init__(self) -> None:
        self._prefilled = self._recomputed = 0.0
        self._enough = False

    @property
    def share(self) -> float:
        """Over about one turnover of the caches."""
        return self._recomputed / self._prefilled if self._enough else 0.0

    @property
    def is_thrashing(self) -> bool:
        return self.share >= _THRASHING

    def observe(self, prefill_tokens: int, recomputed_tokens: int, capacity_tokens: int) -> None:
        kept = exp(-prefill_tokens / max(capacity_tokens, 1))
        self._prefilled = self._prefilled * kept + prefill_tokens
        self._recomputed = self._recomputed * kept + recomputed_tokens
        self._enough = self._prefilled > _ENOUGH * capacity_tokens
