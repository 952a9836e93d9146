"""Completion requests, the toy model's answers to them, and both in OpenAI's shapes."""

import random
import time
import uuid
from typing import Annotated, Any

import msgspec

from kvatlas_sim.engine import language
from kvatlas_sim.engine.language import ChatMessage, Function, Tool

Json = dict[str, Any]
Token = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Positive = Annotated[int, msgspec.Meta(ge=1)]

_KINDS = {404: "NotFoundError", 429: "TooManyRequestsError", 500: "InternalServerError"}


class RefusedError(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        self.status = status
        kind = _KINDS.get(status, "BadRequestError")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False


class CompletionRequest(msgspec.Struct):
    """The body of /tokenize or of either completion route. Other fields are ignored."""

    model: str | None = None
    prompt: str | list[Token] | None = None
    messages: list[ChatMessage] | None = None
    tools: list[Tool] | None = None
    tool_choice: str | Tool | None = None
    add_generation_prompt: bool = True
    cache_salt: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    ignore_eos: bool = False
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    seed: int | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = False
    request_id: str | None = None  # This field and the next belong to the Responses API.
    store: bool | None = True
    kv_transfer_params: Json | None = None

    # Only SGLang reads these.
    input_ids: list[Token] | None = None
    lora_path: str | None = None
    routed_dp_rank: int | None = None
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    bootstrap_room: int | None = None
    disagg_prefill_dp_rank: int | None = None

    def tokens(self, chat: bool) -> list[int]:
        if chat and self.messages:
            return language.apply_template(self.messages, self.tools, self.add_generation_prompt)
        if chat or self.prompt is None:
            missing = "messages" if chat else "prompt"
            raise RefusedError(f"The field `{missing}` is required.", param=missing)
        return language.tokenize(self.prompt) if isinstance(self.prompt, str) else self.prompt

    def forced_function(self) -> Function | None:
        offered = [tool.function for tool in self.tools or []]
        if isinstance(self.tool_choice, Tool):
            offered = [each for each in offered if each.name == self.tool_choice.function.name]
        elif self.tool_choice != "required":
            return None
        if not offered:
            raise RefusedError("`tool_choice` matches none of `tools`.", param="tool_choice")
        return offered[0]


class Completion:
    """An answer, made up at once and handed out whole or token by token."""

    def __init__(
        self,
        request: CompletionRequest,
        prompt: list[int],
        chat: bool,
        usual_length: int,
        longest: int,
    ) -> None:
        self.request = request
        self._chat = chat
        self.prompt = prompt
        limit = self._limit(longest)
        # Greedy decoding depends on the model and the prompt alone, and goes on with a reply that
        # the prompt ends in.
        said = language.count_said(prompt)
        said = said if request.ignore_eos or said < usual_length else 0
        seed, asked = (
            "greedy" if request.temperature == 0 else request.seed,
            prompt[: -said or None],
        )
        chance = random.Random(None if seed is None else f"{seed} {request.model} {asked}")

        self._function = request.forced_function() if chat else None
        if self._function:
            text = self._function.name + language.make_arguments(self._function, chance)
        else:
            text = language.say(
                limit + 1 if request.ignore_eos else usual_length - said, chance, said
            )
        pieces = language.split(text)
        self.pieces = pieces[:limit]
        self.reply = language.tokenize(text)[:limit]
        ending = "tool_calls" if self._function else "stop"
        self.finish_reason = "length" if len(pieces) > limit else ending
        if self._function:  # Its name takes tokens too, but is sent whole.
            name_length = min(len(language.split(self._function.name)), limit)
            self.pieces[:name_length] = [""] * name_length
        self.id = uuid.uuid4().hex
        self._created = int(time.time())

    def _limit(self, longest: int) -> int:
        if not self.prompt:
            raise RefusedError("The decoder prompt cannot be empty.")
        asked = self.request.max_completion_tokens or self.request.max_tokens
        total = len(self.prompt) + (asked or 1)
        if total > longest:
            message = f"This model's maximum context length is {longest} tokens, not {total}."
            raise RefusedError(message, param="input_tokens")
        return asked or longest - len(self.prompt)

    def whole(self, cached_tokens: int) -> Json:
        choice = self._choice("message", slice(None), self.finish_reason)
        body = self._envelope("chat.completion", [choice]) | self._usage(cached_tokens)
        if self.request.return_token_ids:
            (body if self._chat else choice)["prompt_token_ids"] = self.prompt
        return body

    def ends_at(self, position: int) -> bool:
        return position == len(self.reply) - 1

    def chunks(self, position: int, cached_tokens: int) -> list[Json]:
        """What a stream carries when the reply's token at `position` is generated."""
        last = self.ends_at(position)
        finish_reason = self.finish_reason if last else None
        choices = [self._choice("delta", slice(position, position + 1), finish_reason)]
        if self._chat and position == 0:
            opening = {"role": "assistant", "content": ""}
            choices.insert(0, {"index": 0, "delta": opening, "finish_reason": None})
        chunks = [self._envelope("chat.completion.chunk", [choice]) for choice in choices]
        if self.request.return_token_ids and position == 0:
            (chunks[0] if self._chat else choices[0])["prompt_token_ids"] = self.prompt
        options = self.request.stream_options
        if last and options and options.include_usage:
            chunks.append(self._envelope("chat.completion.chunk", []) | self._usage(cached_tokens))
        return chunks

    def _choice(self, field: str, span: slice, finish_reason: str | None) -> Json:
        text = "".join(self.pieces[span])
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": finish_reason}
        if self.request.return_token_ids:
            choice["token_ids"] = self.reply[span]
        if not self._chat:
            return choice | {"text": text}
        said: Json = {"role": "assistant"} if field == "message" else {}
        if self._function is None:
            return choice | {field: said | {"content": text}}
        call: Json = {"function": {"arguments": text}}
        if not span.start:
            call |= {"id": f"chatcmpl-tool-{self.id}", "type": "function"}
            call["function"]["name"] = self._function.name
        if field == "delta":
            call["index"] = 0
        return choice | {field: said | {"content": None, "tool_calls": [call]}}

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": f"chatcmpl-{self.id}" if self._chat else f"cmpl-{self.id}",
            "object": chat_object if self._chat else "text_completion",
            "created": self._created,
            "model": self.request.model,
            "choices": choices,
        }

    def _usage(self, cached_tokens: int) -> Json:
        usage = {
            "prompt_tokens": len(self.prompt),
            "total_tokens": len(self.prompt) + len(self.reply),
            "completion_tokens": len(self.reply),
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        return {"usage": usage}
