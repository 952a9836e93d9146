"""From a request to its placement, for every door:

    async with open_dispatcher(config) as dispatcher:  # from upkeep.py
        caller = dispatcher.identify(headers)
        call = await dispatcher.read(caller, path, headers, content)
        with await dispatcher.place(call) as trip:
            endpoint, headers, content = trip.request()
            ...  # send that, and tell the trip what comes back

Each step may raise ApiError, which is the response for the caller.
"""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import TypeVar

import kvatlas
from kvatlas import AsyncClient, Placement
from kvatlas.text import Prompt
from kvatlas.transport.lanes import Activity, Lane
from kvatlas_gateway.config import MIB, RoutingConfig
from kvatlas_gateway.routing.answers import Timing
from kvatlas_gateway.routing.apis import APIS, RESPONSES, Work
from kvatlas_gateway.routing.bodies import is_large, read_body
from kvatlas_gateway.routing.calls import Call
from kvatlas_gateway.routing.catalog import Catalog, Pool
from kvatlas_gateway.routing.compression import inflate
from kvatlas_gateway.routing.engines import Engines
from kvatlas_gateway.routing.errors import ApiError
from kvatlas_gateway.routing.metrics import Metrics
from kvatlas_gateway.routing.prestaging import Prestager
from kvatlas_gateway.routing.prompts import Prompts, load_tokenizers
from kvatlas_gateway.routing.recorder import Recorder
from kvatlas_gateway.routing.salts import Salts
from kvatlas_gateway.routing.stored import ResponseIds
from kvatlas_gateway.routing.tenants import Caller, Tenants
from kvatlas_gateway.routing.trips import Plan, Trip

T = TypeVar("T")

_FALLBACKS = 2
_PASSED_ON = ("traceparent", "tracestate", "x-request-id", "anthropic-version", "anthropic-beta")


