"""One tenant's limits in one pool. Its home enforces them, or a client while none answers."""

from collections.abc import Collection
from typing import Final, NamedTuple

# A tenant that was idle may use this many seconds of its rate at once, or a few requests. So a
# server that takes over a pool, and starts everyone with a full bucket, gives little away.
_BURST_S: Final = 2.0
_LEAST_BURST_REQUESTS: Final = 5.0
_CONCURRENCY_RETRY_S: Final = 1.0


class TenantLimits(NamedTuple):
    """0 means no limit."""

    requests_per_min: float = 0.0
    tokens_per_min: float = 0.0
    max_concurrent: int = 0
    share: float = 1.0  # of the prefill under a backlog, relative to other tenants' shares
    models: frozenset[str] = frozenset()  # empty means all
    keep_at_home: bool = False

    def allows(self, pool_names: Collection[str], lora: str) -> bool:
        """An adapter needs to be listed by its own name, and a pool by any of its names."""
        return not (self.models and self.models.isdisjoint([lora] if lora else pool_names))


class Allowance(NamedTuple):
    """What a tenant has left at this moment, and in how many seconds it has all of it again."""

    requests_per_min: float
    requests_left: int
    requests_reset_s: float
    tokens_per_min: float
    tokens_left: int
    tokens_reset_s: float
    routers: int  # that have lately placed its requests


class QuotaExceededError(Exception):
    def __init__(self, message: str, retry_after_s: float, allowance: Allowance) -> None:
        super().__init__(message)
        self.retry_after_s, self.allowance = retry_after_s, allowance


class TokenBucket:
    """It may go into debt, so a request of any size is admitted, and paid for afterwards."""

    def __init__(self) -> None:
        self.per_min = self._size = self._used = self._at = 0.0

    def resize(self, per_min: float, least: float) -> None:
        self.per_min, self._size = per_min, max(per_min / 60 * _BURST_S, least)
        self._used = self._used if per_min else 0.0

    def take(self, amount: float, now: float) -> None:
        if self.per_min:
            self._used, self._at = max(self._used_at(now) + amount, 0.0), now

    def left(self, now: float) -> int:
        return max(int(self._size - self._used_at(now)), 0) if self.per_min else 0

    def wait_s(self, amount: float, now: float) -> float:
        """Until it holds this much, or is full."""
        lacking = self._used_at(now) + min(amount, self._size) - self._size
        return max(lacking, 0.0) * 60 / self.per_min if self.per_min else 0.0

    def reset_s(self, now: float) -> float:
        return self.wait_s(self._size, now)

    def _used_at(self, now: float) -> float:
        return max(self._used - max(now - self._at, 0.0) * self.per_min / 60, 0.0)


class Quota:
    def __init__(self, tenant: str, limits: TenantLimits) -> None:
        self.requests, self.tokens = TokenBucket(), TokenBucket()
        self.routers = 1
        self._tenant = tenant
        self.set_limits(limits)

    def set_limits(self, limits: TenantLimits) -> None:
        self.limits, per_min = limits, limits.requests_per_min
        self.requests.resize(per_min, max(min(per_min, _LEAST_BURST_REQUESTS), 1.0))
        self.tokens.resize(limits.tokens_per_min, 1.0)

    def admit(self, open_requests: int, now: float) -> None:
        """Count a request, or raise QuotaExceededError. Its tokens are taken separately."""
        limits, wait_s, limit = self.limits, 0.0, ""
        if 0 < limits.max_concurrent <= open_requests:
            wait_s, limit = _CONCURRENCY_RETRY_S, f"{limits.max_concurrent:,} concurrent requests"
        for bucket, things in ((self.requests, "requests"), (self.tokens, "tokens")):
            if (needs_s := bucket.wait_s(1.0, now)) > wait_s:
                wait_s, limit = needs_s, f"{bucket.per_min:,.10g} {things} a minute"
        if limit:
            message = f"the tenant {self._tenant!r} is at its limit of {limit}"
            raise QuotaExceededError(message, max(wait_s, 0.001), self.allowance(now))
        self.requests.take(1.0, now)

    def allowance(self, now: float) -> Allowance:
        requests, tokens = self.requests, self.tokens
        return Allowance(
            requests.per_min,
            requests.left(now),
            requests.reset_s(now),
            tokens.per_min,
            tokens.left(now),
            tokens.reset_s(now),
            self.routers,
        )
