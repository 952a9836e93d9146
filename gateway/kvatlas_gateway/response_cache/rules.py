"""Which requests a stored response may answer."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from kvatlas_engines.requests import CHAT, Json
from kvatlas_routing.request import ApiRequest, digest
from kvatlas_routing.response import ApiResponse

# Embedding models drop the end of a long text, and two texts that differ only there look equal.
MAX_QUESTION_CHARACTERS = 1000

# Numbers, units such as MB, flags such as -a, and operators. A hyphen or colon of prose is none.
_LITERAL = re.compile(
    r"\d+(?:[.,]\d+)*(?:\s?(?=[a-z]?[A-Z])[A-Za-z]{1,3}\b)?|(?<!\S)--?\w+|[+*/^=<>%&|~\\\[\]{}]"
    r"|(?<!\w\w)-|:(?!\s)"
)
_DELIVERY_FIELDS = ("stream", "stream_options")
_QUOTING_FIELDS = ("echo", "return_token_ids", "return_prompt_text")


@dataclass(frozen=True, slots=True)
class CacheControl:
    """The request directives of RFC 9111."""

    read: bool = True
    write: bool = True
    only_if_cached: bool = False
    max_age_s: float = math.inf

    @classmethod
    def parse(cls, header: str) -> Self:
        pairs = (directive.partition("=") for directive in header.lower().split(","))
        given = {name.strip(): value.strip(' "') for name, _, value in pairs}
        max_age_s = math.inf
        if (age := given.get("max-age")) is not None:
            max_age_s = float(age) if age.isdecimal() else 0
        return cls(
            read=max_age_s > 0 and not given.keys() & {"no-cache", "no-store"},
            write="no-store" not in given,
            only_if_cached="only-if-cached" in given,
            max_age_s=max_age_s,
        )


@dataclass(frozen=True, slots=True)
class StoredResponse:
    response: ApiResponse
    pool: str
    mark: str  # the pool's invalidation mark from before the request was placed
    stored_at: float

    @property
    def size(self) -> int:
        return len(self.response.body) + 700  # about what the objects around the body take


class Freshness(NamedTuple):
    """What a stored response must meet at this moment."""

    mark: str
    versions: set[str]
    stored_after: float

    def admits(self, stored: StoredResponse) -> bool:
        return (
            stored.mark == self.mark
            and stored.response.version in self.versions
            and stored.stored_at > self.stored_after
        )


class Question(NamedTuple):
    text: str
    scope: bytes  # a digest of everything else in the request


def is_deterministic(request: ApiRequest) -> bool:
    seed = request.body.get("seed")
    return request.body.get("temperature") == 0 or (isinstance(seed, int) and seed != -1)


def exact_key(request: ApiRequest) -> bytes:
    return _key(request, request.body)


def question_of(request: ApiRequest) -> Question | None:
    """None unless it is one short user message after any system messages, without tools."""
    body = request.body
    if request.path != CHAT or body.get("tools") or body.get("functions"):
        return None
    if any(map(body.get, _QUOTING_FIELDS)) or not request.reads_prefix_cache:
        return None  # the response would quote the other question
    *opening, last = body["messages"]
    if last.get("role") != "user":
        return None
    if any(message.get("role") not in ("system", "developer") for message in opening):
        return None
    text = _text_of(last.get("content"))
    if not text or len(text) > MAX_QUESTION_CHARACTERS:
        return None
    return Question(text, _key(request, body | {"messages": [*opening, last | {"content": None}]}))


def have_same_literals(question: str, other: str) -> bool:
    """Language models read past these, and take `12 * 13` for `12 + 13`."""
    return _LITERAL.findall(question) == _LITERAL.findall(other)


def _text_of(content: object) -> str | None:
    """A message's content, unless it holds more than text."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = [p.get("text") for p in content if isinstance(p, dict) and p.get("type") == "text"]
    plain = [text for text in texts if isinstance(text, str)]
    return "\n".join(plain) if len(plain) == len(content) else None


def _key(request: ApiRequest, body: Json) -> bytes:
    """Fields are sorted in the body and in messages only.

    Deeper down their order counts: it shapes a tool's text in the prompt, and a schema's output.
    """
    fields = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in sorted(body.items())
        if name not in _DELIVERY_FIELDS
    }
    if request.path == CHAT:
        fields["messages"] = [sorted(message.items()) for message in body["messages"]]
    return digest([request.tenant, request.pool, request.version, request.path, fields])
