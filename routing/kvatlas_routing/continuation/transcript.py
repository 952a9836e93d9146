"""What a stream's caller has been sent, and the edits that join several nodes' chunks."""

import re
from array import array
from enum import Enum, auto
from typing import Annotated, Any

import msgspec
from msgspec import Raw, Struct

from kvatlas_engines.requests import CHAT, Json
from kvatlas_routing.errors import ApiError
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.sse import Meaning, SseEvent
from kvatlas_routing.usage import read_usage

_Ids = list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]
_NULL = Raw(b"null")
# It cannot match inside a JSON string, where the quote would have a backslash before it.
_ID_LIST = re.compile(rb'token_ids": ?\[[0-9, ]*\]')
_NO_IDS = b'token_ids":null'
_DATA = b"data:"


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(Struct):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    token_ids: _Ids | None = None
    prompt_token_ids: Raw = _NULL


class _Chunk(Struct):
    choices: list[_Choice]
    prompt_token_ids: Raw = _NULL  # it is long, and read only after a failure


_CHUNK = msgspec.json.Decoder(_Chunk)


class Seam(Enum):
    """How far the present node's stream is known to fit what was sent before it."""

    NONE = auto()  # it is the first node
    UNCHECKED = auto()  # -> SAME_PROMPT once the engine shows the ids that it was given
    SAME_PROMPT = auto()  # -> JOINED once its first text is of the right kind
    JOINED = auto()


