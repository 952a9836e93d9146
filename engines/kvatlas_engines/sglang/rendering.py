"""How SGLang renders a chat."""

from collections.abc import Callable

from kvatlas_engines import chats
from kvatlas_engines.rendering import Renderer, TemplateTraits
from kvatlas_engines.requests import CHAT, MESSAGES, RESPONSES, Json
from kvatlas_engines.sglang.messages import chat_of_messages
from kvatlas_engines.sglang.responses import chat_of_responses

# /tokenize runs the chat route's own code, but these fields would change or fail that.
_NOT_FOR_TOKENIZE = (
    "add_generation_prompt",
    "add_special_tokens",
    "prompt",
    "stream",
    "stream_options",
)
_MESSAGE_FIELDS = ("tool_call_id", "name", "phase")


class SglangRenderer(Renderer):
    exactly_tokenized_routes = (CHAT,)

    def chat_of(self, route: str, body: Json, system_first: bool) -> Json:
        if route == MESSAGES:
            return chat_of_messages(body, system_first)
        return chat_of_responses(body, system_first) if route == RESPONSES else body

    def wants_system_first(self, render: Callable[[list[Json]], str | None]) -> bool:
        """Also if the template silently drops the later message."""
        later = "Mind the gap."
        return later not in (render(chats.system_twice(later)) or "")

    def template_variables(self, chat: Json, template: TemplateTraits) -> Json:
        messages = [_template_message(message, template) for message in chat["messages"]]
        last = messages[-1]
        is_bare_reply = isinstance(last["content"], str) and "reasoning_content" not in last
        if last["role"] == "assistant" and is_bare_reply:
            messages[-1] = {"role": "user", "content": last["content"]}
        choice = chat.get("tool_choice")
        tools = [] if choice == "none" else chat.get("tools") or []
        if isinstance(choice, dict):
            tools = [t for t in tools if t["function"]["name"] == choice["function"]["name"]]
        # The caller's order of fields is kept, and those that it left out follow.
        rest = "description", "name", "parameters"
        offered = [chats.template_tool(tool, (*tool["function"], *rest)) for tool in tools]
        return _switches(chat) | {
            "messages": messages,
            "tools": offered or None,
            "add_generation_prompt": True,
        }

    def tokenize_request(self, chat: Json) -> Json:
        return {name: value for name, value in chat.items() if name not in _NOT_FOR_TOKENIZE}


def _template_message(given: Json, template: TemplateTraits) -> Json:
    role, content = given["role"], given.get("content") or ""
    if not isinstance(content, str):
        texts, keeps_parts = chats.texts_of(content), template.reads_parts and role != "tool"
        content = chats.text_parts(texts) if keeps_parts else " ".join(texts)
    message = {"role": role, "content": content}
    if role == "user":
        return message
    message |= {name: given[name] for name in _MESSAGE_FIELDS if given.get(name) is not None}
    if (thought := chats.first_given(given, "reasoning_content", "reasoning")) is not None:
        message["reasoning_content"] = thought
    if (calls := given.get("tool_calls")) is not None:
        blank = {"id": None, "index": None, "type": "function"}
        message["tool_calls"] = [blank | chats.with_parsed_arguments(call) for call in calls]
    return message


def _switches(chat: Json) -> Json:
    reasoning, thinking = chat.get("reasoning") or {}, chat.get("thinking") or {}
    effort = thinking.get("effort") or reasoning.get("effort") or chat.get("reasoning_effort")
    switches: Json = {"reasoning_effort": effort} if effort else {}
    if effort or thinking or reasoning.get("enabled"):
        thinks = thinking["type"] != "disabled" if "type" in thinking else effort != "none"
        switches |= {"thinking": thinks, "enable_thinking": thinks}
    return switches | (chat.get("chat_template_kwargs") or {})
