"""The way of one request, from its body to its last report. Every router takes it.

    1. parse      check the body, and find its model, salt and session
    2. tokenize   find the token ids that the engine will see
    3. place      have the server choose a node, and book it
    4. send       carry the request to that node or a fallback, and the response back
    5. report     tell the server how it ended, and what the engine found cached

The gateway calls `parse` and then, unless its response cache has the answer, `serve`, which does
the rest. Envoy and LiteLLM send requests themselves, so the picker and the LiteLLM callback call
the steps one by one, and in place of step 4 tell the `Exchange` what they see of the response.

The `Exchange` that step 3 returns follows the response. It reports the first token to the server as
soon as it sees one, and keeps the request's `Stage` (progress.py) for step 5.
If an engine fails midway, `serve` has a `Rescue` (continuation/) take the request to another node.

Work that grows with a request's size runs in `Lanes`: threads on which tenants take turns.

Each step may raise ApiError, which is the response for the caller.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from kvatlas import AsyncClient
from kvatlas_core.fleet.request import USUAL_WAIT_S, PromptParts
from kvatlas_engines import adapter_for
from kvatlas_engines.requests import Json
from kvatlas_routing.apis import APIS, Work
from kvatlas_routing.apis.cache_options import MarkedBlock, marked_blocks
from kvatlas_routing.apis.diagnostics import new_turn_id
from kvatlas_routing.bodies import check_body, is_large
from kvatlas_routing.capable_nodes import engine_for
from kvatlas_routing.catalog import Catalog, Model
from kvatlas_routing.compression import inflate
from kvatlas_routing.continuation.rescue import Leg, Rescue
from kvatlas_routing.counters import Counters
from kvatlas_routing.engine_client import EngineClient
from kvatlas_routing.errors import ApiError
from kvatlas_routing.exchange import Exchange, Handling, Tokenized
from kvatlas_routing.lanes import Lanes
from kvatlas_routing.placing import Placing
from kvatlas_routing.prestaging import Prestager
from kvatlas_routing.progress import Stage
from kvatlas_routing.recorder import Recorder
from kvatlas_routing.renewer import Renewer
from kvatlas_routing.request import (
    ApiRequest,
    Caller,
    passed_on,
    request_id_of,
    session_of,
    version_of,
)
from kvatlas_routing.response import ApiResponse, Relay, Timing
from kvatlas_routing.response_ids import ResponseIds
from kvatlas_routing.salts import SaltChecks, salt_for
from kvatlas_routing.sender import Sender
from kvatlas_routing.tokenize.pools import PoolReaders
from kvatlas_routing.tokenize.sources import PoolTokenizers
from kvatlas_routing.tokenize.tokenizer import Tokenizer

_RETRY_S = 1.0
_USUAL_HANDLING = Handling()

log = logging.getLogger("kvatlas.gateway")


@dataclass(frozen=True, kw_only=True)
class PipelineSettings:
    secret: bytes = field(default=b"", repr=False)  # the fleet's
    models: Collection[str] = ()  # only these pools; by default all
    max_body_bytes: int = 16 << 20
    max_wait_s: float = USUAL_WAIT_S
    tokenizers: Mapping[str, Tokenizer] = field(default_factory=dict)  # by model; "" for any
    send_own_ids: bool = False
    prestage_tokens_per_s: float = 0
    recorder: Recorder | None = None


class Pipeline:
    """For one event loop. Headers are looked up by names in lower case."""

    def __init__(
        self,
        settings: PipelineSettings,
        atlas: AsyncClient,
        engines: EngineClient,
        counters: Counters,
    ) -> None:
        self._settings, self._counters = settings, counters
        self.atlas, self.engines, self.lanes = atlas, engines, Lanes()
        self.catalog = Catalog(atlas.watch_nodes(), settings.models)
        self.response_ids = ResponseIds(settings.secret, self.catalog)
        tokenizers = PoolTokenizers(settings.tokenizers, self.catalog)
        self._readers = PoolReaders(
            tokenizers, self.catalog, engines, self.lanes, settings.send_own_ids
        )
        self._salts = SaltChecks(atlas)
        self._placing = Placing(atlas, self.catalog, self._salts, settings.max_wait_s)
        self._prestager = Prestager(engines, settings.prestage_tokens_per_s, counters)
        self._renewer = Renewer(atlas, engines, counters)
        self._sender = Sender(engines, self.lanes)

    async def serve(
        self,
        request: ApiRequest,
        relay: Relay,
        handling: Handling = _USUAL_HANDLING,
        tokenized: Tokenized | None = None,
    ) -> ApiResponse:
        """Steps 2 to 5. Cancelling this hangs up on the engines and ends the booking."""
        first = Leg(request, tokenized or await self.tokenize(request), None)
        exchange = await self._run_leg(first, relay, handling)
        if not exchange.error:
            return exchange.response
        rescue = Rescue(_placed_again(request), self.catalog, self.engines, self._placing)
        while exchange.error:
            if (ending := exchange.end_without_engine()) is not None:
                await relay(exchange.response, ending)
                break
            if not (leg := await rescue.next_leg(exchange)):
                raise exchange.error
            self._counters.count("continuations" if leg.cut else "retries", request.pool)
            exchange = await self._run_leg(leg, relay, handling, exchange)
        return exchange.response

    async def _run_leg(
        self, leg: Leg, relay: Relay, handling: Handling, failed: Exchange | None = None
    ) -> Exchange:
        """Steps 3 to 5, until a node has taken the request or none will."""
        request, tokenized, nodes, cut = leg
        transcript = failed.transcript if failed and cut else None
        if failed and transcript and cut and (unsent := transcript.cut(*cut)):
            await relay(failed.response, failed.add_event(unsent))
        failed_at, is_second_pair = math.inf, False
        while True:
            exchange = await self.place(request, tokenized, handling, nodes)
            exchange.transcript = transcript or exchange.transcript
            try:
                await self.send(exchange, relay)
            finally:
                self.report(exchange)
            if failed and cut:
                exchange.response.continue_from(failed.response)
            if exchange.stage is not Stage.REJECTED:
                return exchange
            request, failed_at = replace(request, is_repeat=True), min(failed_at, time.monotonic())
            # A pair has fallbacks only for prefill. If its decode node refuses, it is placed anew.
            others = [] if is_second_pair else self._with_another_decode_node(exchange)
            if is_second_pair := bool(others):
                nodes = [node for node in others if leg.nodes is None or node in leg.nodes]
            elif cut or not self._placing.may_try_again(exchange, time.monotonic() - failed_at):
                return exchange
            else:
                await asyncio.sleep(_RETRY_S)
                tokenized = await self.tokenize(request, time.monotonic() - request.arrived_at)
                nodes = None
            self._counters.count("retries", request.pool)

    # 1. Parse

    async def parse(
        self, caller: Caller, path: str, headers: Mapping[str, str], content: bytes
    ) -> ApiRequest:
        arrived_at, lane = time.monotonic(), self.lanes.large_bodies
        if not (api := APIS.get(path)):
            raise ApiError(404, f"Not Found: POST {path[:200]}")
        self.lanes.activity.note(caller.tenant)
        if encoding := headers.get("content-encoding"):
            inflating = partial(inflate, content, encoding, self._settings.max_body_bytes)
            content = await lane.run(caller.tenant, inflating)

        def read() -> Json:
            body = api.decode(content, headers.get("content-type", ""))
            check_body(body, api.required, caller.tenant)
            return api.clean(body)

        with _refusing_deep_bodies():
            body = await lane.run(caller.tenant, read) if (large := is_large(content)) else read()
        request = self.accept(caller, path, headers, body, await self._model_of(body))
        return replace(request, large=large, arrived_at=arrived_at)

    def accept(
        self, caller: Caller, path: str, headers: Mapping[str, str], body: Json, model: Model
    ) -> ApiRequest:
        """The end of `parse`, where a router starts that has already read the body."""
        self.catalog.require_access(caller.tenant or caller.fairness_id, model)
        body, cache = APIS[path].take_cache_options(body)
        has_turn = cache.diagnostics or APIS[path].stores_responses
        holder = None  # the node with the stored response that this request continues
        if APIS[path].stores_responses and (earlier := body.get("previous_response_id")):
            holder = self.response_ids.holder(caller.tenant, earlier).node
        return ApiRequest(
            path=path,
            body=body,
            pool=model.pool,
            lora=model.lora,
            tenant=caller.tenant,
            priority=caller.priority,
            fairness_id=caller.fairness_id,
            salt=salt_for(self._settings.secret, caller.tenant, body.get("cache_salt")),
            session=session_of(headers),
            version=version_of(headers),
            holder=holder,
            headers=passed_on(headers),
            id=caller.request_id or request_id_of(headers),
            turn=new_turn_id(model.pool, model.lora) if has_turn else "",
            cache=cache,
        )

    async def _model_of(self, body: Json) -> Model:
        model = await self.catalog.resolve(body.get("model") or None)
        engines = self.catalog.pool(model.pool).engines
        for name in {adapter_for(kind).lora_field for kind in engines}:
            if name and not model.lora and (lora := body.get(name)):
                if not isinstance(lora, str):
                    raise ApiError(400, f"`{name}` must name one adapter.", param=name)
                return await self.catalog.resolve(f"{model.pool}:{lora}")
        return model

    # 2. Tokenize

    async def tokenize(self, request: ApiRequest, waited_s: float = 0.0) -> Tokenized:
        """A conversation whose tokens cannot be found gets a session, which keeps it together.

        While the pool has no node that can serve, this first waits for one.
        """
        waited_s = await self._placing.wait_for_a_node(request, waited_s)
        began, pool = time.monotonic(), self.catalog.pool(request.pool)
        engine = engine_for(request, pool)
        with _refusing_deep_bodies():
            prompt = await self._readers.read(request, engine)
            generates = request.api.work is Work.GENERATES
            session = request.session_id(prompt.affinity) if generates else None
            parts, marks = await self.lanes.work_on(request, partial(self._examine, request))
        if prompt.failed:
            self._counters.count("tokenize_failures", request.pool)
        if prompt.media or not prompt.complete:
            marks = []  # a renewal is made of token ids alone
        # A node that has joined since may be the one that was asked.
        is_exact = prompt.exact and self.catalog.pool(request.pool).builds == pool.builds
        if takers := pool.takers_of_ids() if is_exact else {}:
            self._counters.count("pretokenized", request.pool)
        seconds = time.monotonic() - began
        return Tokenized(prompt, engine, session, seconds, waited_s, parts, marks, takers)

    def _examine(self, request: ApiRequest) -> tuple[PromptParts | None, list[MarkedBlock]]:
        """The digests of a conversation's parts, and the prefixes that it asks to have kept."""
        generates = request.api.work is Work.GENERATES
        if not (generates and (found := request.api.conversation(request.body))):
            return None, []
        system, tools, messages, first = found
        parts = self.atlas.digest_parts(
            system, tools, messages, first_message=first, salt=request.salt
        )
        return parts, marked_blocks([tools, system, messages], request.cache)

    # 3. Place

    async def place(
        self,
        request: ApiRequest,
        tokenized: Tokenized,
        handling: Handling = _USUAL_HANDLING,
        nodes: Collection[str] | None = None,
    ) -> Exchange:
        """Among `nodes`, if given. Whoever gets an exchange must `report` it.

        This waits while admission control queues the request, and cancelling it leaves the queue.
        """
        began, prompt = time.monotonic(), tokenized.prompt
        placement, waited_s = await self._placing.book(request, tokenized, handling, nodes)
        place_s = max(time.monotonic() - began - (waited_s - tokenized.waited_s), 0)
        self._counters.observe("wait_seconds", request.pool, waited_s)
        with contextlib.ExitStack() as unless_returned:
            unless_returned.callback(placement.cancel)
            pool = self.catalog.pool(request.pool)
            if (hint := placement.prestage) and not (prompt.media or pool.is_disaggregated):
                self._prestager.offer(request, prompt.tokens, hint)
            exchange = Exchange(
                request=request,
                tokenized=tokenized,
                placement=placement,
                handling=handling,
                timing=Timing(tokenized.seconds, place_s, waited_s),
                nodes=pool.listed,
                response_ids=self.response_ids,
                counters=self._counters,
                planned_tokens=placement.cached_tokens,
            )
            # A tenant's first prompts on a node show whether that node honours cache salts.
            is_exact = prompt.complete and not (prompt.media or placement.degraded)
            if (
                request.tenant
                and is_exact
                and not request.prompt_ids
                and (node := pool.listed.get(placement.node))
            ):
                exchange.salt_probe = await self._salts.probe(node, request, prompt.tokens)
            unless_returned.pop_all()
        return exchange

    # 4. Send

    async def send(self, exchange: Exchange, relay: Relay) -> None:
        """`relay` gets a stream's events as they come.

        If a node turns the request away without running it, the next fallback is tried. A failure
        is left in `exchange.error`, and the node to blame for it, if any, in `exchange.culprit`.
        """
        while True:
            await self._sender.attempt(exchange, relay)
            if exchange.error and exchange.culprit:
                log.warning("%s failed with status %d", exchange.culprit, exchange.error.status)
            if not exchange.fall_back():
                return

    def _with_another_decode_node(self, exchange: Exchange) -> list[str]:
        """The nodes to place among once more, if a decode node has rejected the request."""
        culprit = exchange.nodes.get(exchange.culprit or "")
        if (
            exchange.stage is not Stage.REJECTED
            or not culprit
            or culprit.node != exchange.target.node
        ):
            return []
        others = [n for n in self.catalog.nodes(exchange.request.pool) if n.node != culprit.node]
        was_decoding = exchange.transfer or culprit.role == "decode"
        if was_decoding and any(node.role == "decode" for node in others):
            return [node.node for node in others]
        return []

    # 5. Report

    def report(self, exchange: Exchange) -> None:
        """End the booking. A request that is neither complete nor failed was cancelled."""
        request, placement, stage = exchange.request, exchange.placement, exchange.stage
        usage = exchange.response.token_counts() if placement.tenant else None
        if exchange.culprit or stage is Stage.GAVE_UP:
            placement.fail(exchange.culprit or exchange.target.node, busy=exchange.is_busy)
        elif stage is Stage.COMPLETE and request.api.work is not Work.COUNTS:
            is_one_reply = request.can_take_one_transfer and not request.prompt_ids
            output_tokens = exchange.response.output_tokens if is_one_reply else None
            cached_tokens = self._count_for_the_audit(exchange)
            placement.finish(cached_tokens, output_tokens=output_tokens, usage=usage)
            self._counters.count_response(request, exchange.response)
            self._hold_marked_prefixes(exchange)
            if exchange.salt_probe:
                self._salts.check(exchange.salt_probe, exchange.prefill_usage.cached_tokens or 0)
        else:
            placement.cancel(usage=None if exchange.progress.is_over else usage)
        has_run = stage in (Stage.GENERATING, Stage.COMPLETE, Stage.GAVE_UP)
        if self._settings.recorder and has_run and not request.prompt_ids:
            nodes = self.catalog.nodes(request.pool)
            self._settings.recorder.note(
                request, exchange.tokenized.prompt, exchange.response, nodes
            )

    def _hold_marked_prefixes(self, exchange: Exchange) -> None:
        tokens, marks = exchange.tokenized.prompt.tokens, exchange.tokenized.marks
        for mark, prefix_id in zip(marks, exchange.placement.mark_ids, strict=True):
            if prefix_id is not None:
                prefix = tokens[: mark.token_range(len(tokens))[1]]
                self._renewer.hold(exchange.request, prefix_id, prefix, mark.lifetime_s)

    def _count_for_the_audit(self, exchange: Exchange) -> int | None:
        """The engine's count audits the index, so it is given only if it is about our tokens."""
        request, (prompt, engine, *_) = exchange.request, exchange.tokenized
        ran, cached, _ = exchange.prefill_usage
        if request.prompt_ids or not (
            request.is_one_sequence and exchange.placement.engine == engine
        ):
            return None
        if not self._readers.confirm(request.pool, prompt, ran):
            if prompt.complete and ran:
                self._counters.count("token_mismatches", request.pool)
            return None
        reliable = adapter_for(engine).is_count_reliable(request.path, cached)
        return cached if reliable and request.uses_the_indexed_cache else None

    async def close(self) -> None:
        self._placing.close()
        await self._prestager.close()
        await self._renewer.close()
        await self._readers.close()
        await self._salts.close()
        if self._settings.recorder:
            await self._settings.recorder.close()


def _placed_again(request: ApiRequest) -> ApiRequest:
    return replace(request, is_repeat=True, rivals=(), offer_s=None)


@contextlib.contextmanager
def _refusing_deep_bodies() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
