"""The chat that SGLang makes of a request to /v1/responses."""

import json
from typing import Any

from kvatlas_engines import chats
from kvatlas_engines.requests import Json

# SGLang's own words, which become part of the prompt.
_DEVELOPER_LABEL = "Developer instructions:"
_GRAMMAR_NOTE = "The payload must conform to this {syntax} grammar:\n{definition}"
_PACKED_REASONING = "sglang-reasoning-"


def chat_of_responses(body: Json, system_first: bool) -> Json:
    """With `system_first`, the instructions and all developer messages become one message."""
    messages: list[Json] = []
    for message in filter(None, map(_message, chats.responses_items(body))):
        if messages and _is_same_turn(messages[-1], message):
            _join(messages[-1], message)
        else:
            messages.append(message)
    if system_first:
        system = [m["content"] for m in messages if m["role"] == "system"]
        messages = [m for m in messages if m["role"] != "system"]
        if texts := [text for content in system for text in chats.texts_of(content)]:
            messages.insert(0, {"role": "system", "content": "\n\n".join(texts)})
    # Namespaces, and tools that the engine runs itself, are left out.
    tools = [_function(t) for t in body.get("tools") or () if t["type"] in ("function", "custom")]
    return {"messages": messages} | chats.responses_options(body, tools)


def _message(item: Json) -> Json | None:
    match item.get("type") or "message":
        case "function_call":
            call = chats.tool_call(item["call_id"], item["name"], _arguments(item["arguments"]))
            return {"role": "assistant", "tool_calls": [call]}
        case "custom_tool_call":
            return {"role": "assistant", "tool_calls": [chats.call_of_custom_tool(item)]}
        case "function_call_output" | "custom_tool_call_output":
            content = chats.chat_content(item["output"])
            if isinstance(content, list) and all(part["type"] == "text" for part in content):
                content = "".join(chats.texts_of(content))
            return {"role": "tool", "tool_call_id": item["call_id"], "content": content}
        case "reasoning":
            return _reasoning(item)
        case "message":
            role, content = item["role"], chats.chat_content(item["content"])
            if role == "developer":
                role, content = "system", _labelled(content)
            phase = {"phase": item["phase"]} if item.get("phase") else {}
            return {"role": role, "content": content} | phase
    raise ValueError("an input item of a kind that only the engine can render")


def _arguments(text: str) -> str:
    try:
        return text if isinstance(json.loads(text), dict) else "{}"
    except ValueError:
        return "{}"


def _reasoning(item: Json) -> Json | None:
    for name in ("summary", "content"):
        if texts := [part["text"] for part in item.get(name) or () if part.get("text")]:
            return {"role": "assistant", "reasoning_content": "\n".join(texts)}
    if (item.get("encrypted_content") or "").startswith(_PACKED_REASONING):
        raise ValueError("reasoning that only the engine can unpack")
    return None


def _labelled(content: Any) -> Any:
    if isinstance(content, str):
        return f"{_DEVELOPER_LABEL}\n{content}"
    first, *rest = content
    return [first | {"text": _labelled(first["text"])}, *rest]


def _is_same_turn(turn: Json, message: Json) -> bool:
    """An assistant's reasoning, text and calls make one turn, unless its phase changes."""
    if not turn["role"] == message["role"] == "assistant":
        return False
    only_reasoned = turn.keys() == {"role", "reasoning_content"}
    calls_after_comment = turn.get("phase") == "commentary" and "tool_calls" in message
    return turn.get("phase") == message.get("phase") or only_reasoned or calls_after_comment


def _join(turn: Json, message: Json) -> None:
    for name, more in message.items():
        earlier = turn.get(name)
        if not earlier or name in ("role", "phase"):
            turn[name] = more
        elif isinstance(earlier, str) and isinstance(more, str):
            turn[name] = ("\n\n" if name == "content" else "\n").join(filter(None, (earlier, more)))
        elif more:
            turn[name] = _as_list(earlier)
            turn[name].extend(_as_list(more))


def _as_list(value: str | list[Json]) -> list[Json]:
    return chats.text_parts([value]) if isinstance(value, str) else value


def _function(tool: Json) -> Json:
    description, parameters = tool.get("description"), tool.get("parameters")
    if tool["type"] == "custom":
        parameters, form = chats.custom_tool_parameters(), tool.get("format") or {}
        if form.get("type") == "grammar":
            syntax, definition = form.get("syntax") or "lark", form.get("definition") or ""
            note = _GRAMMAR_NOTE.format(syntax=syntax, definition=definition)
            description = f"{description}\n\n{note}" if description else note
    return chats.function_tool(
        name=tool["name"],
        description=description,
        parameters=parameters,
        strict=bool(tool.get("strict")),
    )
