"""One request, once it has been read."""

import hashlib
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from kvatlas_gateway.routing.apis import APIS, CHAT, MESSAGES, TEXT, Api, Work
from kvatlas_gateway.routing.bodies import TRANSFER_FIELDS, Json, engine_options


@dataclass(frozen=True, kw_only=True)
class Call:
    path: str
    body: Json  # as the caller sent it
    pool: str
    lora: str | None = None
    tenant: str = ""
    priority: int = 0
    fairness_id: str = ""  # who it takes turns as while it is held, if not as its tenant
    salt: str | None = None  # the one that the engine gets
    session: str | None = None  # from the request's header
    holder: str | None = None  # the node with the stored response that it continues
    headers: dict[str, str] = field(default_factory=dict)  # for the engine
    large: bool = False  # work on its body would hold up the event loop
    arrived_at: float = field(default_factory=time.monotonic)

    @property
    def api(self) -> Api:
        return APIS[self.path]

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream")) and self.api.work is Work.GENERATES

    @property
    def wants_usage(self) -> bool:
        """Only a stream of completions goes without usage unless it asks."""
        asked = (self.body.get("stream_options") or {}).get("include_usage")
        return bool(asked) or self.path not in (CHAT, TEXT)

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
        """vLLM applies a request's `kv_transfer_params` to every sequence that it runs for it.

        The blocks are one prompt's and are freed by the first sequence that has read them.
        """
        sampling = self.body.get("sampling_params")
        get = (self.body | sampling if isinstance(sampling, dict) else self.body).get
        copies = [get("n"), get("best_of")]
        only_one = all(count in (None, 1) for count in copies) and not get("prompt_embeds")
        # A decode node that is given the prompt's KV computes no log probabilities for it.
        return self.is_one_sequence and only_one and self.reads_prefix_cache

    @property
    def uses_the_indexed_cache(self) -> bool:
        """SGLang's `extra_key` splits a cache unseen, and a transfer brings blocks from outside."""
        get = (self.body | engine_options(self.body)).get
        return self.reads_prefix_cache and not any(map(get, ("extra_key", *TRANSFER_FIELDS)))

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
        """vLLM caches a media item under the caller's `uuid` alone, whatever the salt."""
        if isinstance(value, list) and depth and not {dict, list}.isdisjoint(map(type, value)):
            return [self._with_own_media(each, depth - 1) for each in value]
        for name in ("content", "output") if isinstance(value, dict) else ():
            if isinstance(parts := value.get(name), list):
                value = value | {name: [self._with_own_id(part) for part in parts]}
        return value

    def _with_own_id(self, part: Any) -> Any:
        if not isinstance(part, dict) or part.get("uuid") is None:
            return part
        return part | {"uuid": digest([self.salt, part["uuid"]])[:16].hex()}


def digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(value)).digest()
