"""Model cards: the engines' own, under the names that callers may use."""

import asyncio
import time

import msgspec
from cachetools import TTLCache

from kvatlas_engines.requests import Json
from kvatlas_routing.catalog import Catalog, Model
from kvatlas_routing.engine_client import HTTP_FAILURES, EngineClient

_ASK_S = 1.0
_KEEP_S = 30.0
_MAX_POOLS = 16_384


class _Listing(msgspec.Struct):
    data: list[Json]


class ModelCards:
    def __init__(self, catalog: Catalog, engines: EngineClient) -> None:
        self._catalog = catalog
        self._engines = engines
        self._started = int(time.time())
        self._known: dict[str, list[Json]] = {}  # by pool
        self._fresh: TTLCache[str, bool] = TTLCache(_MAX_POOLS, _KEEP_S)

    async def listing(self, tenant: str) -> Json:
        """The body of /v1/models."""
        self._catalog.require_listing()
        names = self._catalog.names().items()
        allowed = {name: model for name, model in names if self._catalog.allows(tenant, *model)}
        return {"object": "list", "data": await self._cards(allowed)}

    async def card(self, tenant: str, name: str) -> Json:
        self._catalog.require_access(tenant, model := await self._catalog.resolve(name))
        (card,) = await self._cards({name: model})
        return card

    async def _cards(self, models: dict[str, Model]) -> list[Json]:
        pools = {model.pool for model in models.values()}
        theirs = dict(
            zip(pools, await asyncio.gather(*map(self._engines_cards, pools)), strict=True)
        )
        return [self._card(name, model, theirs[model.pool]) for name, model in models.items()]

    def _card(self, name: str, model: Model, theirs: list[Json]) -> Json:
        card: Json = {"object": "model", "created": self._started}
        bases = [] if model.lora else [each for each in theirs if not each.get("parent")]
        named = [each for each in theirs if each.get("id") == (model.lora or name)]
        card |= next(iter(named + bases), {})
        # A long prompt goes to a node that takes it, so the longest context is the pool's.
        if longest := max((n.context_tokens for n in self._catalog.nodes(model.pool)), default=0):
            card["max_model_len"] = longest
        ours = {"id": name, "owned_by": "kvatlas", "parent": model.pool if model.lora else None}
        return card | ours

    async def _engines_cards(self, pool: str) -> list[Json]:
        """From the node with most adapters. If it does not answer, the last that was heard."""
        cards, nodes = self._known.get(pool, []), self._catalog.nodes(pool)
        if not nodes or pool in self._fresh:
            return cards
        endpoint = max(nodes, key=lambda node: len(node.adapters)).endpoint
        try:
            async with (
                asyncio.timeout(_ASK_S),
                self._engines.send(endpoint, "/v1/models", None, {}) as response,
            ):
                cards = msgspec.json.decode(await response.read(), type=_Listing).data
        except (*HTTP_FAILURES, ValueError):
            return cards
        self._known[pool], self._fresh[pool] = cards, True
        return cards
