"""Tenants' limits while no server answers. Each router then keeps to its own part of them."""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from math import ceil

from kvatlas.transport.errors import RateLimitError, forbidden_model
from kvatlas_core.tenants.quota import Quota, QuotaExceededError, TenantLimits
from kvatlas_proto.v1.router_pb2 import Finish, PlaceRequest, PlaceResponse

_MEMORY = 16  # placements, over which the cached share is averaged


@dataclass
class _Known:
    """Of one tenant in one pool."""

    routers: int = 1
    cached_share: float = 0.0
    quota: Quota | None = None


class OwnLimits:
    """Thread-safe."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], _Known] = {}
        self._lock = threading.Lock()

    def hear(self, request: PlaceRequest, response: PlaceResponse) -> None:
        """Call it for each answer that has an allowance."""
        known = self._known.setdefault((request.model, request.tenant), _Known())
        known.routers = max(response.allowance.routers, 1)
        share = response.target.cached_tokens / max(request.prompt.length, 1)
        known.cached_share += (share - known.cached_share) / _MEMORY

    def admit(
        self,
        request: PlaceRequest,
        limits: TenantLimits,
        pool_names: Collection[str],
        open_requests: int,
        cached_token_fraction: float,
    ) -> None:
        """Raises as a server would."""
        if not limits.allows(pool_names, request.prompt.lora):
            raise forbidden_model(request.tenant, request.prompt.lora or request.model)
        with self._lock:
            now = time.monotonic()
            known = self._known.setdefault((request.model, request.tenant), _Known())
            own = limits._replace(
                requests_per_min=limits.requests_per_min / known.routers,
                tokens_per_min=limits.tokens_per_min / known.routers,
                max_concurrent=ceil(limits.max_concurrent / known.routers),
            )
            quota = known.quota = known.quota or Quota(request.tenant, own)
            quota.set_limits(own)
            try:
                if not request.repeat:
                    quota.admit(open_requests, now)
            except QuotaExceededError as error:
                message = f"{error}, which is this router's part while no server answers"
                raise RateLimitError(message, error.retry_after_s, error.allowance) from None
            discount = known.cached_share * (1 - cached_token_fraction)
            quota.tokens.take(request.prompt.length * (1 - discount), now)

    def charge_output(self, request: PlaceRequest, finish: Finish) -> None:
        known = self._known.get((request.model, request.tenant))
        if known and known.quota:
            output_tokens = finish.usage.output or finish.output_tokens
            with self._lock:
                known.quota.tokens.take(output_tokens, time.monotonic())
