"""The pieces that engines have in common when they turn a request into a chat."""

import json
from typing import Any

from kvatlas_engines.requests import Json

# The first system block of Claude Code begins so. It differs between requests or conversations.
ATTRIBUTION = "x-anthropic-billing-header"

_TEXT_PARTS = ("text", "input_text", "output_text")
_FUNCTION_FIELDS = ("name", "description", "parameters")
_FUNCTION_OPTIONS = ("strict", "defer_loading")  # left out unless they are set
_ANTHROPIC_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_CUSTOM_INPUT = "input"


def system_twice(later_text: str) -> list[Json]:
    """A conversation with which to try whether a template takes a later system message."""
    turns = ("system", "Be brief."), ("user", "Hi."), ("system", later_text), ("user", "Well?")
    return [{"role": role, "content": text} for role, text in turns]


def texts_of(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part if isinstance(part, str) else part["text"] for part in content or ()]


def text_parts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def chat_part(part: Json) -> Json:
    """Without `cache_control`, which callers move from turn to turn."""
    if part["type"] in _TEXT_PARTS:
        return {"type": "text", "text": part["text"]}
    return {name: value for name, value in part.items() if name != "cache_control"}


def chat_content(content: Any) -> Any:
    return content if isinstance(content, str) else [chat_part(part) for part in content]


def simplest_content(parts: list[Json]) -> str | list[Json]:
    if len(parts) == 1 and parts[0]["type"] == "text":
        return str(parts[0]["text"])
    return parts or ""


def first_given(message: Json, *names: str) -> Any:
    return next((message[name] for name in names if message.get(name) is not None), None)


def function_tool(**function: Any) -> Json:
    return {"type": "function", "function": function}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_reference(part: Json) -> Json:
    return {"type": "tool_reference", "name": part.get("tool_name") or part["name"]}


def call_of_tool_use(block: Json) -> Json:
    return tool_call(block["id"], block["name"], json.dumps(block["input"] or {}))


def call_of_custom_tool(item: Json) -> Json:
    """A custom tool takes free text, which engines wrap as a function's only argument."""
    arguments = json.dumps({_CUSTOM_INPUT: item.get("input") or ""}, ensure_ascii=False)
    return tool_call(item["call_id"], item["name"], arguments)


def custom_tool_parameters() -> Json:
    """Word for word as both engines have it, since it becomes part of the prompt."""
    text = {"type": "string", "description": "The freeform text payload for this tool."}
    return {
        "type": "object",
        "properties": {_CUSTOM_INPUT: text},
        "required": [_CUSTOM_INPUT],
        "additionalProperties": False,
    }


def anthropic_tools(body: Json, strict: bool | None) -> Json:
    """The chat's `tools` and `tool_choice`. Server tools have no schema, and are left out."""
    tools = []
    for tool in (tool for tool in body.get("tools") or () if "input_schema" in tool):
        function = {
            "name": tool["name"],
            "description": tool.get("description"),
            "parameters": tool["input_schema"],
            "strict": tool.get("strict", strict),
            "defer_loading": tool.get("defer_loading"),
        }
        tools.append(function_tool(**{n: v for n, v in function.items() if v is not None}))
    choice = body.get("tool_choice") or {"type": "auto"}
    chosen = _ANTHROPIC_CHOICES.get(choice["type"]) or function_tool(name=choice["name"])
    return {"tools": tools, "tool_choice": chosen} if tools else {}


def responses_options(body: Json, tools: list[Json]) -> Json:
    """All but the messages of the chat that a request to /v1/responses becomes."""
    chat: Json = {}
    if tools:
        choice = body.get("tool_choice") or "auto"
        if isinstance(choice, dict):
            choice = function_tool(name=choice["name"]) if "name" in choice else "auto"
        chat |= {"tools": tools, "tool_choice": choice}
    if effort := (body.get("reasoning") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    if switches := body.get("chat_template_kwargs"):
        chat["chat_template_kwargs"] = switches
    return chat


def responses_items(body: Json) -> list[Json]:
    """The request's input, with its instructions as a first item."""
    given = body["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
    instructions = body.get("instructions")
    return [{"role": "system", "content": instructions}, *items] if instructions else items


def template_tool(tool: Json, order: tuple[str, ...] = _FUNCTION_FIELDS) -> Json:
    """A tool as a template gets it, with its function's fields in this order."""
    given = tool["function"]
    function = {
        name: given.get(name)
        for name in (*order, *_FUNCTION_OPTIONS)
        if name in _FUNCTION_FIELDS or (name in _FUNCTION_OPTIONS and given.get(name) is not None)
    }
    return function_tool(**function)


def with_parsed_arguments(call: Json) -> Json:
    arguments = call["function"].get("arguments") or {}
    parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(parsed, dict):
        raise ValueError("a tool call's arguments are not an object")
    return call | {"function": call["function"] | {"arguments": parsed}}
