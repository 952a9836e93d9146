"""A LiteLLM callback that chooses among a model's deployments. docs/litellm.md is the guide."""

import asyncio
import logging
import os
import random
import uuid
from collections.abc import AsyncIterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
import litellm
from litellm.integrations.custom_logger import CustomLogger

from kvatlas import AsyncClient, KvatlasError, NodeState, NodeStatus, OverloadedError, Placement
from kvatlas.integrations._listing import Listing
from kvatlas.text import Prompt, PromptReader

Json = dict[str, Any]

_ASK_S = 3.0
_FORGET_S = 3600.0  # a request whose end LiteLLM never told
_CALL_ID = "litellm_call_id"
_RANK_HEADER = "x-data-parallel-rank"
_PROMPT_FIELDS = ("tools", "tool_choice", "response_format", "reasoning_effort")
_ENGINE_FIELDS = ("cache_salt", "chat_template_kwargs", "documents", "add_generation_prompt")

log = logging.getLogger("kvatlas")


class _Candidate(NamedTuple):
    node: NodeStatus
    deployment: Json
    lora: str | None


class _Booking(NamedTuple):
    placement: Placement
    prompt: Prompt
    reader: PromptReader
    deployment_id: str
    expiry: asyncio.TimerHandle


class KvatlasCallback(CustomLogger):  # type: ignore[misc]
    """Whatever kvatlas cannot place is left to LiteLLM's own strategy."""

    def __init__(self, servers: str | Sequence[str] = "127.0.0.1:7400", wait_s: float = 60) -> None:
        super().__init__()
        self._servers, self._wait_s = servers, wait_s
        self._readers: dict[str, PromptReader] = {}
        self._bookings: dict[str, _Booking] = {}
        self._unknown: set[str] = set()

    # These three are made on first use, which is after LiteLLM has forked its workers.
    @cached_property
    def _atlas(self) -> AsyncClient:
        return AsyncClient(self._servers)

    @cached_property
    def _listing(self) -> Listing:
        return Listing(self._atlas)

    @cached_property
    def _http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(timeout=_ASK_S, trust_env=False)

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
        call_id = request_kwargs.setdefault(_CALL_ID, uuid.uuid4().hex)
        self._cancel(call_id)  # an earlier attempt's
        await self._listing.refresh()
        if not (candidates := self._candidates(healthy_deployments)):
            return healthy_deployments
        node, deployment, lora = candidates[0]
        by_node = {
            c.node.node: c for c in candidates if (c.node.model, c.lora) == (node.model, lora)
        }
        route, body = _as_the_engine_gets_it(
            messages, deployment["litellm_params"] | request_kwargs
        )
        reader = self._readers.setdefault(node.model, PromptReader())
        ask = partial(self._ask, list(by_node.values()))
        prompt = await reader.read(route, body, ask, engine=node.engine)
        try:
            placement = await self._atlas.place(
                node.model,
                prompt.tokens,
                media=prompt.media,
                salt=body.get("cache_salt"),
                lora=lora,
                session=prompt.affinity,
                nodes=by_node,
                wait_s=self._wait_s,
                tenant=_team(request_kwargs),
            )
        except OverloadedError as error:
            raise litellm.RateLimitError(str(error), "kvatlas", model) from None
        except KvatlasError as error:
            log.warning("LiteLLM chooses for %s by itself: %s", model, error)
            return healthy_deployments
        chosen = by_node[placement.node].deployment
        expiry = asyncio.get_running_loop().call_later(_FORGET_S, self._cancel, call_id)
        booking = _Booking(placement, prompt, reader, chosen["model_info"]["id"], expiry)
        self._cancel(call_id)  # callers may choose their own ids, and so repeat one
        self._bookings[call_id] = booking
        if task := asyncio.current_task():  # LiteLLM calls no hook when it cancels a request
            task.add_done_callback(lambda done: self._cancel(call_id) if done.cancelled() else None)
        return [chosen]

    async def async_pre_call_deployment_hook(self, kwargs: Json, call_type: Any) -> Json | None:
        if not (booking := self._bookings.get(kwargs.get(_CALL_ID, ""))):
            return None
        theirs = (kwargs.get("extra_headers") or {}).items()
        headers = {name: value for name, value in theirs if name.lower() != _RANK_HEADER}
        # The deployment already has the name by which its engine knows the model.
        fields = {
            name: value for name, value in booking.placement.fields.items() if name != "model"
        }
        return kwargs | {
            "extra_headers": headers | booking.placement.headers,
            "extra_body": (kwargs.get("extra_body") or {}) | fields,
        }

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: AsyncIterator[Any], request_data: Json
    ) -> AsyncIterator[Any]:
        """Only LiteLLM's proxy calls this."""
        call_id = request_data.get(_CALL_ID, "")
        try:
            async for chunk in response:
                if booking := self._bookings.get(call_id):
                    booking.placement.first_token()
                yield chunk
        except (GeneratorExit, asyncio.CancelledError):
            self._cancel(call_id)
            raise

    async def async_log_success_event(
        self, kwargs: Json, response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        if kwargs.get("cache_hit"):
            self._cancel(kwargs.get(_CALL_ID, ""))
        elif booking := self._take(kwargs.get(_CALL_ID, "")):
            usage = getattr(response_obj, "usage", None)
            # Without this count, the others may be LiteLLM's own estimates.
            cached = getattr(getattr(usage, "prompt_tokens_details", None), "cached_tokens", None)
            ran = getattr(usage, "prompt_tokens", None)
            audits = cached is not None and booking.reader.confirm(booking.prompt, ran)
            booking.placement.finish(cached if audits else None)

    async def async_post_call_failure_deployment_hook(
        self, request_data: Json, exception: Exception, *_: Any, **__: Any
    ) -> None:
        self._fail(request_data.get(_CALL_ID, ""), exception)

    async def async_log_failure_event(
        self, kwargs: Json, response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        """For a stream that breaks. It may also come late, for an attempt that was retried."""
        call_id, params = kwargs.get(_CALL_ID, ""), kwargs.get("litellm_params") or {}
        failed = (params.get("model_info") or {}).get("id")
        if (booking := self._bookings.get(call_id)) and failed in (None, booking.deployment_id):
            self._fail(call_id, kwargs.get("exception") if failed else None)

    def _candidates(self, deployments: list[Json]) -> list[_Candidate]:
        found = []
        for deployment in deployments:
            params = deployment["litellm_params"]
            provider, _, name = params["model"].partition("/")
            nodes = self._listing.at(url := params.get("api_base") or "")
            if not nodes and provider == "hosted_vllm" and url not in self._unknown:
                self._unknown.add(url)
                log.warning("no agent advertises %s yet, so kvatlas cannot choose it", url)
            for node in nodes:
                lora = next((a for a in node.adapters if f":{name}".endswith(f":{a}")), None)
                found.append(_Candidate(node, deployment, lora))
        return found

    async def _ask(self, candidates: list[_Candidate], path: str, body: Json) -> tuple[int, Any]:
        up = [each for each in candidates if each.node.state != NodeState.DOWN]
        for node, deployment, _ in random.sample(up, min(len(up), 2)):
            key = deployment["litellm_params"].get("api_key")
            try:
                response = await self._http.post(
                    node.endpoint.rstrip("/") + path,
                    json=body | {"model": next(iter(node.served_names), node.model)},
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                )
                if not response.is_server_error:
                    return response.status_code, response.json() if response.is_success else None
            except (httpx.HTTPError, ValueError) as error:
                log.warning("%s did not tokenize (%s)", node.node, type(error).__name__)
        return 0, None

    def _take(self, call_id: str) -> _Booking | None:
        if booking := self._bookings.pop(call_id, None):
            booking.expiry.cancel()
        return booking

    def _cancel(self, call_id: str) -> None:
        self._fail(call_id, None)

    def _fail(self, call_id: str, error: Exception | None) -> None:
        """A timeout is no node's fault here, since a caller may set its own."""
        status = getattr(error, "status_code", None) or 0
        if booking := self._take(call_id):
            if status >= 500 or status == 429:
                booking.placement.fail(busy=status in (429, 503))
            else:
                booking.placement.cancel()


def _team(arguments: Json) -> str | None:
    """On some routes `metadata` is the caller's own, and LiteLLM keeps its notes apart."""
    notes: Json = arguments.get("litellm_metadata") or arguments.get("metadata") or {}
    return notes.get("user_api_key_team_id")


def _as_the_engine_gets_it(messages: list[Json], arguments: Json) -> tuple[str, Json]:
    """The route, and the fields of the body that bear on its prompt."""
    given = {name: arguments.get(name) for name in (*_PROMPT_FIELDS, *_ENGINE_FIELDS)}
    body = {name: value for name, value in given.items() if value is not None}
    body |= arguments.get("extra_body") or {}
    request = arguments.get("proxy_server_request") or {}
    if urlsplit(request.get("url") or "").path.endswith("/v1/messages"):
        system = {"system": arguments["system"]} if arguments.get("system") else {}
        return "/v1/messages", body | system | {"messages": messages}
    asked = request.get("body") or {}
    if "prompt" in asked and "messages" not in asked:  # which LiteLLM shows us as a message
        return "/v1/completions", body | {"prompt": asked["prompt"]}
    return "/v1/chat/completions", body | {"messages": messages}


# The one to name in LiteLLM's configuration.
callback = KvatlasCallback(os.environ.get("KVATLAS_SERVER") or "127.0.0.1:7400")
