"""What goes to one node for a request."""

from collections.abc import Sequence
from typing import NamedTuple

from kvatlas import Placement, Target
from kvatlas_engines import adapter_for
from kvatlas_engines.requests import Json
from kvatlas_routing.request import ApiRequest

_RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")  # with which a caller could choose a rank


class Outbound(NamedTuple):
    endpoint: str
    headers: dict[str, str]
    content: bytes


def outbound(
    request: ApiRequest, target: Placement | Target, body: Json, ids: Sequence[int]
) -> Outbound:
    """The target's fields and headers replace the caller's. It runs `ids`, if there are any."""
    adapter = adapter_for(target.engine)
    headers, body = request.headers | target.headers, body | {"model": request.pool} | target.fields
    for name in _RANK_FIELDS if adapter.rank_header in headers else ():
        body.pop(name, None)
    if "priority" in target.fields:
        headers |= adapter.priority_headers(request.path, int(target.fields["priority"]))
    if ids:
        body = adapter.with_prompt_ids(request.path, body, list(ids))
    adapter.adapt_request(request.path, body, headers, request.lora)
    content = request.api.encode(body, headers)
    return Outbound(target.endpoint, headers, content)


def asking_for_usage(body: Json) -> Json:
    """Only a stream's usage chunk tells how much was cached."""
    options = (body.get("stream_options") or {}) | {"include_usage": True}
    # It had no effect in the caller's own request, and would now.
    options.pop("continuous_usage_stats", None)
    return body | {"stream_options": options}


def only_prefilling(request: ApiRequest) -> Json:
    """The request's body, ending at its first token and leaving nothing stored."""
    dropped = ("stream_options", "max_completion_tokens", "min_tokens")
    body = {name: value for name, value in request.salted_body.items() if name not in dropped}
    outer, _, name = request.api.length_field.rpartition(".")
    if not outer:
        body[name] = 1
    elif isinstance(sampling := body.get(outer) or {}, dict):
        least = ("min_tokens", "min_new_tokens")
        body[outer] = {n: value for n, value in sampling.items() if n not in least} | {name: 1}
    return body | {"stream": False} | ({"store": False} if request.api.stores_responses else {})