class Dispatcher:
    """Headers are looked up by names in lower case."""

    def __init__(self, config: RoutingConfig, atlas: AsyncClient, engines: Engines) -> None:
        self.atlas, self.engines = atlas, engines
        self._tenants = Tenants(config.api_keys_file, config.secret)
        self.metrics, self.catalog = Metrics(self._tenants.bad_line), Catalog(atlas, config.models)
        self._salts = Salts(atlas)
        self._activity = Activity()
        self._large_bodies = Lane(self._activity)
        self._max_body_bytes = config.max_body_bytes
        self.response_ids = ResponseIds(self._tenants, self.catalog)
        self.chores: list[Callable[[], None]] = [self._tenants.reload, engines.bearer.reload]
        tokenizers = load_tokenizers(config.tokenizers)
        self._prompts = Prompts(tokenizers, self.catalog, engines, self._activity, self.work_on)
        self._prestager = Prestager(engines, config.prestage_tokens_per_s, self.metrics)
        self._max_wait_s = config.max_wait_s
        self._recorder = None
        if config.record:
            secret = config.secret or config.run_secret
            self._recorder = Recorder(config.record, int(config.record_mib * MIB), secret)

    def identify(self, headers: Mapping[str, str]) -> Caller:
        return self._tenants.identify(headers)

    async def read(
        self, caller: Caller, path: str, headers: Mapping[str, str], content: bytes
    ) -> Call:
        arrived_at = time.monotonic()
        if path not in APIS:
            raise ApiError(404, f"Not Found: POST {path[:200]}")
        self._activity.note(caller.tenant)
        if encoding := headers.get("content-encoding"):
            inflating = partial(inflate, content, encoding, self._max_body_bytes)
            content = await self._large_bodies.run(caller.tenant, inflating)
        parse, large = partial(read_body, path, content, caller.tenant), is_large(content)
        with _refusing_deep_bodies():
            body = await self._large_bodies.run(caller.tenant, parse) if large else parse()
        pool, lora = await self.catalog.resolve(body.get("model") or None)
        has_sglang = "sglang" in self._pool(pool).engines
        if has_sglang and not lora and (named := body.get("lora_path")):
            if not isinstance(named, str):
                raise ApiError(400, "`lora_path` must name one adapter.", param="lora_path")
            pool, lora = await self.catalog.resolve(f"{pool}:{named}")
        holder = None
        if path == RESPONSES and (earlier := body.get("previous_response_id")):
            holder = self.response_ids.holder(caller.tenant, earlier).node
        passed_on = {name: headers.get(name, "") for name in _PASSED_ON}
        return Call(
            path=path,
            body=body,
            pool=pool,
            lora=lora,
            tenant=caller.tenant,
            priority=caller.priority,
            salt=self._tenants.salt(caller.tenant, body.get("cache_salt")),
            session=ascii(name) if (name := headers.get("x-kvatlas-session")) else None,
            holder=holder,
            headers={n: v for n, v in passed_on.items() if v and v.isascii() and v.isprintable()},
            large=large,
            arrived_at=arrived_at,
        )

    async def work_on(self, call: Call, work: Callable[[], T]) -> T:
        """For work that takes longer with the size of the request's body."""
        return await self._large_bodies.run(call.tenant, work) if call.large else work()

    async def place(
        self,
        call: Call,
        *,
        nodes: Collection[str] | None = None,
        keep: bool = False,
        edits_stream: bool = True,
        sees_body: bool = True,
    ) -> Trip:
        """Waits while the pool holds the request. Cancelling this takes it out of the queue.

        nodes: only these.
        keep: the answer is to have the whole completion even if it is streamed.
        edits_stream: the door passes on what `Trip.feed` returns, so we may ask an engine for
            usage that the caller did not, and hide it.
        sees_body: the door shows us the response's body, and so a stream's first token.
        """
        began, pool = time.monotonic(), self._pool(call.pool)
        engine = call.api.engine if call.api.engine in pool.engines - {""} else pool.engine
        with _refusing_deep_bodies():
            prompt = await self._prompts.read(call, engine)
            session = call.session_id(prompt.affinity)
        if prompt.failed:
            self.metrics.count("tokenize_failures", call.pool)
        tokenized = time.monotonic()
        eligible = self._keeping_tenants_apart(call, pool, _eligible(call, pool, nodes))
        placement = await self._book(call, prompt, session, pool, eligible, sees_body)
        place_s = max(time.monotonic() - tokenized - placement.waited_s, 0)
        self.metrics.observe("wait_seconds", call.pool, placement.waited_s)
        if (hint := placement.prestage) and not (prompt.media or pool.is_split):
            self._prestager.offer(call, prompt.tokens, hint)
        check_salt, node = None, pool.listed.get(placement.node)
        if call.tenant and node and prompt.complete and not (prompt.media or placement.degraded):
            with contextlib.ExitStack() as unless_sent:
                unless_sent.callback(placement.cancel)
                check_salt = await self._salts.watch(node, call, prompt.tokens)
                unless_sent.pop_all()
        recorder = self._recorder
        record = partial(recorder.note, call, prompt, nodes=pool.nodes) if recorder else None
        plan = Plan(
            call=call,
            prompt=prompt,
            engine=engine,
            timing=Timing(tokenized - began, place_s, placement.waited_s),
            headers=call.headers | self.engines.bearer.headers,
            keep=keep,
            edits_stream=edits_stream,
            nodes=pool.listed,
            response_id_at=partial(self.response_ids.make, call.tenant),
            confirm=self._prompts.reader(call.pool).confirm,
            record=record,
            check_salt=check_salt,
        )
        return Trip(plan, placement, self.metrics)

    async def close(self) -> None:
        await self._prestager.close()
        await self._prompts.close()
        await self._salts.close()
        if self._recorder:
            await self._recorder.close()

    def _pool(self, name: str) -> Pool:
        if name not in self.catalog.pools:
            raise ApiError(503, f"No node can take the request: {name} has none.")
        return self.catalog.pools[name]

    def _keeping_tenants_apart(
        self, call: Call, pool: Pool, nodes: set[str] | None
    ) -> set[str] | None:
        listed = pool.listed.values() if call.tenant else ()
        if not (unsafe := {node.node for node in listed if self._salts.is_ignored(node, call)}):
            return nodes
        if safe := (pool.listed.keys() if nodes is None else nodes) - unsafe:
            return set(safe)
        reason = "these engines take no cache salt there, so tenants would share a cache"
        raise ApiError(400, f"{call.path} is not allowed behind API keys: {reason}.")

    async def _book(
        self,
        call: Call,
        prompt: Prompt,
        session: str | None,
        pool: Pool,
        nodes: set[str] | None,
        sees_body: bool,
    ) -> Placement:
        try:
            return await self.atlas.place(
                call.pool,
                prompt.tokens,
                media=prompt.media,
                salt=call.salt,
                lora=call.lora,
                session=session,
                nodes=nodes,
                pair=pool.is_split,
                fallbacks=_FALLBACKS,
                stream=call.streams and sees_body,
                wait_s=0 if call.api.work is Work.COUNTS else self._max_wait_s,
                priority=call.priority,
                tenant=call.fairness_id or call.tenant or None,
            )
        except kvatlas.OverloadedError as error:
            later = {"Retry-After": str(max(math.ceil(error.retry_after_s), 1))}
            message = f"The model is overloaded: {error}"
            raise ApiError(429, message, code="rate_limit_exceeded", headers=later) from None
        except kvatlas.InvalidRequestError as error:
            raise ApiError(400, f"The prompt cannot be placed: {error}") from None
        except kvatlas.KvatlasError as error:
            raise ApiError(503, f"No node can take the request: {error}") from None


def _eligible(call: Call, pool: Pool, nodes: Collection[str] | None) -> set[str] | None:
    """None for all of the pool's nodes."""
    limits = [] if nodes is None else [set(nodes)]
    if pool.is_split and call.path == RESPONSES and (call.holder or call.body.get("background")):
        message = "A pool of prefill and decode nodes has no stored or background responses."
        raise ApiError(400, message)
    if call.holder:
        if call.holder not in pool.listed:
            raise ApiError(400, "The previous response is another model's.", param="model")
        limits.append({call.holder})
    if pool.is_split and pool.engine == "sglang":  # its other nodes cannot hand over
        limits.append({n.node for n in pool.listed.values() if n.role != "both"})
    if call.api.engine and pool.engines > {call.api.engine}:
        limits.append({n.node for n in pool.listed.values() if n.engine in (call.api.engine, "")})
    if "sglang" in pool.engines and (objection := _why_not_sglang(call)):
        limits.append({n.node for n in pool.listed.values() if n.engine != "sglang"})
        if not limits[-1] or (call.holder and call.holder not in limits[-1]):
            raise ApiError(400, f"{call.path} {objection}.")
    eligible = set.intersection(*limits) if limits else None
    if eligible is not None and not eligible:
        raise ApiError(503, "No node can take the request: none is eligible.")
    return eligible


def _why_not_sglang(call: Call) -> str:
    if call.lora and not call.api.sglang_takes_adapters:
        return "cannot run an adapter on SGLang, whose base model would answer instead"
    return ""


@contextlib.contextmanager
def _refusing_deep_bodies() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
