"""A LiteLLM callback that chooses among a model's deployments. docs/guides/litellm.md is the guide.

It takes each request through the steps of `kvatlas_routing/pipeline.py`, but LiteLLM sends it.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import litellm
from litellm.integrations.custom_logger import CustomLogger

from kvatlas import AsyncClient, NodeStatus
from kvatlas.integrations._litellm_bodies import engine_request
from kvatlas_engines import adapter_for
from kvatlas_engines.requests import CHAT, Json
from kvatlas_routing.apis import APIS
from kvatlas_routing.catalog import Model
from kvatlas_routing.counters import Counters
from kvatlas_routing.engine_client import EngineClient, open_session
from kvatlas_routing.errors import ApiError
from kvatlas_routing.exchange import Exchange, Handling
from kvatlas_routing.pipeline import Pipeline, PipelineSettings
from kvatlas_routing.request import Caller
from kvatlas_routing.usage import Usage

_ENGINE_TIMEOUT_S = 10.0
_FORGET_S = 3600.0  # a request whose end LiteLLM never told
_CALL_ID = "litellm_call_id"

log = logging.getLogger("kvatlas")


class _Deployed(NamedTuple):
    node: NodeStatus
    deployment: Json
    model: Model


@dataclass(eq=False)
class _Attempt:
    exchange: Exchange
    deployment_id: str
    call_id: str | None = None
    expiry: asyncio.TimerHandle | None = None  # until it is reported
    forget_task: Callable[[], object] = lambda: None  # a task may outlive many requests


# LiteLLM's SDK gives a request its id only after the choice of a deployment. Until then, the
# task that the request runs in remembers its attempt.
_unnamed: ContextVar[_Attempt | None] = ContextVar("kvatlas_attempt", default=None)


class KvatlasCallback(CustomLogger):  # type: ignore[misc]
    """Whatever kvatlas cannot place is left to LiteLLM's own strategy."""

    def __init__(self, servers: str | Sequence[str] = "127.0.0.1:7400", wait_s: float = 60) -> None:
        super().__init__()
        self._servers, self._wait_s = servers, wait_s
        self._attempts: dict[str, _Attempt] = {}  # by call id
        self._engine_keys: dict[str, dict[str, str]] = {}  # by endpoint, as headers
        self._unknown: set[str] = set()

    @cached_property
    def _pipeline(self) -> Pipeline:
        """Made on first use, which is after LiteLLM has forked its workers."""
        engines = EngineClient(
            open_session(), lambda url: self._engine_keys.get(url, {}), _ENGINE_TIMEOUT_S
        )
        settings = PipelineSettings(max_wait_s=self._wait_s)
        return Pipeline(settings, AsyncClient(self._servers), engines, Counters())

    async def async_filter_deployments(
        self,
        model: str,
        healthy_deployments: list[Json],
        messages: list[Json] | None,
        request_kwargs: Json | None = None,
        parent_otel_span: Any = None,
    ) -> list[Json]:
        if not messages or request_kwargs is None:
            return healthy_deployments
        call_id = request_kwargs.get(_CALL_ID)
        self._report(self._attempts.get(call_id or "") or _unnamed.get())  # an earlier attempt
        await self._pipeline.catalog.node_list.wait_for_first()
        if not (deployed := self._deployed(healthy_deployments)):
            return healthy_deployments
        try:
            exchange = await self._place(deployed, messages, request_kwargs)
        except ApiError as error:
            if error.status == 429:
                raise litellm.RateLimitError(str(error), "kvatlas", model) from None
            if error.status == 403:
                raise litellm.BadRequestError(str(error), model, "kvatlas") from None
            log.warning("LiteLLM chooses for %s by itself: %s", model, error)
            return healthy_deployments
        chosen = deployed[exchange.placement.node].deployment
        self._follow(_Attempt(exchange, chosen["model_info"]["id"]), call_id)
        return [chosen]

    async def async_pre_call_deployment_hook(self, kwargs: Json, call_type: Any) -> Json | None:
        if (attempt := _unnamed.get()) and attempt.expiry and not attempt.call_id:
            self._name(attempt, kwargs[_CALL_ID])
        if not (attempt := self._attempts.get(kwargs.get(_CALL_ID, ""))):
            return None
        placement = attempt.exchange.placement
        rank_header = adapter_for(placement.engine).rank_header.lower()
        theirs = (kwargs.get("extra_headers") or {}).items()
        headers = {name: value for name, value in theirs if name.lower() != rank_header}
        # The deployment already has the name by which its engine knows the model.
        fields = {name: value for name, value in placement.fields.items() if name != "model"}
        return (APIS[CHAT].clean(kwargs) if kwargs.get("messages") else kwargs) | {
            "extra_headers": headers | placement.headers,
            "extra_body": (kwargs.get("extra_body") or {}) | fields,
        }

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: AsyncIterator[Any], request_data: Json
    ) -> AsyncIterator[Any]:
        """Only LiteLLM's proxy calls this."""
        call_id = request_data.get(_CALL_ID, "")
        try:
            async for chunk in response:
                if attempt := self._attempts.get(call_id):
                    attempt.exchange.first_token()
                yield chunk
        except (GeneratorExit, asyncio.CancelledError):
            self._report(self._attempts.get(call_id))
            raise

    async def async_log_success_event(
        self, kwargs: Json, response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        attempt = self._attempts.get(kwargs.get(_CALL_ID, ""))
        if attempt and not kwargs.get("cache_hit"):
            attempt.exchange.complete(_engines_usage(response_obj))
        self._report(attempt)

    async def async_post_call_failure_deployment_hook(
        self, request_data: Json, exception: Exception, *_: Any, **__: Any
    ) -> None:
        self._report(self._attempts.get(request_data.get(_CALL_ID, "")), exception)

    async def async_log_failure_event(
        self, kwargs: Json, response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        """For a stream that breaks. It may also come late, for an attempt that was retried."""
        attempt = self._attempts.get(kwargs.get(_CALL_ID, ""))
        failed = ((kwargs.get("litellm_params") or {}).get("model_info") or {}).get("id")
        if attempt and failed in (None, attempt.deployment_id):
            self._report(attempt, kwargs.get("exception") if failed else None)

    def _deployed(self, deployments: list[Json]) -> dict[str, _Deployed]:
        """By id, the nodes behind these deployments that run the same model as the first."""
        found = []
        for deployment in deployments:
            params = deployment["litellm_params"]
            provider, _, name = params["model"].partition("/")
            nodes = self._pipeline.catalog.node_list.at(url := params.get("api_base") or "")
            if not nodes and provider == "hosted_vllm" and url not in self._unknown:
                self._unknown.add(url)
                log.warning("no agent advertises %s yet, so kvatlas cannot choose it", url)
            for node in nodes:
                lora = next((a for a in node.adapters if f":{name}".endswith(f":{a}")), None)
                found.append(_Deployed(node, deployment, Model(node.model, lora)))
                if key := params.get("api_key"):
                    self._engine_keys[node.endpoint] = {"Authorization": f"Bearer {key}"}
        return {each.node.node: each for each in found if each.model == found[0].model}

    async def _place(
        self, deployed: dict[str, _Deployed], messages: list[Json], arguments: Json
    ) -> Exchange:
        pipeline, (_, deployment, model) = self._pipeline, next(iter(deployed.values()))
        try:
            path, body = engine_request(deployment["litellm_params"], messages, arguments)
            body = APIS[path].clean(body)
        except Exception as error:  # LiteLLM's conversions raise anything, and will again
            raise ApiError(
                400, f"its request cannot be converted ({type(error).__name__})"
            ) from None
        received = arguments.get("proxy_server_request") or {}
        headers = {name.lower(): value for name, value in (received.get("headers") or {}).items()}
        request = pipeline.accept(Caller(fairness_id=_team(arguments)), path, headers, body, model)
        handling = Handling(sends_pairs=False, sees_stream=bool(received), edits_stream=False)
        return await pipeline.place(request, await pipeline.tokenize(request), handling, deployed)

    def _follow(self, attempt: _Attempt, call_id: str | None) -> None:
        """See to it that the attempt is reported, whichever hooks LiteLLM goes on to call."""
        attempt.expiry = asyncio.get_running_loop().call_later(_FORGET_S, self._report, attempt)
        if call_id:
            self._name(attempt, call_id)
        else:
            _unnamed.set(attempt)

        def on_done(task: asyncio.Task[Any]) -> None:
            if task.cancelled() or not attempt.call_id:  # LiteLLM calls no hook for these
                self._report(attempt)

        if task := asyncio.current_task():
            task.add_done_callback(on_done)
            attempt.forget_task = lambda: task.remove_done_callback(on_done)

    def _name(self, attempt: _Attempt, call_id: str) -> None:
        self._report(self._attempts.get(call_id))  # a caller may choose its ids, and repeat one
        attempt.call_id, self._attempts[call_id] = call_id, attempt
        _unnamed.set(None)

    def _report(self, attempt: _Attempt | None, failure: Exception | None = None) -> None:
        """Only the first call counts. With no `failure`, one that is not complete was cancelled."""
        if not (attempt and attempt.expiry):
            return
        attempt.expiry.cancel()
        attempt.expiry = None
        attempt.forget_task()
        self._attempts.pop(attempt.call_id or "", None)
        if status := getattr(failure, "status_code", None):
            error = ApiError(status, type(failure).__name__)
            error.blameless = status == 408  # a caller may set its own timeout
            attempt.exchange.fail(error)
        self._pipeline.report(attempt.exchange)


def _engines_usage(response: Any) -> Usage | None:
    """Without a count of cached tokens, the others may be LiteLLM's own estimates."""
    usage = getattr(response, "usage", None)
    cached = getattr(getattr(usage, "prompt_tokens_details", None), "cached_tokens", None)
    return None if cached is None else Usage(getattr(usage, "prompt_tokens", None), cached)


def _team(arguments: Json) -> str:
    """On some routes `metadata` is the caller's own, and LiteLLM keeps its notes apart."""
    notes: Json = arguments.get("litellm_metadata") or arguments.get("metadata") or {}
    return notes.get("user_api_key_team_id") or ""


# The one to name in LiteLLM's configuration.
callback = KvatlasCallback(os.environ.get("KVATLAS_SERVER") or "127.0.0.1:7400")
