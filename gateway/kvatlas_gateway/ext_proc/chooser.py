"""What becomes of a request: where it goes and how, or the response that it gets at once."""

import random
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec

from kvatlas import NodeStatus
from kvatlas_engines import adapter_for
from kvatlas_engines.requests import RESPONSES
from kvatlas_gateway.ext_proc import contract
from kvatlas_gateway.ext_proc.addresses import Addresses
from kvatlas_gateway.ext_proc.config import PickerConfig
from kvatlas_gateway.ext_proc.stream import DirectResponse, Forward, ProxiedRequest
from kvatlas_gateway.model_cards import ModelCards
from kvatlas_gateway.runtime import Runtime
from kvatlas_gateway.tenants import PRIORITY_HEADER
from kvatlas_routing.apis import APIS
from kvatlas_routing.errors import ApiError
from kvatlas_routing.exchange import Exchange, Handling
from kvatlas_routing.request import ApiRequest, Caller, digest

_MODELS = re.compile(r"GET /v1/models(?:/(.+))?")
_STORED_RESPONSE = re.compile(rf"GET {RESPONSES}/([^/]+)|POST {RESPONSES}/([^/]+)/cancel")
# An engine's compressed response could not be read for its counts.
_PLAIN_JSON = {"content-type": "application/json", "accept-encoding": "identity"}


class Pick(NamedTuple):
    forward: Forward
    addresses: list[str]  # the exchange's target, and then each of its fallbacks
    node: str


class Chooser:
    def __init__(self, config: PickerConfig, runtime: Runtime) -> None:
        self._config = config
        self._pipeline, self._tenants = runtime.pipeline, runtime.tenants
        self._engine_key, self._catalog = runtime.engine_key, runtime.pipeline.catalog
        self._cards = ModelCards(self._catalog, self._pipeline.engines)
        self._addresses = Addresses(config.rank_ports)

    def identify(self, request: ProxiedRequest) -> Caller:
        if request.fails_open and self._config.api_keys_file:
            message = (
                "The proxy fails open, so it would serve callers without a key whenever the picker "
                "is down. Set fail_open to false in its configuration."
            )
            raise ApiError(500, message)
        headers, priorities = request.headers, self._config.objectives
        if (objective := contract.header(request, contract.OBJECTIVE)) in priorities:
            headers = headers | {PRIORITY_HEADER: str(priorities[objective])}
        caller = self._tenants.identify(headers)
        name = contract.header(request, contract.FAIRNESS_ID)
        if name and self._config.trust_fairness_id:
            return caller._replace(fairness_id=digest(name)[:12].hex())
        return caller

    async def parse(self, caller: Caller, request: ProxiedRequest) -> ApiRequest | None:
        """None for a request that has no prompt to place."""
        if request.method != "POST" or request.path not in APIS:
            return None
        try:
            return await self._pipeline.parse(
                caller, request.path, request.headers, request.content
            )
        except ApiError as error:
            # The engine may understand it. But a tenant's request must not go without its salt.
            if error.status in (400, 415) and not caller.tenant:
                return None
            raise

    async def place(
        self, parsed: ApiRequest, request: ProxiedRequest, sees_stream: bool
    ) -> Exchange:
        tokenized, nodes = await self._pipeline.tokenize(parsed), None
        if (subset := contract.subset_of(request)) is not None:
            pool = self._catalog.pool(parsed.pool)
            within = await self._addresses.within(subset, pool.listed.values())
            nodes = {node.node for node in within if node.role != "prefill"}
            if nodes and pool.is_disaggregated:  # the subset limits only where the proxy sends it
                nodes |= {node.node for node in pool.nodes if node.role == "prefill"}
        handling = Handling(sees_stream=sees_stream, edits_stream=False)
        return await self._pipeline.place(parsed, tokenized, handling, nodes)

    async def pick(self, exchange: Exchange, request: ProxiedRequest) -> Pick:
        while not (address := await self._addresses.of(exchange.target)):
            exchange.fail(error := _no_address(exchange.target.node))
            if not exchange.fall_back():
                raise error
        addresses = [address, *await self._fallbacks(exchange)]
        _, headers, content = await self._pipeline.lanes.work_on(
            exchange.request, exchange.outbound
        )
        headers = _PLAIN_JSON | headers | self._engine_key.headers
        if exchange.transfer:
            if not (prefill := await self._addresses.of(exchange.placement)):
                exchange.fail(
                    error := _no_address(exchange.placement.node), exchange.placement.node
                )
                raise error
            headers[contract.PREFILL_HOST] = prefill
        if self._config.rank_ports:
            headers.pop(adapter_for(exchange.target.engine).rank_header, None)
        pick = self._pick(request, exchange.target.node, addresses, headers, content)
        if "content-encoding" in request.headers:  # the new body is plain
            pick.forward.remove_headers.append("content-encoding")
        return pick

    async def without_prompt(
        self, caller: Caller, request: ProxiedRequest
    ) -> Pick | DirectResponse:
        route = f"{request.method} {request.path}"
        if found := _MODELS.fullmatch(route):
            return DirectResponse(200, await self._models(caller.tenant, found[1]))
        headers = self._engine_key.headers
        if found := _STORED_RESPONSE.fullmatch(route):
            nodes = [self._pipeline.response_ids.holder(caller.tenant, found[1] or found[2])]
        elif caller.tenant:
            raise ApiError(404, f"Not Found: {route[:200]}")
        else:
            nodes = [node for pool in self._catalog.pools.values() for node in pool.nodes]
            if request.path not in APIS:
                headers = {}  # our key must not open the engines' other routes
        node, address = await self._any_of(nodes, request)
        return self._pick(request, node.node, [address], headers, request.content)

    def _pick(
        self,
        request: ProxiedRequest,
        node: str,
        to: list[str],
        headers: dict[str, str],
        content: bytes,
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

    async def _fallbacks(self, exchange: Exchange) -> list[str]:
        """The proxy retries with the very same request, so only nodes that it suits are kept."""
        placement, kept = exchange.placement, {}
        names_its_node = exchange.target is not placement or exchange.request.api.stores_responses
        for other in placement.fallbacks if self._config.fallback_list else ():
            same_rank = self._config.rank_ports or other.headers == placement.headers
            suits = same_rank and other.fields == placement.fields and not names_its_node
            if suits and (address := await self._addresses.of(other)):
                kept[address] = other
        placement.fallbacks = tuple(kept.values())
        return list(kept)

    async def _any_of(
        self, nodes: list[NodeStatus], request: ProxiedRequest
    ) -> tuple[NodeStatus, str]:
        if (subset := contract.subset_of(request)) is not None:
            nodes = await self._addresses.within(subset, nodes)
        for node in random.sample(nodes, len(nodes)):
            if node.role != "prefill" and (address := await self._addresses.of(node)):
                return node, address
        raise ApiError(503, "No node can take the request: none is eligible.")

    async def _models(self, tenant: str, name: str | None) -> bytes:
        asking = self._cards.card(tenant, unquote(name)) if name else self._cards.listing(tenant)
        return msgspec.json.encode(await asking)


def _no_address(node: str) -> ApiError:
    error = ApiError(502, f"{node} has no usable address; give its agent --advertise-url.")
    error.never_ran = True
    return error
