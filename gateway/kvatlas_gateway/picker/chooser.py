"""What becomes of a request: where it goes and how, or the response that it gets at once."""

import random
import re
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec

from kvatlas import NodeStatus
from kvatlas_gateway.picker import contract
from kvatlas_gateway.picker.addresses import Addresses
from kvatlas_gateway.picker.config import PickerConfig
from kvatlas_gateway.picker.stream import Forward, Request, Response
from kvatlas_gateway.routing.apis import APIS, RESPONSES
from kvatlas_gateway.routing.calls import Call, digest
from kvatlas_gateway.routing.cards import Cards
from kvatlas_gateway.routing.dispatcher import Dispatcher
from kvatlas_gateway.routing.errors import ApiError
from kvatlas_gateway.routing.outbound import RANK_HEADER
from kvatlas_gateway.routing.tenants import PRIORITY_HEADER, Caller
from kvatlas_gateway.routing.trips import Trip

_MODELS = re.compile(r"GET /v1/models(?:/(.+))?")
_STORED_RESPONSE = re.compile(rf"GET {RESPONSES}/([^/]+)|POST {RESPONSES}/([^/]+)/cancel")
# An engine's compressed response could not be read for its counts.
_PLAIN_JSON = {"content-type": "application/json", "accept-encoding": "identity"}


class Pick(NamedTuple):
    forward: Forward
    addresses: list[str]  # the trip's target, and then each of its fallbacks
    node: str


class Chooser:
    def __init__(self, config: PickerConfig, dispatcher: Dispatcher) -> None:
        self._config = config
        self._dispatcher = dispatcher
        self._catalog = dispatcher.catalog
        self._cards = Cards(dispatcher.catalog, dispatcher.engines)
        self._addresses = Addresses(config.rank_ports)

    def identify(self, request: Request) -> Caller:
        if request.fails_open and self._config.api_keys_file:
            message = (
                "The proxy fails open, so it would serve callers without a key whenever the picker "
                "is down. Set fail_open to false in its configuration."
            )
            raise ApiError(500, message)
        headers, priorities = request.headers, self._config.objectives
        if (objective := contract.header(request, contract.OBJECTIVE)) in priorities:
            headers = headers | {PRIORITY_HEADER: str(priorities[objective])}
        return self._dispatcher.identify(headers)

    async def read(self, caller: Caller, request: Request) -> Call | None:
        """None for a request that has no prompt to place."""
        if request.method != "POST" or request.path not in APIS:
            return None
        try:
            call = await self._dispatcher.read(
                caller, request.path, request.headers, request.content
            )
        except ApiError as error:
            # The engine may understand it. But a tenant's request must not go without its salt.
            if error.status in (400, 415) and not caller.tenant:
                return None
            raise
        name = contract.header(request, contract.FAIRNESS_ID)
        if name and self._config.trust_fairness_id:
            return replace(call, fairness_id=digest(name)[:12].hex())
        return call

    async def place(self, call: Call, request: Request, sees_body: bool) -> Trip:
        nodes = None
        if (subset := contract.subset_of(request)) is not None:
            pool = self._catalog.pools[call.pool]
            within = await self._addresses.within(subset, pool.listed.values())
            nodes = {node.node for node in within if node.role != "prefill"}
            if nodes and pool.is_split:  # the subset limits only where the proxy sends it
                nodes |= {node.node for node in pool.nodes if node.role == "prefill"}
        return await self._dispatcher.place(
            call, nodes=nodes, edits_stream=False, sees_body=sees_body
        )

    async def pick(self, trip: Trip, request: Request) -> Pick:
        while not (address := await self._addresses.of(trip.target)):
            trip.broke(error := _no_address(trip.target.node))
            if not trip.fall_back():
                raise error
        addresses = [address, *await self._fallbacks(trip)]
        _, headers, content = await self._dispatcher.work_on(trip.call, trip.request)
        headers |= _PLAIN_JSON
        if trip.handover:
            if not (prefill := await self._addresses.of(trip.placement)):
                trip.broke(error := _no_address(trip.placement.node), trip.placement.node)
                raise error
            headers[contract.PREFILL_HOST] = prefill
        if self._config.rank_ports:
            headers.pop(RANK_HEADER, None)
        pick = self._pick(request, trip.target.node, addresses, headers, content)
        if "content-encoding" in request.headers:  # the new body is plain
            pick.forward.remove_headers.append("content-encoding")
        return pick

    async def without_prompt(self, caller: Caller, request: Request) -> Pick | Response:
        route = f"{request.method} {request.path}"
        if found := _MODELS.fullmatch(route):
            return Response(200, await self._models(found[1]))
        headers = self._dispatcher.engines.bearer.headers
        if found := _STORED_RESPONSE.fullmatch(route):
            nodes = [self._dispatcher.response_ids.holder(caller.tenant, found[1] or found[2])]
        elif caller.tenant:
            raise ApiError(404, f"Not Found: {route[:200]}")
        else:
            nodes = [node for pool in self._catalog.pools.values() for node in pool.nodes]
            if request.path not in APIS:
                headers = {}  # our key must not open the engines' other routes
        node, address = await self._any_of(nodes, request)
        return self._pick(request, node.node, [address], headers, request.content)

    def _pick(
        self, request: Request, node: str, to: list[str], headers: dict[str, str], content: bytes
    ) -> Pick:
        destination = {contract.DESTINATION: ",".join(to)}
        keys = ["authorization", "x-api-key"] if self._config.api_keys_file else []
        forward = Forward(
            content=content,
            set_headers=headers | destination,
            remove_headers=contract.steering_headers(request) + keys,
            metadata={contract.BALANCER: destination},
        )
        return Pick(forward, to, quote(node, safe=":/@[]"))

    async def _fallbacks(self, trip: Trip) -> list[str]:
        """The proxy retries with the very same request, so only nodes that it suits are kept."""
        placement, kept = trip.placement, {}
        names_its_node = trip.target is not placement or trip.call.path == RESPONSES
        for other in placement.fallbacks if self._config.fallback_list else ():
            same_rank = self._config.rank_ports or other.headers == placement.headers
            suits = same_rank and other.fields == placement.fields and not names_its_node
            if suits and (address := await self._addresses.of(other)):
                kept[address] = other
        placement.fallbacks = tuple(kept.values())
        return list(kept)

    async def _any_of(self, nodes: list[NodeStatus], request: Request) -> tuple[NodeStatus, str]:
        if (subset := contract.subset_of(request)) is not None:
            nodes = await self._addresses.within(subset, nodes)
        for node in random.sample(nodes, len(nodes)):
            if node.role != "prefill" and (address := await self._addresses.of(node)):
                return node, address
        raise ApiError(503, "No node can take the request: none is eligible.")

    async def _models(self, name: str | None) -> bytes:
        self._catalog.require_listing()
        if name:
            model = await self._catalog.resolve(name := unquote(name))
            return msgspec.json.encode((await self._cards.of({name: model}))[0])
        cards = await self._cards.of(self._catalog.names())
        return msgspec.json.encode({"object": "list", "data": cards})


def _no_address(node: str) -> ApiError:
    error = ApiError(502, f"{node} has no usable address; give its agent --advertise-url.")
    error.never_ran = True
    return error
