"""How fast a pool's engines load KV from each slower tier, learned from times to first token."""

from math import inf
from typing import Final

from kvatlas_core.fleet.rates import Rate
from kvatlas_core.index.planes import Tier

_MEMORY: Final = 64  # in requests
_SAMPLE_TOKENS: Final = 1_024  # the time of a shorter load is mostly scheduling
_MOSTLY: Final = 0.8  # a request times a tier only if this share of what it loads comes from there
# A speed is forgotten after this long without a sample, so that a slow tier is tried again.
_FORGET_S: Final = 300.0


class ReloadSpeeds:
    def __init__(self) -> None:
        self.tokens_per_ms = [0.0] * len(Tier)  # by tier; 0 until it is measured
        self._rates = [Rate(memory=_MEMORY) for _ in Tier]
        self._sampled_at = [-inf] * len(Tier)

    def observe(self, reach_tokens: list[int], ms: float, now: float) -> None:
        """`reach_tokens` is the cached prefix, using the tiers up to each one.

        `ms` is the request's time less that of its prefill.
        """
        loaded = reach_tokens[-1] - reach_tokens[0]
        for tier in range(1, len(reach_tokens)):
            tokens = reach_tokens[tier] - reach_tokens[tier - 1]
            if tokens >= max(_SAMPLE_TOKENS, _MOSTLY * loaded):
                self._add(tier, loaded, max(ms, 1.0), now)

    def age(self, now: float) -> None:
        for tier, sampled_at in enumerate(self._sampled_at):
            if self.tokens_per_ms[tier] and now - sampled_at > _FORGET_S:
                self._rates[tier].forget()
                self.tokens_per_ms[tier] = 0.0

    def _add(self, tier: int, tokens: int, ms: float, now: float) -> None:
        rate, speed = self._rates[tier], self.tokens_per_ms[tier]
        rate.add(tokens, ms, tokens / speed if speed else ms)
        self.tokens_per_ms[tier], self._sampled_at[tier] = rate.tokens_per_ms() or 0.0, now
