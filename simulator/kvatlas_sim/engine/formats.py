"""Each API format: how its requests become completion requests, and how it responds."""

from typing import Any, Protocol

import msgspec

from kvatlas_sim.engine.completions import Completion, Json, RefusedError

_TEXT_BLOCK = {"type": "text", "text": ""}
_OUTPUT_TEXT: Json = {"type": "output_text", "text": "", "annotations": []}


class ApiFormat(Protocol):
    chat: bool

    def read(self, body: Json) -> Json:
        """The body of the equivalent completion request."""

    def whole(self, completion: Completion, cached_tokens: int) -> Json: ...

    def prelude(self, completion: Completion) -> bytes:
        """What a stream carries before the prefill."""

    def events(self, completion: Completion, position: int, cached_tokens: int) -> bytes:
        """What it carries when the reply's token at `position` is generated."""


class Completions:
    def __init__(self, chat: bool) -> None:
        self.chat = chat

    def read(self, body: Json) -> Json:
        return body

    def whole(self, completion: Completion, cached_tokens: int) -> Json:
        return completion.whole(cached_tokens)

    def prelude(self, completion: Completion) -> bytes:
        return b""

    def events(self, completion: Completion, position: int, cached_tokens: int) -> bytes:
        return _untyped(completion.chunks(position, cached_tokens), completion.ends_at(position))


class Generate:
    """SGLang's own route."""

    chat = False

    def read(self, body: Json) -> Json:
        sampling = body.get("sampling_params") or {}
        return body | {
            "model": None,
            "prompt": body.get("input_ids") or body.get("text"),
            "max_tokens": sampling.get("max_new_tokens"),
            "temperature": sampling.get("temperature"),
        }

    def whole(self, completion: Completion, cached_tokens: int) -> Json:
        return self._so_far(completion, len(completion.reply), cached_tokens)

    def prelude(self, completion: Completion) -> bytes:
        return b""

    def events(self, completion: Completion, position: int, cached_tokens: int) -> bytes:
        chunk = self._so_far(completion, position + 1, cached_tokens)
        return _untyped([chunk], completion.ends_at(position))

    def _so_far(self, completion: Completion, length: int, cached_tokens: int) -> Json:
        counts = {
            "prompt_tokens": len(completion.prompt),
            "completion_tokens": length,
            "cached_tokens": cached_tokens,
        }
        return {"text": "".join(completion.pieces[:length]), "meta_info": counts}


class Messages:
    """Anthropic's. Replies are always text."""

    chat = True

    def read(self, body: Json) -> Json:
        messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        for message in body["messages"]:
            messages += self._turns(message["role"], message["content"])
        tools = [
            _function(t["name"], description=t.get("description"), parameters=t["input_schema"])
            for t in body.get("tools") or ()
        ]
        choice = "none" if (body.get("tool_choice") or {}).get("type") == "none" else None
        return body | {"messages": messages, "tools": tools, "tool_choice": choice}

    def whole(self, completion: Completion, cached_tokens: int) -> Json:
        return {
            "id": f"msg_{completion.id}",
            "type": "message",
            "role": "assistant",
            "model": completion.request.model,
            "content": [{"type": "text", "text": "".join(completion.pieces)}],
            "stop_reason": "max_tokens" if completion.finish_reason == "length" else "end_turn",
            "usage": {
                "input_tokens": len(completion.prompt) - cached_tokens,
                "cache_read_input_tokens": cached_tokens,
                "output_tokens": len(completion.reply),
            },
        }

    def prelude(self, completion: Completion) -> bytes:
        return b""

    def events(self, completion: Completion, position: int, cached_tokens: int) -> bytes:
        whole, events = self.whole(completion, cached_tokens), b""
        if position == 0:
            usage = {"input_tokens": len(completion.prompt), "output_tokens": 0}
            empty: Json = whole | {"content": [], "stop_reason": None, "usage": usage}
            events += _typed("message_start", message=empty)
            events += _typed("content_block_start", index=0, content_block=_TEXT_BLOCK)
        delta = {"type": "text_delta", "text": completion.pieces[position]}
        events += _typed("content_block_delta", index=0, delta=delta)
        if completion.ends_at(position):
            reason = {"stop_reason": whole["stop_reason"]}
            events += _typed("content_block_stop", index=0)
            events += _typed("message_delta", delta=reason, usage=whole["usage"])
            events += _typed("message_stop")
        return events

    def _turns(self, role: str, content: str | list[Json]) -> list[Json]:
        if isinstance(content, str):
            return [{"role": role, "content": content}]
        turns: list[Json] = []
        turn: Json = {"role": role, "content": [], "tool_calls": []}
        for block in content:
            if block["type"] == "tool_result":
                turns.append({"role": "tool", "content": block.get("content")})
            elif block["type"] == "tool_use":
                arguments = msgspec.json.encode(block["input"]).decode()
                turn["tool_calls"].append(_function(block["name"], arguments=arguments))
            elif block["type"] == "thinking":
                turn["reasoning"] = block["thinking"]
            else:
                turn["content"].append(block)
        return [*turns, turn] if turn["content"] or role != "user" else turns


