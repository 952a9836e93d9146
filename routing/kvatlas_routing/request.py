"""One request, once it has been read."""

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from kvatlas_core.fleet.request import MAX_REQUEST_ID, Rival
from kvatlas_engines import ADAPTERS
from kvatlas_engines.requests import CHAT, MESSAGES, Json
from kvatlas_routing.apis import APIS, Api
from kvatlas_routing.apis.cache_options import CacheOptions

# Each names a conversation. The first that a request has counts.
_SESSION_HEADERS = (
    "x-kvatlas-session",
    "x-claude-code-session-id",
    "x-session-affinity",
    "x-session-id",
    "session-id",
    "session_id",
)
_SUBAGENT_HEADER = "x-claude-code-agent-id"  # a subagent has a conversation of its own
_PASSED_ON = ("traceparent", "tracestate", "x-request-id", "anthropic-version", "anthropic-beta")


class Caller(NamedTuple):
    tenant: str = ""  # empty without API keys
    priority: int = 0  # among queued requests, the lower goes first
    fairness_id: str = ""  # whose share of the queue it uses, if not its tenant's
    request_id: str = ""  # if the router has chosen one already


@dataclass(frozen=True, kw_only=True)
class ApiRequest:
    path: str
    body: Json
    pool: str
    lora: str | None = None
    tenant: str = ""
    priority: int = 0
    fairness_id: str = ""
    salt: str | None = None  # the one that the engine gets
    session: str | None = None  # from the request's headers
    version: str | None = None  # of the weights, if it must have a particular one
    prompt_ids: Sequence[int] = ()  # run in place of its prompt, to continue another node's reply
    is_repeat: bool = False  # it has been placed before, and its tenant's limits admitted it
    rivals: Sequence[Rival] = ()  # other clusters that it may give way to
    offer_s: float | None = None  # the score to beat, if another cluster offers it to us
    holder: str | None = None  # the node with the stored response that it continues
    headers: dict[str, str] = field(default_factory=dict)  # for the engine
    id: str = ""  # for operators; the caller may have chosen it
    turn: str = ""  # names it in its response's id, if a later request may be compared with it
    cache: CacheOptions = field(default_factory=CacheOptions)
    large: bool = False  # work on its body would hold up the event loop
    arrived_at: float = field(default_factory=time.monotonic)

    @property
    def api(self) -> Api:
        return APIS[self.path]

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream")) and self.api.can_stream

    @property
    def wants_usage(self) -> bool:
        asked = (self.body.get("stream_options") or {}).get("include_usage")
        return bool(asked) or not self.api.usage_on_request

    @property
    def max_tokens(self) -> int | None:
        """Its limit on the output, if it sets one that makes sense. The engine judges any other."""
        outer, _, name = self.api.length_field.rpartition(".")
        fields = self.body.get(outer) if outer else self.body
        limit = self.body.get("max_completion_tokens") or (
            isinstance(fields, dict) and fields.get(name)
        )
        return limit if isinstance(limit, int) and 0 < limit < 2**32 else None

    @property
    def reads_prefix_cache(self) -> bool:
        """To give the log probabilities of a prompt, an engine computes all of it."""
        sampling = self.body.get("sampling_params")
        get = (self.body | sampling if isinstance(sampling, dict) else self.body).get
        if get("prompt_logprobs") is not None or get("prompt_logprob_token_ids") is not None:
            return False
        if get("skip_reading_prefix_cache"):
            return False
        if get("return_logprob") and get("logprob_start_len") not in (None, -1):
            return False
        return not (get("echo") and (self.path == CHAT or get("logprobs") is not None))

    @property
    def is_one_sequence(self) -> bool:
        """The text routes take one prompt or a batch, each as a string or as token ids."""
        prompt = self.body.get("prompt") or self.body.get("input_ids") or self.body.get("text")
        batch = isinstance(prompt, list) and len(prompt) > 1 and isinstance(prompt[0], str | list)
        return not (batch or self.body.get("use_beam_search"))

    @property
    def can_take_one_transfer(self) -> bool:
        """Whether the engine runs one sequence for it, which can start from another node's KV."""
        sampling = self.body.get("sampling_params")
        get = (self.body | sampling if isinstance(sampling, dict) else self.body).get
        copies = [get("n"), get("best_of")]
        only_one = all(count in (None, 1) for count in copies) and not get("prompt_embeds")
        # A decode node that is given the prompt's KV computes no log probabilities for it.
        return self.is_one_sequence and only_one and self.reads_prefix_cache

    @property
    def uses_the_indexed_cache(self) -> bool:
        """Not if a field splits the cache unseen, or brings in blocks from outside."""
        for adapter in ADAPTERS.values():
            get = (self.body | adapter.nested_options(self.body)).get
            if any(map(get, (*adapter.transfer_fields, *adapter.hidden_key_fields))):
                return False
        return self.reads_prefix_cache

    @cached_property
    def salted_body(self) -> Json:
        """The body as it is for any engine."""
        body = self.body
        if self.tenant and self.path != MESSAGES:
            body = {name: self._with_own_media(value, 2) for name, value in body.items()}
            if isinstance(parts := body.get("content_parts"), list):
                body["content_parts"] = [self._with_own_id(part) for part in parts]
        return body | {"cache_salt": self.salt} if self.salt else body

    def session_id(self, affinity: str | None = None) -> str | None:
        name = self.session or self.body.get("prompt_cache_key") or affinity
        return digest([self.tenant, self.salt, name])[:12].hex() if name else None

    def _with_own_media(self, value: Any, depth: int) -> Any:
        """An engine caches a media item under the caller's `uuid` alone, whatever the salt."""
        if isinstance(value, list) and depth and value and not isinstance(value[0], int):
            return [self._with_own_media(each, depth - 1) for each in value]
        for name in ("content", "output") if isinstance(value, dict) else ():
            if isinstance(parts := value.get(name), list):
                value = value | {name: [self._with_own_id(part) for part in parts]}
        return value

    def _with_own_id(self, part: Any) -> Any:
        if not isinstance(part, dict) or part.get("uuid") is None:
            return part
        return part | {"uuid": digest([self.salt, part["uuid"]])[:16].hex()}


def session_of(headers: Mapping[str, str]) -> str | None:
    if not (name := next(filter(None, map(headers.get, _SESSION_HEADERS)), None)):
        return None
    return ascii((name, subagent) if (subagent := headers.get(_SUBAGENT_HEADER)) else name)


def version_of(headers: Mapping[str, str]) -> str | None:
    """It is written as in our response's header."""
    return unquote(headers.get("x-kvatlas-version", "").strip()) or None


def request_id_of(headers: Mapping[str, str]) -> str:
    """The caller's own if it is fit for headers and logs, or else a new one."""
    own = headers.get("x-request-id", "")
    is_fit = 0 < len(own) <= MAX_REQUEST_ID and own.isascii() and own.isprintable()
    return own if is_fit else os.urandom(16).hex()


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    """Those of the caller's headers that the engine gets."""
    values = {name: headers.get(name, "") for name in _PASSED_ON}
    return {
        n: value for n, value in values.items() if value and value.isascii() and value.isprintable()
    }


def digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(value)).digest()
