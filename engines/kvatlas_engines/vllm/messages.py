"""The chat that vLLM makes of a request to /v1/messages."""

from typing import Any

from kvatlas_engines import chats
from kvatlas_engines.requests import Json


def chat_of_messages(body: Json, system_first: bool) -> Json:
    """With `system_first`, every later system message is appended to the first."""
    given = body.get("system") or ""
    system = [given if isinstance(given, str) else _system_text(given)]
    messages: list[Json] = []
    for message in body["messages"]:
        role, content = message["role"], message["content"]
        if role == "system" and system_first:
            system.append(_system_text(content))
        elif role == "system":
            messages += _system_message(_system_text(content))
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _turn(role, content)
    chat = {"messages": [*_system_message("".join(system)), *messages]}
    return chat | _thinking(body) | chats.anthropic_tools(body, strict=None)


def _system_message(text: str) -> list[Json]:
    return [{"role": "system", "content": text}] if text else []


def _system_text(content: Any) -> str:
    texts = [content] if isinstance(content, str) else [b.get("text") or "" for b in content]
    return "".join(text for text in texts if not text.startswith(chats.ATTRIBUTION))


def _turn(role: str, blocks: list[Json]) -> list[Json]:
    """Each tool result becomes a message of its own, ahead of all the turn's text."""
    results: list[Json] = []
    parts, thoughts, calls = [], [], []
    for block in blocks:
        match block["type"]:
            case "thinking":
                thoughts.append(block["thinking"])
            case "redacted_thinking" | "tool_reference":
                pass
            case "tool_use":
                calls.append(chats.call_of_tool_use(block))
            case "tool_result":
                results += _result(block)
            case kind if kind != "text" or block["text"]:
                parts.append(chats.chat_part(block))
    message: Json = {"role": role, "content": chats.simplest_content(parts)}
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return [*results, message] if parts or role != "user" else results


def _result(block: Json) -> list[Json]:
    """Its text, and then its pictures and the tools that it names, each in a message."""
    content, tool = (
        block.get("content") or "",
        {"role": "tool", "tool_call_id": block["tool_use_id"]},
    )
    if isinstance(content, str):
        return [tool | {"content": content}]
    texts = [part["text"] for part in content if part["type"] == "text"]
    messages = [tool | {"content": "\n".join(texts)}]
    if images := [chats.chat_part(part) for part in content if part["type"] == "image"]:
        messages.append({"role": "user", "content": images})
    if named := [
        chats.tool_reference(part) for part in content if part["type"] == "tool_reference"
    ]:
        messages.append(tool | {"content": named})
    return messages


def _thinking(body: Json) -> Json:
    disabled = (body.get("thinking") or {}).get("type") == "disabled"
    fields = {
        "reasoning_effort": "none" if disabled else (body.get("output_config") or {}).get("effort"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }
    return {name: value for name, value in fields.items() if value}
