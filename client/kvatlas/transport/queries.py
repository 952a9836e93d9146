"""Turns a caller's arguments into queries. Tokens and salts stop here; only keys go on."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from operator import index
from typing import Any, Protocol, TypedDict

from kvatlas.transport.errors import InvalidRequestError, LimitError
from kvatlas_core.accounting.seen_prompts import sketch
from kvatlas_core.fleet.request import (
    MAX_LEASE_S,
    MAX_PROMPT_TOKENS,
    MAX_WAIT_S,
    Mark,
    PromptParts,
    Rival,
)
from kvatlas_core.keys import TOKEN_BYTES, chain_keys, pack_tokens, root_seed
from kvatlas_proto.v1.router_pb2 import Prompt, Query


class _Array(Protocol):
    def __array__(self) -> Any: ...


Tokens = Sequence[int] | _Array

_TEXT = str | None
_TEXTS = ("salt", "lora", "version", "session", "tenant", "request_id", "turn", "compared_turn")


class OverlapOptions(TypedDict, total=False):
    salt: str | None  # the request's cache salt
    lora: str | None  # the LoRA adapter's name
    media: Iterable[tuple[int, str]]  # (first token's position, engine's id) of each media item
    version: str | None  # only nodes with these weights


class PlaceOptions(OverlapOptions, total=False):
    session: str | None  # a conversation, which stays on one node until moving is cheaper
    nodes: Iterable[str] | None  # only these nodes
    pair: bool  # a node for prefill and another for decode
    stream: bool  # `first_token` will be called as soon as prefill is over
    max_tokens: int | None  # that it asks to generate, which must fit a node's context too
    fallbacks: int  # how many next-best nodes to name
    costs: bool  # include the cost terms
    lease_s: float | None  # how long the booking lasts without a report
    wait_s: float  # how long the request may be queued until a node is ready
    priority: int  # among queued requests, lower values go first
    tenant: str | None  # whose limits and share of the pool it uses
    repeat: bool  # it was placed before, so those limits do not refuse or count it again
    rivals: Sequence[Rival]  # other clusters that it may give way to; see `Placement.gave_way`
    offer_s: float | None  # the score to beat, if another cluster offers it to us
    request_id: str | None  # under which `kvatlas requests` shows it
    tokenize_s: float  # the time already spent on it, tokenizing and waiting for a node
    router_wait_s: float
    parts: PromptParts | None  # from `digest_parts`, so that a miss can name the part that changed
    turn: str | None  # a name for this turn
    compared_turn: str | None  # an earlier turn's name, for `Placement.comparison`
    marks: Sequence[Mark]  # prefixes to keep cached; see `AsyncClient.renewals`


class Queries:
    def __init__(self, secret: bytes, zone: str | None) -> None:
        self._secret = secret
        self._zone = zone or ""
        # Drawing random bytes for each id would release the GIL, and so break up batches. Workers
        # that are forked from here share the prefix, so ids also hold the process id.
        self._id_prefix = os.urandom(8).hex()
        self._bookings = itertools.count()

    def overlap(self, model: str, tokens: Tokens, options: OverlapOptions) -> Query:
        _refuse_unknown(options, OverlapOptions)
        try:
            query = Query(overlap={"model": model, "version": options.get("version")})
            self._fill_prompt(query.overlap.prompt, tokens, options)
        except (TypeError, ValueError) as error:
            raise _invalid(error, model, options) from None
        return query

    def place(self, model: str, tokens: Tokens, options: PlaceOptions) -> Query:
        _refuse_unknown(options, PlaceOptions)
        try:
            query = Query(place=_choices(options)) if options else Query()
            request = query.place
            request.model, request.zone = model, self._zone
            request.booking_id = f"{self._id_prefix}{os.getpid():x}.{next(self._bookings):x}"
            self._fill_prompt(request.prompt, tokens, options)
        except (TypeError, ValueError) as error:
            raise _invalid(error, model, options) from None
        return query

    def renewals(self, model: str, held: Iterable[int]) -> Query:
        try:
            return Query(renewals={"model": model, "held": list(held)})
        except (TypeError, ValueError) as error:
            raise _invalid(error, model, {}) from None

    def _fill_prompt(self, prompt: Prompt, tokens: Tokens, options: OverlapOptions) -> None:
        lora, salt = options.get("lora"), options.get("salt")
        if not (isinstance(lora, _TEXT) and isinstance(salt, _TEXT)):
            raise TypeError
        packed = pack_tokens(tokens)
        length = len(packed) // TOKEN_BYTES
        if length > MAX_PROMPT_TOKENS:
            raise LimitError(f"the prompt has {length:,} tokens; at most {MAX_PROMPT_TOKENS:,} fit")
        seed = root_seed(lora, salt, self._secret)
        prompt.keys = chain_keys(packed, seed, _media(options.get("media")))
        prompt.length, prompt.sketch = length, sketch(packed, seed)
        prompt.lora = lora or ""


def _choices(options: PlaceOptions) -> dict[str, object]:
    return {
        "version": options.get("version"),
        "session": options.get("session"),
        "pair": options.get("pair"),
        "stream": options.get("stream"),
        "max_tokens": _count(options.get("max_tokens"), "max_tokens", "tokens"),
        "fallbacks": _count(options.get("fallbacks"), "fallbacks", "nodes"),
        "costs": options.get("costs"),
        "nodes": _subset(options.get("nodes")),
        "lease_ms": _lease_ms(options.get("lease_s")),
        "wait_ms": _wait_ms(options.get("wait_s")),
        "priority": _priority(options.get("priority")),
        "tenant": options.get("tenant"),
        "request_id": options.get("request_id"),
        "tokenize_ms": options.get("tokenize_s", 0) * 1000,
        "router_wait_ms": options.get("router_wait_s", 0) * 1000,
        "parts": _parts(options.get("parts")),
        "turn": options.get("turn"),
        "compared_turn": options.get("compared_turn"),
        "marks": _marks(options.get("marks")),
        "repeat": options.get("repeat"),
        "offer_ms": None if (offer_s := options.get("offer_s")) is None else offer_s * 1000,
        "rivals": [
            {"name": name, "delay_ms": delay_s * 1000, "versions": list(versions)}
            for name, delay_s, versions in options.get("rivals", ())
        ],
    }


def _marks(marks: Sequence[Mark] | None) -> list[dict[str, int]] | None:
    if not marks:
        return None
    try:
        return [{"tokens": index(tokens), "lifetime_s": math.ceil(s)} for tokens, s in marks]
    except (OverflowError, TypeError, ValueError):
        raise ValueError("marks must be pairs of a number of tokens and seconds") from None


def _parts(parts: PromptParts | None) -> dict[str, object] | None:
    if parts is not None and not isinstance(parts, PromptParts):
        raise ValueError("parts must come from the client's `digest_parts`")
    return parts._asdict() if parts else None


def _media(media: Iterable[tuple[int, str]] | None) -> list[tuple[int, str]]:
    try:
        return [(index(position), str.__str__(media_id)) for position, media_id in media or ()]
    except (TypeError, ValueError):
        raise ValueError("media must be pairs of a token position and a string id") from None


def _count(count: int | None, name: str, things: str) -> int | None:
    if count is not None and not (isinstance(count, int) and 0 <= count < 2**32):
        raise ValueError(f"{name} is {count!r}, not a number of {things}")
    return count


def _subset(nodes: Iterable[str] | None) -> list[str] | None:
    if nodes is None:
        return None
    if isinstance(nodes, str) or not (subset := list(nodes)):
        raise ValueError("nodes must list at least one node id; None allows every node")
    return subset


def _lease_ms(lease_s: float | None) -> int | None:
    if lease_s is None:
        return None
    if not 0 < lease_s <= MAX_LEASE_S:
        raise ValueError(f"lease_s is {lease_s}; it must be above 0 and at most {MAX_LEASE_S:.0f}")
    return math.ceil(lease_s * 1000)


def _wait_ms(wait_s: float | None) -> int | None:
    if wait_s is not None and not (isinstance(wait_s, int | float) and 0 <= wait_s <= MAX_WAIT_S):
        raise ValueError(f"wait_s is {wait_s!r}; it must be from 0 to {MAX_WAIT_S:.0f}")
    return math.ceil(wait_s * 1000) if wait_s else None


def _priority(priority: int | None) -> int | None:
    if priority is not None and not (isinstance(priority, int) and -(2**31) <= priority < 2**31):
        raise ValueError(f"priority is {priority!r}, not a whole number of 32 bits")
    return priority


def _refuse_unknown(options: Mapping[str, object], kind: Any) -> None:
    if not options.keys() <= kind.__optional_keys__:
        raise TypeError(
            f"unexpected keyword argument {min(options.keys() - kind.__optional_keys__)!r}"
        )


def _invalid(error: Exception, model: str, options: Mapping[str, object]) -> InvalidRequestError:
    """Protobuf does not say which field had the wrong type, so look for it."""
    texts = {name: options.get(name) for name in _TEXTS}
    for name, text in {"model": model, **texts}.items():
        if not isinstance(text, str if name == "model" else _TEXT):
            return InvalidRequestError(f"{name} must be a string, not {type(text).__name__}")
    return InvalidRequestError(str(error))
