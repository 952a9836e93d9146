"""Asks the server for a node, and waits for one where the pool lets a request wait."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterator
from typing import Any

import kvatlas
from kvatlas import AsyncClient, Mark, Placement
from kvatlas_core.fleet.request import DEFAULT_LEASE_S
from kvatlas_routing.apis import Work
from kvatlas_routing.capable_nodes import capable_nodes
from kvatlas_routing.catalog import Catalog
from kvatlas_routing.errors import ApiError
from kvatlas_routing.exchange import Exchange, Handling, Tokenized
from kvatlas_routing.progress import Stage
from kvatlas_routing.rate_limits import allowance_headers, retry_headers
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.salts import SaltChecks

_FALLBACKS = 2
_LISTED_S = 1.0  # how long the node list may lag behind a placement
# An engine that refuses connections is known to be down, or its agent silent, within this time.
_NOTICED_S = 6.0


class GaveWayError(Exception):
    """One of the request's rivals would do better. Whoever named them must end the placement."""

    def __init__(self, placement: Placement, tokenized: Tokenized | None) -> None:
        self.placement, self.tokenized = placement, tokenized


class Placing:
    def __init__(
        self, atlas: AsyncClient, catalog: Catalog, salts: SaltChecks, max_wait_s: float
    ) -> None:
        self._atlas, self._catalog, self._salts = atlas, catalog, salts
        self._max_wait_s = max_wait_s
        self._extending: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._extending:
            self._extending.cancel()

    async def wait_for_a_node(self, request: ApiRequest, waited_s: float) -> float:
        """Wait while the pool has no node that can serve. Returns the seconds waited in all.

        An empty prompt waits in the pool's queue, where autoscalers see it. The real one is placed
        afterwards, since its tokens and its eligible nodes depend on the engine that comes.
        """

        def can_serve() -> bool:
            return self._catalog.pool(request.pool).can_serve

        self._extending = self._extending or asyncio.create_task(self._extend_leases())
        if can_serve():
            return waited_s
        began, queueing = time.monotonic(), self._queueing(request, waited_s)
        with _as_api_errors(request):
            # It asks for a pair, because the nodes that come may be for prefill and for decoding.
            placement = await self._atlas.place(request.pool, [], pair=True, **queueing)
        if placement.gave_way:
            raise GaveWayError(placement, None)
        placement.cancel()
        await self._catalog.node_list.wait_for(can_serve, _LISTED_S)
        return waited_s + time.monotonic() - began

    async def book(
        self,
        request: ApiRequest,
        tokenized: Tokenized,
        handling: Handling,
        nodes: Collection[str] | None,
    ) -> tuple[Placement, float]:
        """The placement, and the seconds that the request has waited in all."""
        waited_s, asked, length = (
            tokenized.waited_s,
            request.cache.diagnostics,
            len(tokenized.prompt.tokens),
        )
        marks = [Mark(mark.token_range(length)[0], mark.lifetime_s) for mark in tokenized.marks]
        while True:
            with _as_api_errors(request):
                placement = await self._atlas.place(
                    request.pool,
                    tokenized.prompt.tokens,
                    media=tokenized.prompt.media,
                    salt=request.salt,
                    session=tokenized.session,
                    nodes=self._allowed_nodes(request, nodes),
                    pair=self._catalog.pool(request.pool).is_disaggregated and handling.sends_pairs,
                    max_tokens=request.max_tokens,
                    fallbacks=_FALLBACKS,
                    parts=tokenized.parts,
                    turn=request.turn,
                    compared_turn=asked.compared_turn if asked else None,
                    marks=marks,
                    tokenize_s=tokenized.seconds,
                    stream=request.streams and handling.sees_stream,
                    **self._queueing(request, waited_s),
                )
            if placement.gave_way:
                raise GaveWayError(placement, tokenized)
            waited_s += placement.waited_s
            with contextlib.ExitStack() as unless_returned:
                unless_returned.callback(placement.cancel)
                # A node that joined while the request was queued has not been checked yet.
                allowed = self._allowed_nodes(request, nodes) if placement.waited_s else None
                if allowed is None or placement.node in allowed:
                    unless_returned.pop_all()
                    return placement, waited_s

    def may_try_again(self, exchange: Exchange, failing_s: float) -> bool:
        """Whether to place a request anew that no node could be reached for, since `failing_s`.

        That goes on until the server has noticed, and queues the request. Of nodes whose agents are
        silent it never knows, so for those it goes on for as long as the request may wait.
        """
        request, error = exchange.request, exchange.error
        if exchange.stage is not Stage.REJECTED or not (error and error.unreachable):
            return False
        if not self._catalog.node_list.may_queue(request.pool):
            return False
        has_time = self._queueing(request, time.monotonic() - request.arrived_at)["wait_s"] > 0
        return has_time and (failing_s < _NOTICED_S or exchange.placement.degraded)

    async def _extend_leases(self) -> None:
        while True:
            await asyncio.sleep(DEFAULT_LEASE_S / 3)
            self._atlas.extend_leases()

    def _allowed_nodes(self, request: ApiRequest, nodes: Collection[str] | None) -> set[str] | None:
        pool = self._catalog.pool(request.pool)
        return self._salts.safe_nodes(request, pool, capable_nodes(request, pool, nodes))

    def _queueing(self, request: ApiRequest, waited_s: float) -> dict[str, Any]:
        """The arguments of a placement that do not depend on its prompt."""
        has_limits = request.tenant in self._catalog.node_list.tenants
        may_wait = request.api.work is not Work.COUNTS
        return {
            "wait_s": max(self._max_wait_s - waited_s, 0) if may_wait else 0,
            "router_wait_s": waited_s,
            "request_id": request.id,
            "priority": request.priority,
            "tenant": request.tenant
            if has_limits
            else request.fairness_id or request.tenant or None,
            "repeat": request.is_repeat or waited_s > 0,
            "rivals": request.rivals,
            "offer_s": request.offer_s,
            "lora": request.lora,
            "version": request.version,
        }


@contextlib.contextmanager
def _as_api_errors(request: ApiRequest) -> Iterator[None]:
    try:
        yield
    except kvatlas.RateLimitError as error:
        later = retry_headers(error.retry_after_s) | allowance_headers(
            request.path, error.allowance
        )
        raise ApiError(
            429, f"Rate limit reached: {error}.", code="rate_limit_exceeded", headers=later
        ) from None
    except kvatlas.OverloadedError as error:
        message, later = f"The model is overloaded: {error}", retry_headers(error.retry_after_s)
        raise ApiError(429, message, code="rate_limit_exceeded", headers=later) from None
    except kvatlas.InvalidRequestError as error:
        raise ApiError(400, f"The prompt cannot be placed: {error}") from None
    except kvatlas.KvatlasError as error:
        raise ApiError(503, f"No node can take the request: {error}") from None
