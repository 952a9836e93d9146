"""The chat that SGLang makes of a request to /v1/messages."""

from itertools import groupby, takewhile
from typing import Any

from kvatlas_engines import chats
from kvatlas_engines.requests import Json


def chat_of_messages(body: Json, system_first: bool) -> Json:
    """With `system_first`, a later system message becomes a note on the message before it."""
    given, turns = body.get("system") or "", _without_cleared(body["messages"])
    if isinstance(given, str):
        system = [given] if given.strip() else []
    else:
        system = [block["text"] for block in given if block.get("text")]
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns)) if system_first else []
    system += filter(None, (_system_text(turn["content"]) for turn in leading))
    messages: list[Json] = [{"role": "system", "content": "\n".join(system)}] if system else []
    for turn in turns[len(leading) :]:
        role, content = turn["role"], turn["content"]
        if role == "system" and system_first:
            _add_note(messages, _system_text(content))
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _turn(role, content)
    return {"messages": messages} | _thinking(body) | chats.anthropic_tools(body, strict=False)


def _without_cleared(turns: list[Json]) -> list[Json]:
    """A system message may ask to be dropped once the user has spoken again."""
    last_user = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
    return [
        turn
        for at, turn in enumerate(turns)
        if turn.get("clear_at") != "next_user_message" or at > last_user
    ]


def _system_text(content: Any) -> str:
    texts = [content] if isinstance(content, str) else [b.get("text") or "" for b in content]
    return "\n".join(filter(None, map(str.strip, texts)))


def _add_note(messages: list[Json], text: str) -> None:
    if not text:
        return
    note = f"<system>{text}</system>"
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": note})
    elif isinstance(content := messages[-1]["content"], str):
        messages[-1]["content"] = f"{content}\n\n{note}" if content else note
    else:
        content.append({"type": "text", "text": note})


def _turn(role: str, blocks: list[Json]) -> list[Json]:
    """Each tool result becomes a message of its own, and the turn's text keeps its place."""
    messages: list[Json] = []
    parts: list[Json] = []
    thoughts, calls = [], []
    for block in blocks:
        match block["type"]:
            case "thinking" | "redacted_thinking":
                thoughts.append(block.get("thinking"))
            case "tool_use":
                calls.append(chats.call_of_tool_use(block))
            case "tool_result":
                if parts:
                    messages.append({"role": role, "content": chats.simplest_content(parts)})
                    parts = []
                tool = {"role": "tool", "tool_call_id": block["tool_use_id"]}
                messages += [tool | {"content": each} for each in _result(block.get("content"))]
            case _:
                parts.append(chats.chat_part(block))
    message: Json = {"role": role, "content": chats.simplest_content(parts)}
    if any(thoughts):
        message["reasoning_content"] = "\n".join(filter(None, thoughts))
    if calls:
        message["tool_calls"] = calls
    return [*messages, message] if parts or role != "user" else messages


def _result(content: Any) -> list[Any]:
    """The content of each tool message. The tools that a result names get one of their own."""
    if not isinstance(content, list):
        return [content or ""]
    parts = [
        chats.tool_reference(part) if part["type"] == "tool_reference" else chats.chat_part(part)
        for part in content
        if part["type"] != "text" or part["text"]
    ]
    runs = groupby(parts, key=lambda part: part["type"] == "tool_reference")
    return [chats.simplest_content(list(run)) for _, run in runs] or [""]


def _thinking(body: Json) -> Json:
    effort = (body.get("output_config") or {}).get("effort")
    switches: Json = {"reasoning_effort": effort.replace("xhigh", "max")} if effort else {}
    if mode := (body.get("thinking") or {}).get("type"):
        switches |= dict.fromkeys(("thinking", "enable_thinking"), mode != "disabled")
    return {"chat_template_kwargs": switches} if switches else {}
