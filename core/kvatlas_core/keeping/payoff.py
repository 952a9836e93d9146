"""Whether keeping a tenant's marked prefixes gains more hits than it costs, in tokens.

A prefix that comes near eviction is charged what the room that it takes is worth to other prompts.
If it is used after it would have been evicted, it is credited with its size. Prefixes that were not
kept are counted too, so this learns what would have paid without trying it.

A tenant starts with some credit, so that a mark is honoured before anything is known. Clients that
mark every request say little by it, so the credit shrinks as a tenant marks more than its budget.
One that marks about as much as the caches hold gets nothing kept. Its renewals would only swap one
of its prefixes for another, and the estimates are too rough to tell when that gains.
"""

from typing import Final

_HALF_LIFE_S: Final = 1_800.0
_MOST_BUDGETS: Final = 2.0  # a balance stays within this many budgets, so it can turn round
_INDISCRIMINATE_BUDGETS: Final = 4.0


class Payoff:
    def __init__(self) -> None:
        self.marked_tokens = 0
        self.kept_tokens = 0
        # For prefixes that one request has used, and for those that several have.
        self._balances = [0.0, 0.0]
        self._changed_at = 0.0

    def add(self, tokens: float, is_reused: bool, budget: float, now: float) -> None:
        self._balances = [self._balance(False, now), self._balance(True, now)]
        most, self._changed_at = _MOST_BUDGETS * budget, now
        self._balances[is_reused] = min(max(self._balances[is_reused] + tokens, -most), most)

    def pays(self, is_reused: bool, budget: float, tenants: int, now: float) -> bool:
        """`tenants` is how many have marks. They share one budget's worth of credit."""
        if self.marked_tokens > _INDISCRIMINATE_BUDGETS * budget:
            return False
        credit = budget * min(budget / max(self.marked_tokens, 1), 1.0) / max(tenants, 1)
        return self._balance(is_reused, now) + credit > 0

    def _balance(self, is_reused: bool, now: float) -> float:
        fading: float = 0.5 ** (max(now - self._changed_at, 0.0) / _HALF_LIFE_S)
        return self._balances[is_reused] * fading
