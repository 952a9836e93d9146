"""Serves a request here or at a peer, and takes or declines what peers offer."""

import asyncio
from dataclasses import replace

from kvatlas import Placement
from kvatlas_gateway.peers import wire
from kvatlas_gateway.peers.forwarding import Forwarding, OfferResult
from kvatlas_gateway.peers.peer import Peer
from kvatlas_gateway.runtime import Runtime
from kvatlas_routing.apis import Work
from kvatlas_routing.errors import ApiError
from kvatlas_routing.exchange import Handling, Tokenized
from kvatlas_routing.placing import GaveWayError
from kvatlas_routing.rate_limits import allowance_headers
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import ApiResponse, Relay


class Peering:
    def __init__(self, runtime: Runtime, peers: list[Peer]) -> None:
        self._pipeline, self._metrics = runtime.pipeline, runtime.metrics
        self._peers = {peer.name: peer for peer in peers}

    async def watch(self) -> None:
        await asyncio.gather(*(peer.watch() for peer in self._peers.values()))

    def with_rivals(self, request: ApiRequest, offer: str | None) -> ApiRequest:
        """`offer` is the request's header. One that has it is never forwarded again."""
        if offer is not None:
            if (score_s := wire.read_seconds(offer)) is None:
                raise ApiError(400, f"{wire.OFFER_HEADER} must be a whole number.")
            return replace(request, offer_s=score_s)
        if not (self._peers and _can_leave(request)):
            return request
        model = wire.model_name(request.pool, request.lora)
        rivals = (peer.as_rival(model) for peer in self._peers.values())
        return replace(request, rivals=list(filter(None, rivals)))

    async def serve(self, request: ApiRequest, relay: Relay, handling: Handling) -> ApiResponse:
        try:
            return await self._pipeline.serve(request, relay, handling)
        except GaveWayError as error:
            placement, tokenized = error.placement, error.tokenized
        if request.offer_s is not None:
            raise _declined(placement)
        if response := await self._offer(request, tokenized, placement, relay):
            return response
        at_home = replace(request, rivals=(), is_repeat=True)
        return await self._pipeline.serve(at_home, relay, handling, tokenized)

    def models_for(self, tenant: str) -> wire.PeerModels:
        catalog = self._pipeline.catalog
        versions: dict[str, frozenset[str]] = {}
        for name, pool in catalog.pools.items():
            for lora in (None, *pool.adapters) if pool.can_serve else ():
                if catalog.allows(tenant, name, lora):
                    names = (wire.model_name(each, lora) for each in (name, *pool.aliases))
                    versions |= dict.fromkeys(names, frozenset(pool.valid_versions))
        return wire.PeerModels(versions)

    async def _offer(
        self, request: ApiRequest, tokenized: Tokenized | None, placement: Placement, relay: Relay
    ) -> ApiResponse | None:
        """None if the request is to be served here after all."""
        assert placement.gave_way
        peer = self._peers[placement.gave_way.rival]
        if not peer.is_available:
            placement.cancel()
            return None
        limits = allowance_headers(request.path, placement.allowance)
        forwarding = Forwarding(request, placement.gave_way, peer, limits)
        own_count = len(tokenized.prompt.tokens) if tokenized and tokenized.prompt.complete else 0
        result = OfferResult.FAILED
        try:
            result = await forwarding.run(relay, self._pipeline.engines.timeout_s)
        except asyncio.CancelledError:
            placement.cancel(usage=forwarding.token_counts(own_count))
            raise
        finally:
            self._metrics.count("peer_offers", request.pool, peer.name, result)
            if forwarding.response:
                placement.finish(usage=forwarding.token_counts(own_count))
            else:
                placement.cancel()
        if forwarding.response:
            self._metrics.count_response(request, forwarding.response)
        return forwarding.response


def _declined(placement: Placement) -> ApiError:
    assert placement.gave_way
    placement.cancel()
    wait = {wire.WAIT_HEADER: str(int(placement.gave_way.wait_s * 1000))}
    return ApiError(wire.DECLINED, "It would not be quicker here.", headers=wait)


def _can_leave(request: ApiRequest) -> bool:
    """Not if it reads or leaves anything that only this cluster has."""
    body, cache = request.body, request.cache
    is_stored = request.api.stores_responses and (request.holder or body.get("store") is not False)
    if is_stored or cache.diagnostics or cache.warms or request.api.work is Work.COUNTS:
        return False
    return request.uses_the_indexed_cache
