"""Reading a request's body. Only the fields that we act on are checked; engines judge the rest."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable

import msgspec

from kvatlas_engines import ADAPTERS
from kvatlas_engines.requests import Json
from kvatlas_routing.errors import ApiError
from kvatlas_routing.lanes import checkpoint

# Parsed, an element takes up to 30 times its bytes, and nobody else is served meanwhile.
_MAX_CONTAINERS = 60_000
_MAX_STRINGS = 250_000
_MAX_VALUES = 2_000_000
_LARGE_BYTES = 256 << 10
_MANY_ELEMENTS = 4_000
_HALF_A_CHARACTER = re.compile(rb"\\u[dD][89abAB]..(?!\\u)")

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


def parse_json(content: bytes) -> Json:
    _refuse_if_too_many_elements(content)
    checkpoint()
    try:
        return msgspec.json.decode(content.removeprefix(BOM_UTF8), type=Json)
    except ValueError as error:
        raise ApiError(400, f"The body is not a JSON object: {_cause(error, content)}") from None


def _cause(error: ValueError, content: bytes) -> str:
    """msgspec takes a string that ends in half a surrogate pair for the end of its input."""
    if "truncated" in str(error) and _HALF_A_CHARACTER.search(content):
        return "a string ends in half a character (a lone surrogate)"
    return str(error)


def check_body(body: Json, required: Iterable[str], tenant: str) -> None:
    for name, (kind, description) in _TYPES.items():
        if not isinstance(body.get(name), kind | None):
            raise ApiError(400, f"`{name}` must be {description}.", param=name)
    for name in required:
        if not body.get(name):
            raise ApiError(400, f"`{name}` is required.", param=name)
    if body.get("cache_salt") == "":
        raise ApiError(400, "`cache_salt` must not be empty.", param="cache_salt")
    if not all(isinstance(message, dict) for message in body.get("messages") or ()):
        raise ApiError(400, "Each of `messages` must be an object.", param="messages")
    for adapter in ADAPTERS.values() if tenant else ():
        options = adapter.nested_options(body)
        for name in (*adapter.transfer_fields, *adapter.internal_fields):
            if body.get(name) or options.get(name):
                raise ApiError(400, f"`{name}` is not allowed behind API keys.", param=name)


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
