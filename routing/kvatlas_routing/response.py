"""A request's response, whether from an engine or from a response cache."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple
from urllib.parse import quote

from kvatlas_core.fleet.miss import Miss, corrected
from kvatlas_core.fleet.request import TokenCounts
from kvatlas_routing.usage import Usage


class CacheLayer(StrEnum):
    EXACT = "exact"
    SEMANTIC = "semantic"
    PREFIX = "prefix"


class Timing(NamedTuple):
    tokenize_s: float
    place_s: float
    waited_s: float = 0


class ExpectedMiss(NamedTuple):
    """What the server expected on the node that it chose."""

    miss: Miss | None
    cached_tokens: int


@dataclass(kw_only=True, slots=True)
class ApiResponse:
    node: str
    version: str
    peer: str = ""  # the other cluster that answered, if any
    degraded: bool = False
    layer: CacheLayer = CacheLayer.PREFIX
    prompt_tokens: int | None = None
    expected_tokens: int = 0  # cached, going by the placement
    cached_tokens: int | None = None  # cached, going by the engine
    output_tokens: int = 0
    content_events: int = 0  # of a stream, so far; each has at least one token
    engine_headers: dict[str, str] = field(default_factory=dict)  # with names in lower case
    more_headers: dict[str, str] = field(default_factory=dict)  # of ours, about this one request
    body: bytes = b""  # of a response that is not streamed
    chunks: list[bytes] = field(default_factory=list)  # of a stream, if they were to be kept
    ending: bytes = b""  # a stream's last event, which is not relayed with the others
    timing: Timing | None = None
    first_token_s: float | None = None  # since the request arrived, if it streams
    plan: ExpectedMiss | None = None  # unless the prompt's tokens or the caches were not known
    age_s: float | None = None  # in a response cache
    similarity: float | None = None

    def take_usage(self, usage: Usage) -> None:
        """A stream may bring the counts in several events."""
        self.prompt_tokens = usage.prompt_tokens or self.prompt_tokens
        self.output_tokens = usage.output_tokens or self.output_tokens
        if usage.cached_tokens is not None:
            self.cached_tokens = usage.cached_tokens

    def token_counts(self) -> TokenCounts:
        """What its tenant is charged for, also if the caller left before the engine's counts."""
        output_tokens = self.output_tokens or self.content_events
        return TokenCounts(self.prompt_tokens or 0, self.reused_tokens, output_tokens)

    def continue_from(self, earlier: "ApiResponse") -> None:
        """Take over what the caller has had of a stream from a node that failed."""
        self.chunks[:0], self.first_token_s = earlier.chunks, earlier.first_token_s
        self.timing, self.plan = earlier.timing, None

    @property
    def reused_tokens(self) -> int:
        """The best figure so far."""
        return self.expected_tokens if self.cached_tokens is None else self.cached_tokens

    @property
    def miss(self) -> Miss | None:
        if not self.plan or self.layer is not CacheLayer.PREFIX:
            return None
        return corrected(*self.plan, self.expected_tokens, self.cached_tokens)

    def headers(self) -> dict[str, str]:
        """Our own, for the caller."""
        missed = self.layer is CacheLayer.PREFIX and not self.reused_tokens
        headers = {
            "X-Kvatlas-Node": quote(self.node, safe=":/@[]"),
            "X-Kvatlas-Version": quote(self.version, safe=":/@+"),
            "X-Kvatlas-Cache": "miss" if missed else self.layer.value,
            "X-Kvatlas-Cached-Tokens": str(self.reused_tokens),
        }
        if self.prompt_tokens is not None:
            headers["X-Kvatlas-Prompt-Tokens"] = str(self.prompt_tokens)
        if miss := self.miss:
            headers["X-Kvatlas-Miss"] = miss.cause.value
            if miss.changed_at:
                headers["X-Kvatlas-Changed-At"] = miss.changed_at
        if self.peer:
            headers["X-Kvatlas-Peer"] = self.peer
        if self.degraded:
            headers["X-Kvatlas-Degraded"] = "true"
        if self.timing and self.layer is CacheLayer.PREFIX:
            tokenize_ms, place_ms, waited_ms = (seconds * 1000 for seconds in self.timing)
            headers["Server-Timing"] = f"tokenize;dur={tokenize_ms:.2f}, place;dur={place_ms:.2f}"
            if waited_ms:
                headers["Server-Timing"] += f", wait;dur={waited_ms:.2f}"
        if self.age_s is not None:
            headers["Age"] = str(int(self.age_s))
        if self.similarity is not None:
            headers["X-Kvatlas-Similarity"] = f"{self.similarity:.4f}"
        return headers | self.more_headers


# Passes a stream's events on to the caller, as they come.
Relay = Callable[[ApiResponse, bytes], Awaitable[None]]
