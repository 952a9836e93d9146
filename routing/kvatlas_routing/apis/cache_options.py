"""How callers of the hosted APIs ask to warm a prompt, and mark prefixes to be kept."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from kvatlas_core.fleet.request import MAX_LIFETIME_S, MAX_MARKS
from kvatlas_engines.requests import Json
from kvatlas_routing.apis.diagnostics import AskedDiagnostics
from kvatlas_routing.errors import ApiError

ANTHROPIC_LIFETIME_S = 300.0
OPENAI_LIFETIME_S = 1_800.0

_LIFETIME = re.compile(r"([0-9]{1,9})([smh])")
_UNITS_S = {"s": 1, "m": 60, "h": 3_600}
# A mark's position is estimated from the bytes on either side. One side may have this many times
# the other's tokens for each byte, and the chat template adds about this many of its own.
_DENSITY = 1.25
_TEMPLATE_TOKENS = 32


class CacheOptions(NamedTuple):
    """What a request asks of the cache at its top level. We answer it, and engines never see it."""

    diagnostics: AskedDiagnostics | None = None
    warms: bool = False  # it only fills the cache, and wants no output
    lifetime_s: float = 0.0  # for the whole prompt
    breakpoint_lifetime_s: float = OPENAI_LIFETIME_S  # for a breakpoint that names none


class MarkedBlock(NamedTuple):
    """A block of a conversation, up to whose end the prompt is to be kept."""

    bytes_through: int  # in the conversation up to and including it
    bytes_after: int
    lifetime_s: float

    def token_range(self, prompt_tokens: int) -> tuple[int, int]:
        """The fewest and the most tokens that the marked prefix is likely to have."""
        through, after = self.bytes_through, self.bytes_after
        fewest = prompt_tokens * through / (through + after * _DENSITY) - _TEMPLATE_TOKENS
        most = prompt_tokens * through / (through + after / _DENSITY) + _TEMPLATE_TOKENS
        return max(int(fewest), 0), min(int(most), prompt_tokens)


def lifetime_of(marker: object, name: str, usual_s: float) -> float:
    """Of an object with an optional `ttl`."""
    ttl = marker.get("ttl") if isinstance(marker, dict) else marker
    if isinstance(marker, dict) and ttl is None:
        return usual_s
    if not (isinstance(marker, dict) and (found := _LIFETIME.fullmatch(str(ttl)))):
        message = f'`{name}` must be an object, with a `ttl` such as "30m" or "1h" if it has one.'
        raise ApiError(400, message, param=name)
    return min(int(found[1]) * _UNITS_S[found[2]], MAX_LIFETIME_S)


def take_openai_options(body: Json) -> tuple[Json, CacheOptions]:
    """The body without its lifetimes. vLLM would refuse some that OpenAI allows."""
    name, retention = "prompt_cache_options", "prompt_cache_retention"
    if name not in body and retention not in body:
        return body, CacheOptions()
    given = {} if body.get(name) is None else body[name]
    ttl_s = lifetime_of(given, name, OPENAI_LIFETIME_S)
    is_asked = given.get("ttl") or given.get("prewarm") is True
    whole_s = ttl_s if is_asked else MAX_LIFETIME_S * (body.get(retention) == "24h")
    options = CacheOptions(
        lifetime_s=0.0 if given.get("mode") == "explicit" else whole_s, breakpoint_lifetime_s=ttl_s
    )
    return without(body, name, retention), options


def marked_blocks(parts: list[Any], options: CacheOptions) -> list[MarkedBlock]:
    """The last few marks. `parts` are the tools, the system text and the messages, in order."""
    blocks, lifetimes = list(_blocks(parts)), {}
    for position, block in enumerate(blocks):
        if not isinstance(block, dict):
            continue
        if (marker := block.get("cache_control")) is not None:
            lifetimes[position] = lifetime_of(marker, "cache_control", ANTHROPIC_LIFETIME_S)
        elif (marker := block.get("prompt_cache_breakpoint")) is not None:
            usual_s = options.breakpoint_lifetime_s
            lifetimes[position] = lifetime_of(marker, "prompt_cache_breakpoint", usual_s)
    if options.lifetime_s and blocks:
        lifetimes.setdefault(len(blocks) - 1, options.lifetime_s)
    if not lifetimes:
        return []
    ends = list(accumulate(len(msgspec.json.encode(block)) for block in blocks))
    marks = [MarkedBlock(ends[at], ends[-1] - ends[at], s) for at, s in lifetimes.items() if s]
    return marks[-MAX_MARKS:]


def without(body: Json, *names: str) -> Json:
    return {name: value for name, value in body.items() if name not in names}


def _blocks(parts: list[Any]) -> Iterator[object]:
    """A message with a list of blocks stands for those, unless it is marked as a whole."""
    for part in parts:
        if isinstance(part, list):
            yield from _blocks(part)
        elif isinstance(part, dict) and "role" in part and not part.get("cache_control"):
            content = part.get("content")
            yield from content if isinstance(content, list) else [part]
        else:
            yield part
