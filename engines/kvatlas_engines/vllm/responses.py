"""The chat that vLLM makes of a request to /v1/responses."""

from collections.abc import Iterator

from kvatlas_engines import chats
from kvatlas_engines.requests import Json


def chat_of_responses(body: Json) -> Json:
    messages: list[Json] = []
    for message in map(_message, chats.responses_items(body)):
        if not (messages and _join(messages[-1], message)):
            messages.append(message)
    tools = [function for tool in body.get("tools") or () for function in _functions(tool)]
    return {"messages": messages} | chats.responses_options(body, tools)


def _message(item: Json) -> Json:
    match item.get("type") or "message":
        case "function_call":
            name = _flat_name(item.get("namespace"), item["name"])
            call = chats.tool_call(item["call_id"], name, item["arguments"])
            return {"role": "assistant", "tool_calls": [call]}
        case "custom_tool_call":
            return {"role": "assistant", "tool_calls": [chats.call_of_custom_tool(item)]}
        case "function_call_output" | "custom_tool_call_output":
            content = chats.chat_content(item["output"])
            return {"role": "tool", "tool_call_id": item["call_id"], "content": content}
        case "reasoning":
            thoughts = item.get("content") or item.get("summary")
            return {
                "role": "assistant",
                "reasoning_content": thoughts[0]["text"] if thoughts else "",
            }
        case "message":
            role, content = item["role"], chats.chat_content(item["content"])
            if role == "assistant" and not isinstance(content, str):
                content = content[0]["text"]
            return {"role": role, "content": content}
    raise ValueError("an input item of a kind that only the engine can render")


def _join(turn: Json, message: Json) -> bool:
    """An assistant's reasoning, text and calls are items of their own, but make one turn."""
    if not turn["role"] == message["role"] == "assistant":
        return False
    (name,) = message.keys() - {"role"}
    if name == "tool_calls":
        turn.setdefault(name, []).extend(message[name])
    elif name in turn:
        return False
    else:
        turn[name] = message[name]
    return True


def _functions(tool: Json, namespace: str | None = None) -> Iterator[Json]:
    """Templates know only functions. Tools that the engine runs itself are left out."""
    match tool["type"]:
        case "namespace":
            for member in (each for each in tool["tools"] if each["type"] == "function"):
                yield from _functions(member, tool["name"])
        case "custom":
            parameters = chats.custom_tool_parameters()
            yield chats.function_tool(
                name=tool["name"], description=tool.get("description"), parameters=parameters
            )
        case "function":
            yield chats.function_tool(
                name=_flat_name(namespace, tool["name"]),
                description=tool.get("description"),
                parameters=tool.get("parameters"),
                **{n: tool[n] for n in ("strict", "defer_loading") if tool.get(n) is not None},
            )


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
