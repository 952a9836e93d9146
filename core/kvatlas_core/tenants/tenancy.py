"""The tenants of one pool: admits their requests, charges for them, and keeps their totals."""

from collections.abc import Mapping
from typing import Final

from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.request import Request, TokenCounts
from kvatlas_core.placement.policy import Placer
from kvatlas_core.tenants.quota import Allowance, Quota, QuotaExceededError, TenantLimits

_MAX_TOTALS: Final = 1_024  # of tenants without limits; further ones are counted together
OTHERS: Final = "(others)"
_ROUTER_MEMORY_S: Final = 30.0


class TenantTotals:
    requests: int = 0  # that ran, here or at a peer
    forwarded: int = 0
    refusals: int = 0  # for its own limits
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    node_s: float = 0.0  # its prefill, and its part of the nodes on which it decoded
    saved_node_s: float = 0.0  # the prefill that its cache hits spared


class Tenancy:
    def __init__(self, placer: Placer) -> None:
        self.totals: dict[str, TenantTotals] = {}
        self.quotas: dict[str, Quota] = {}  # of the tenants that an operator has set up
        self._placer = placer
        self._routers: dict[str, dict[str, float]] = {}  # by tenant, when each last asked

    def set_limits(self, limits: Mapping[str, TenantLimits]) -> None:
        """What a tenant has used stays used."""
        self.quotas = {
            name: self.quotas.get(name) or Quota(name, each) for name, each in limits.items()
        }
        for name, each in limits.items():
            self.quotas[name].set_limits(each)

    def admit(self, request: Request, quota: Quota, open_requests: int, now: float) -> None:
        """Raises QuotaExceededError. A repeat was admitted when it was first placed."""
        request.share = quota.limits.share
        routers = self._routers.setdefault(request.tenant, {})
        routers[request.router] = now
        quota.routers = len(routers)
        if request.is_repeat or request.waited_s:
            return
        try:
            quota.admit(open_requests, now)
        except QuotaExceededError:
            self._totals_of(request.tenant).refusals += 1
            raise

    def allowance(self, tenant: str, now: float) -> Allowance | None:
        quota = self.quotas.get(tenant)
        return quota.allowance(now) if quota else None

    def charge(self, request: Request, counts: TokenCounts, now: float) -> None:
        """In place of what it was charged before: first an estimate, and then the real counts."""
        if quota := self.quotas.get(request.tenant):
            discount = 1 - self._placer.settings.cached_token_fraction
            tokens = counts.prompt - min(counts.cached, counts.prompt) * discount + counts.output
            quota.tokens.take(tokens - request.charged_tokens, now)
            request.charged_tokens = tokens

    def refund(self, request: Request, now: float) -> None:
        """For a request that no engine ran."""
        if request.charged_tokens:
            self.charge(request, TokenCounts(0, 0, 0), now)

    def decline(self, request: Request, now: float) -> None:
        """An offer that we do not take costs the peer that made it nothing."""
        self.refund(request, now)
        if (quota := self.quotas.get(request.tenant)) and not request.is_repeat:
            quota.requests.take(-1.0, now)

    def ran(self, booking: Booking, counts: TokenCounts, now: float) -> None:
        totals = self._count(booking.origin or booking.request, counts, now)
        work, per_s = self._placer.estimates.work, booking.node.load.prefill_tokens_per_ms * 1000
        prefill_s = work(counts.prompt, counts.cached) / per_s
        totals.saved_node_s += work(counts.prompt, 0) / per_s - prefill_s
        decoding_s = max(now - (booking.prefilled_at or booking.placed_at + prefill_s), 0.0)
        sharers = 1 + (booking.decode_node or booking.node).load.bookings
        totals.node_s += prefill_s + decoding_s / sharers

    def ran_at_peer(self, request: Request, counts: TokenCounts, now: float) -> None:
        self._count(request, counts, now).forwarded += 1

    def tick(self, now: float) -> None:
        self._routers = {
            tenant: {name: at for name, at in routers.items() if now - at < _ROUTER_MEMORY_S}
            for tenant, routers in self._routers.items()
            if routers
        }

    def _count(self, request: Request, counts: TokenCounts, now: float) -> TenantTotals:
        self.charge(request, counts, now)
        totals = self._totals_of(request.tenant)
        totals.requests += 1
        totals.prompt_tokens += counts.prompt
        totals.cached_tokens += min(counts.cached, counts.prompt)
        totals.output_tokens += counts.output
        return totals

    def _totals_of(self, tenant: str) -> TenantTotals:
        if not (totals := self.totals.get(tenant)):
            has_room = tenant in self.quotas or len(self.totals) < _MAX_TOTALS
            totals = self.totals.setdefault(tenant if has_room else OTHERS, TenantTotals())
        return totals