class Responses:
    """OpenAI's. Input items other than messages are shown as their JSON. Replies are text."""

    chat = True

    def __init__(self) -> None:
        # By response id: the conversation so far, and the response.
        self.stored: dict[str, tuple[list[Any], Json]] = {}

    def read(self, body: Json) -> Json:
        items = body["input"]
        messages = [
            item
            if "role" in item
            else {"role": "user", "content": msgspec.json.encode(item).decode()}
            for item in ([{"role": "user", "content": items}] if isinstance(items, str) else items)
        ]
        if earlier := body.get("previous_response_id"):
            messages = self.find(earlier)[0] + messages
        if body.get("instructions"):
            messages = [{"role": "system", "content": body["instructions"]}, *messages]
        tools = [
            _function(
                t["name"], description=t.get("description"), parameters=t.get("parameters", {})
            )
            for t in body.get("tools") or ()
            if "name" in t
        ]
        choice = "none" if body.get("tool_choice") == "none" else None
        limit = body.get("max_output_tokens")
        return body | {
            "messages": messages,
            "tools": tools,
            "tool_choice": choice,
            "max_tokens": limit,
        }

    def find(self, response_id: str) -> tuple[list[Any], Json]:
        if response_id not in self.stored:
            raise RefusedError(f"Response with id '{response_id}' not found.", 404)
        return self.stored[response_id]

    def whole(self, completion: Completion, cached_tokens: int) -> Json:
        request, text = completion.request, "".join(completion.pieces)
        usage = {
            "input_tokens": len(completion.prompt),
            "input_tokens_details": {"cached_tokens": cached_tokens},
            "output_tokens": len(completion.reply),
        }
        output = self._item(completion, [_OUTPUT_TEXT | {"text": text}])
        response: Json = self._begun(completion) | {
            "status": "completed",
            "output": [output],
            "usage": usage,
        }
        if request.store:
            said = [m for m in msgspec.to_builtins(request.messages) if m["role"] != "system"]
            self.stored[response["id"]] = [*said, {"role": "assistant", "content": text}], response
        return response

    def prelude(self, completion: Completion) -> bytes:
        return _typed("response.created", response=self._begun(completion))

    def events(self, completion: Completion, position: int, cached_tokens: int) -> bytes:
        place, events = {"output_index": 0, "content_index": 0, "item_id": completion.id}, b""
        if position == 0:
            events += _typed("response.output_item.added", item=self._item(completion, []), **place)
            events += _typed("response.content_part.added", part=_OUTPUT_TEXT, **place)
        events += _typed("response.output_text.delta", delta=completion.pieces[position], **place)
        if completion.ends_at(position):
            events += _typed("response.completed", response=self.whole(completion, cached_tokens))
        return events

    def _begun(self, completion: Completion) -> Json:
        return {
            "id": completion.request.request_id or f"resp_{completion.id}",
            "object": "response",
            "model": completion.request.model,
            "status": "in_progress",
            "output": [],
            "usage": None,
        }

    def _item(self, completion: Completion, content: list[Json]) -> Json:
        return {"id": completion.id, "type": "message", "role": "assistant", "content": content}


def _function(name: str, **fields: object) -> Json:
    return {"function": {"name": name, **fields}}


def _untyped(chunks: list[Json], last: bool) -> bytes:
    events = b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
    return events + b"data: [DONE]\n\n" if last else events


def _typed(kind: str, **fields: object) -> bytes:
    data = msgspec.json.encode({"type": kind} | fields)
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)
