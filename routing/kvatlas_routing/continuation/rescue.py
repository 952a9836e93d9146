"""Decides what becomes of a request whose engine failed after taking it."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec

from kvatlas import NodeState, NodeStatus, Placement, Target
from kvatlas_routing.catalog import Catalog
from kvatlas_routing.continuation.cut import Cut, find_cut
from kvatlas_routing.continuation.rules import after_output, stop_strings
from kvatlas_routing.continuation.transcript import Transcript
from kvatlas_routing.engine_client import HTTP_FAILURES, EngineClient, outage
from kvatlas_routing.exchange import Exchange, Tokenized
from kvatlas_routing.placing import Placing
from kvatlas_routing.progress import Stage
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.tokenize.prompt import Prompt

_MOST_MOVES = 5
_LEAVING_S = 3.0  # a node that was stopped is drained or gone within this time
_NOTICED_S = 1.0  # by then, so are those that were stopped with it
_PROBE_S = 1.0
_SPELLING_S = 10.0
_NO_NODE = "no other node has the same version and engine"
_SPELLERS = 3  # nodes that are asked in turn

log = logging.getLogger("kvatlas.gateway")


class Leg(NamedTuple):
    """What one node is to do of a request."""

    request: ApiRequest
    tokenized: Tokenized
    nodes: list[str] | None
    cut: Cut | None = None  # None if the request is run from its start


class _Spelled(msgspec.Struct):
    prompt: str | None = None
    text: str | None = None


class Rescue:
    """Of one request.

    It moves again only if the last node added tokens or was stopped on purpose, so that a prompt
    which crashes engines takes no more than two.
    """

    def __init__(
        self, request: ApiRequest, catalog: Catalog, engines: EngineClient, placing: Placing
    ) -> None:
        self._request, self._catalog = request, catalog
        self._engines, self._placing = engines, placing
        self._failed: list[Placement | Target] = []
        self._tokens_at_last_move = 0

    async def next_leg(self, exchange: Exchange) -> Leg | None:
        """None if the caller is to get the exchange's error."""
        transcript = exchange.transcript
        is_begun = bool(transcript and transcript.prompt_ids)
        if not (exchange.culprit and (is_begun or exchange.stage is Stage.FAILED)):
            return None
        tokens = len(transcript.output_ids) if transcript else 0
        may_move = not self._failed or tokens > self._tokens_at_last_move
        self._failed.append(exchange.target)
        self._tokens_at_last_move = tokens
        if len(self._failed) > _MOST_MOVES or not (may_move or await self._was_stopped()):
            return None
        if transcript and is_begun:
            if not transcript.is_exact:
                return self._give_up("it has begun a tool call, or its tokens are not known")
            return await self._continuation(exchange, transcript)
        keeps_state = self._request.holder or self._request.body.get("background")
        if not (exchange.progress.has_spoken or keeps_state) and await self._is_dead(exchange):
            return Leg(self._request, exchange.tokenized, None)
        return None

    async def _continuation(self, exchange: Exchange, transcript: Transcript) -> Leg | None:
        """If the pool's last engines were stopped on purpose, this waits for their successors."""
        request, began = self._request, time.monotonic()
        while True:
            nodes = self._alike_nodes()
            for node in nodes[:_SPELLERS]:
                try:
                    async with asyncio.timeout(_SPELLING_S):
                        spell = partial(self._spell, node)
                        cut = await find_cut(transcript, stop_strings(request), spell)
                    if not cut:
                        return self._give_up("its tokens do not spell just the text that was sent")
                    return self._leg(exchange, transcript, cut, nodes)
                except (*HTTP_FAILURES, ValueError) as failure:
                    log.warning("%s cannot detokenize a reply to continue: %s", node.node, failure)
            if not await self._was_stopped():
                return self._give_up(_NO_NODE)
            await asyncio.sleep(_NOTICED_S)
            await self._placing.wait_for_a_node(request, time.monotonic() - began)
            if self._alike_nodes() in ([], nodes):
                return self._give_up(_NO_NODE)

    def _give_up(self, cause: str) -> Leg | None:
        log.warning("the stream %s cannot be continued: %s", self._request.id, cause)
        return None

    def _leg(
        self, exchange: Exchange, transcript: Transcript, cut: Cut, nodes: list[NodeStatus]
    ) -> Leg:
        ids = [*transcript.prompt_ids, *transcript.output_ids[: cut.tokens]]
        body, prompt = after_output(self._request, cut.tokens), Prompt(tokens=ids, complete=True)
        return Leg(
            replace(self._request, body=body, version=exchange.target.version, prompt_ids=ids),
            exchange.tokenized._replace(prompt=prompt, waited_s=0.0, parts=None, marks=()),
            [node.node for node in nodes],
            cut,
        )

    def _alike_nodes(self) -> list[NodeStatus]:
        """Those with the failed node's weights and kind of engine. Its ranks have died with it."""
        last, endpoints = self._failed[-1], {failed.endpoint for failed in self._failed}
        pool = self._catalog.pools.get(self._request.pool)
        return [
            node
            for node in (pool.nodes_at(last.version) if pool else ())
            if node.engine == last.engine and node.endpoint not in endpoints
        ]

    async def _was_stopped(self) -> bool:
        """Whether the last node is being taken out of its pool, and has not just crashed."""

        def is_leaving() -> bool:
            pool = self._catalog.pools.get(self._request.pool)
            node = pool.listed.get(self._failed[-1].node) if pool else None
            return not node or node.state == NodeState.DRAINING

        await self._catalog.node_list.wait_for(is_leaving, _LEAVING_S)
        return is_leaving()

    async def _spell(self, node: NodeStatus, ids: list[int]) -> str:
        model = next(iter(node.served_names), self._request.pool)
        content = msgspec.json.encode({"model": model, "tokens": ids})
        async with self._engines.send(node.endpoint, "/detokenize", content, {}) as response:
            response.raise_for_status()
            spelled = msgspec.json.decode(await response.read(), type=_Spelled)
        return spelled.prompt or spelled.text or ""

    async def _is_dead(self, exchange: Exchange) -> bool:
        """An engine that lives may still be running the request, which must not run twice."""
        endpoint = exchange.target.endpoint
        if exchange.culprit == exchange.placement.node:
            endpoint = exchange.placement.endpoint
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROBE_S):
                try:
                    async with self._engines.send(endpoint, "/health", None, {}) as response:
                        return response.status >= 500
                except HTTP_FAILURES as failure:
                    return not outage(endpoint, failure).blameless
        return False
