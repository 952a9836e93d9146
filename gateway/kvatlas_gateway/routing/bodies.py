"""Reading a request's body. Only the fields that we act on are checked; engines judge the rest."""

from typing import Any

import msgspec

from kvatlas_gateway.routing.apis import APIS
from kvatlas_gateway.routing.errors import ApiError

Json = dict[str, Any]

# Parsed, an element takes up to 30 times its bytes, and nobody else is served meanwhile.
_MAX_CONTAINERS = 60_000
_MAX_STRINGS = 250_000
_MAX_VALUES = 2_000_000
_LARGE_BYTES = 256 << 10
_MANY_ELEMENTS = 4_000

# These point an engine at cached data directly, where no salt keeps tenants apart.
TRANSFER_FIELDS = (
    "kv_transfer_params",
    "ec_transfer_params",
    "kv_hints",
    "session_params",
    "bootstrap_host",
    "bootstrap_room",
    "mm_hashes",
    "mm_content_hashes",
    "features",
    "lora_id",
)
# SGLang's own bookkeeping. When it aborts a request, it aborts all whose ids begin with that `rid`.
_INTERNAL_FIELDS = ("rid", "http_worker_ipc", "encoder_urls", "encoder_handoff")
_TYPES = {
    "model": (str, "a string"),
    "messages": (list, "an array"),
    "stream": (bool, "true or false"),
    "stream_options": (dict, "an object"),
    "sampling_params": (dict | list, "an object"),
    "cache_salt": (str, "a string"),
    "previous_response_id": (str, "a string"),
    "chat_template_kwargs": (dict, "an object"),
}


def is_large(content: bytes) -> bool:
    """Whether work on this body could take more than a few milliseconds."""
    return len(content) > _LARGE_BYTES or content.count(b",") > _MANY_ELEMENTS


def read_body(path: str, content: bytes, tenant: str) -> Json:
    _refuse_if_too_many_elements(content)
    try:
        body = msgspec.json.decode(content, type=Json)
    except ValueError as error:
        raise ApiError(400, f"The body is not a JSON object: {error}") from None
    for name, (kind, description) in _TYPES.items():
        if not isinstance(body.get(name), kind | None):
            raise ApiError(400, f"`{name}` must be {description}.", param=name)
    for name in APIS[path].required:
        if not body.get(name):
            raise ApiError(400, f"`{name}` is required.", param=name)
    if body.get("cache_salt") == "":
        raise ApiError(400, "`cache_salt` must not be empty.", param="cache_salt")
    if not all(isinstance(message, dict) for message in body.get("messages") or ()):
        raise ApiError(400, "Each of `messages` must be an object.", param="messages")
    if tenant:
        options = engine_options(body)
        for name in (*TRANSFER_FIELDS, *_INTERNAL_FIELDS):
            if body.get(name) or options.get(name):
                raise ApiError(400, f"`{name}` is not allowed behind API keys.", param=name)
    return body


def engine_options(body: Json) -> Json:
    """What vLLM hands to its core as it is, where it has the force of a field of that name."""
    sampling = body.get("sampling_params")
    given = body.get("vllm_xargs"), isinstance(sampling, dict) and sampling.get("extra_args")
    return {
        n: value for each in given if isinstance(each, dict) for n, value in each.items() if value
    }


def _refuse_if_too_many_elements(content: bytes) -> None:
    """Counts marks, without parsing. Those inside strings are set aside only if it matters."""
    if len(content) <= _MAX_CONTAINERS or not _excess(content):
        return
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * _MAX_STRINGS:
        excess = f"{_MAX_STRINGS:,} strings"
    else:
        excess = _excess(b"".join(unescaped.split(b'"')[::2]))
    if excess:
        raise ApiError(413, f"The body has more than {excess}.")


def _excess(marks: bytes) -> str:
    # By their ends. Those that never end are nested, and the parser bounds that.
    if marks.count(b"]") + marks.count(b"}") > _MAX_CONTAINERS:
        return f"{_MAX_CONTAINERS:,} arrays and objects"
    if len(marks) > 2 * _MAX_STRINGS and marks.count(b'"') > 2 * _MAX_STRINGS:
        return f"{_MAX_STRINGS:,} strings"
    if len(marks) > _MAX_VALUES and marks.count(b",") > _MAX_VALUES:
        return f"{_MAX_VALUES:,} values"
    return ""