class Transcript:
    """Of one request, across all the nodes that work on it."""

    def __init__(self, request: ApiRequest) -> None:
        body = request.body
        self._is_chat, self._hides_ids = request.path == CHAT, not body.get("return_token_ids")
        self.shows_tokens = bool(body.get("logprobs")) or not self._hides_ids
        self.is_exact = True  # false once something was sent that no other node could go on from
        self.is_finished = False  # the caller has a finish reason
        self.output_ids = array("I")
        self.tokens_with_text = 0  # up to the last chunk that had any
        self._prompt_ids = _NULL
        self._first_chunk = b""
        self._texts: list[str] = []  # since the reply last went from reasoning to content
        self.is_reasoning = False
        self._reasoning_tokens = 0
        self._seam = Seam.NONE
        # As of the last cut.
        self._expected_prompt: list[int] = []
        self._kept_tokens = self._kept_reasoning_tokens = 0

    @property
    def prompt_ids(self) -> list[int]:
        """Empty if the engine has not shown them."""
        return _ids(self._prompt_ids)

    @property
    def latest_text(self) -> str:
        return "".join(self._texts)

    @property
    def has_reasoned(self) -> bool:
        return self._reasoning_tokens > 0

    @property
    def is_continued(self) -> bool:
        return self._seam is not Seam.NONE

    def skim(self, events: bytes) -> bytes:
        """Follow whole events of the first node that only carry content."""
        for text in events.split(b"\n\n"):
            if text.startswith(_DATA):
                self._follow(text[len(_DATA) :])
        return _ID_LIST.sub(_NO_IDS, events) if self._hides_ids else events

    def edit(self, event: SseEvent) -> SseEvent:
        """Follow one event. Raises ApiError for one that the caller must not get."""
        if event.meaning not in (Meaning.CONTENT, Meaning.USAGE):
            return event
        opens = self._seam is Seam.UNCHECKED
        self._follow(event.data)
        data = _ID_LIST.sub(_NO_IDS, event.data) if self._hides_ids else event.data
        if not self.is_continued:
            return event._replace(text=b"data:%b\n\n" % data, data=data)
        chunk = msgspec.json.decode(data, type=Json)
        if opens:
            _remove_opening(chunk)
        if isinstance(usage := chunk.get("usage"), dict):
            self._add_kept_tokens(usage)
        return self._event(event.meaning, chunk)

    def cut(self, tokens: int, unsent_text: str) -> SseEvent | None:
        """Expect another node to go on after `tokens`. Returns an event for the unsent text."""
        del self.output_ids[tokens:]
        self._seam, self._expected_prompt = Seam.UNCHECKED, [*self.prompt_ids, *self.output_ids]
        self.tokens_with_text = self._kept_tokens = tokens
        self._reasoning_tokens = self._kept_reasoning_tokens = min(self._reasoning_tokens, tokens)
        if not unsent_text:
            return None
        self._texts.append(unsent_text)
        said = {"delta": {"content": unsent_text}} if self._is_chat else {"text": unsent_text}
        choice = {"index": 0, "logprobs": None, "finish_reason": None} | said
        return self._event(Meaning.CONTENT, {"choices": [choice]})

    def usage_event(self) -> SseEvent:
        """For a reply whose engine died between its finish reason and its counts."""
        prompt, output = len(self.prompt_ids), len(self.output_ids)
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        chunk = {"choices": [], "usage": usage | {"total_tokens": prompt + output}}
        return self._event(Meaning.USAGE, chunk)

    def _follow(self, data: bytes) -> None:
        try:
            chunk = _CHUNK.decode(data)
        except ValueError:
            if self.is_continued:
                raise self._misfit("sent a chunk that cannot be read") from None
            self.is_exact = False
            return
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if choice.finish_reason == "abort" and self.is_exact:
            raise ApiError(502, "The engine aborted the reply, as it does when it is stopped.")
        prompt_ids = chunk.prompt_token_ids if self._is_chat else choice.prompt_token_ids
        if self._seam is Seam.UNCHECKED:
            if _ids(prompt_ids) != self._expected_prompt:
                raise self._misfit("ignored the reply's tokens so far")
            self._seam = Seam.SAME_PROMPT
        elif not self._first_chunk:
            self._first_chunk, self._prompt_ids = _ID_LIST.sub(_NO_IDS, data), prompt_ids.copy()
        self._follow_choice(choice)

    def _follow_choice(self, choice: _Choice) -> None:
        delta, ids = choice.delta or _Delta(choice.text), choice.token_ids
        reasoning = delta.reasoning or delta.reasoning_content
        if self._seam is Seam.SAME_PROMPT and (reasoning or delta.content):
            # The new engine's parser starts afresh. The tag that ends reasoning has no text.
            may_have_ended = self.is_reasoning and len(self.output_ids) > self._kept_tokens
            if self._texts and bool(reasoning) != self.is_reasoning and not may_have_ended:
                raise self._misfit("does not tell reasoning from content as the first one did")
            self._seam = Seam.JOINED
        self.output_ids.extend(ids or ())
        for text, is_reasoning in ((reasoning, True), (delta.content, False)):
            if text:
                if is_reasoning != self.is_reasoning:
                    self._texts, self.is_reasoning = [], is_reasoning
                self._texts.append(text)
                self.tokens_with_text = len(self.output_ids)
                self.is_exact = self.is_exact and ids is not None
        self._reasoning_tokens += len(ids or ()) if reasoning else 0
        self.is_exact = self.is_exact and not delta.tool_calls
        self.is_finished = self.is_finished or bool(choice.finish_reason)

    def _add_kept_tokens(self, usage: Json) -> None:
        """To the new engine they were part of the prompt."""
        kept = self._kept_tokens
        usage["prompt_tokens"] = prompt_tokens = len(self._expected_prompt) - kept
        usage["completion_tokens"] = (usage.get("completion_tokens") or 0) + kept
        for name, count in (details := usage.get("prompt_tokens_details") or {}).items():
            details[name] = min(count, prompt_tokens) if isinstance(count, int) else count
        if details := usage.get("completion_tokens_details"):
            reasoned = details.get("reasoning_tokens") or 0
            details["reasoning_tokens"] = reasoned + self._kept_reasoning_tokens

    def _event(self, meaning: Meaning, chunk: Json) -> SseEvent:
        """Under the first node's id, by which clients know the chunks of one reply."""
        first = msgspec.json.decode(self._first_chunk, type=Json)
        names = {
            name: first[name] for name in ("id", "object", "created", "model") if name in first
        }
        data = msgspec.json.encode(names | chunk | names)
        usage = read_usage(data) if chunk.get("usage") else None
        return SseEvent(meaning, b"data: %b\n\n" % data, data, usage)

    def _misfit(self, cause: str) -> ApiError:
        self.is_exact = False
        error = ApiError(502, f"The reply's engine failed, and the next one {cause}.")
        error.blameless = True
        return error


def _ids(raw: Raw) -> list[int]:
    try:
        return msgspec.json.decode(raw, type=_Ids)
    except ValueError:
        return []


def _remove_opening(chunk: Json) -> None:
    """The caller has the role and the prompt's ids from the first node."""
    chunk.pop("prompt_token_ids", None)
    for choice in chunk["choices"]:
        choice.pop("prompt_token_ids", None)
        (choice.get("delta") or {}).pop("role", None)
