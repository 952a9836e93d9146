"""How vLLM renders a chat, and the routes that tell its tokens."""

from collections.abc import Callable

from kvatlas_engines import chats
from kvatlas_engines.rendering import Rendered, Renderer, TemplateTraits
from kvatlas_engines.requests import MESSAGES, RESPONSES, Json
from kvatlas_engines.vllm.messages import chat_of_messages
from kvatlas_engines.vllm.responses import chat_of_responses

# The fields that /tokenize shares with the chat route.
_TOKENIZE_FIELDS = (
    "messages",
    "tools",
    "add_generation_prompt",
    "add_special_tokens",
    "continue_final_message",
    "chat_template",
    "documents",
    "reasoning_effort",
    "response_format",
    "media_io_kwargs",
    "mm_processor_kwargs",
)


class VllmRenderer(Renderer):
    def chat_of(self, route: str, body: Json, system_first: bool) -> Json:
        if route == MESSAGES:
            return chat_of_messages(body, system_first)
        return chat_of_responses(body) if route == RESPONSES else body

    def wants_system_first(self, render: Callable[[list[Json]], str | None]) -> bool:
        return render(chats.system_twice("Be kind.")) is None

    def template_variables(self, chat: Json, template: TemplateTraits) -> Json:
        messages = [_template_message(message, template) for message in chat["messages"]]
        if not template.knows_developers and any(m["role"] == "developer" for m in messages):
            messages = _with_one_system_message(messages)
        tools = chat.get("tools")
        return _switches(chat) | {
            "messages": messages,
            "tools": tools and [chats.template_tool(tool) for tool in tools],
            "add_generation_prompt": chat.get("add_generation_prompt", True),
        }

    def adds_special_tokens(self, body: Json, default: bool) -> bool:
        return bool(body.get("add_special_tokens", default))

    def tokenize_request(self, chat: Json) -> Json:
        request = {name: chat[name] for name in _TOKENIZE_FIELDS if name in chat}
        request["messages"] = [_with_reasoning_renamed(message) for message in chat["messages"]]
        if switches := _switches(chat):
            request["chat_template_kwargs"] = switches
        return request

    def render_request(self, route: str, body: Json) -> tuple[str, Json] | None:
        """These routes need --enable-scale-out."""
        return f"{route}/render", body | {"mm_payload": "none"}

    def read_rendered(self, reply: Json) -> Rendered:
        features = reply.get("features") or {}
        media = [
            (int(place["offset"]), str(media_id))
            for kind, ids in features.get("mm_hashes", {}).items()
            for media_id, place in zip(ids, features["mm_placeholders"][kind], strict=True)
        ]
        return Rendered(reply["token_ids"], sorted(media))


def _switches(chat: Json) -> Json:
    """The chat route hands these to the template, which /tokenize does only if told to."""
    given: Json = chat.get("chat_template_kwargs") or {}
    implied = {n: chat[n] for n in ("documents", "reasoning_effort") if chat.get(n) is not None}
    if "reasoning_effort" in implied and "enable_thinking" not in given:
        implied["enable_thinking"] = implied["reasoning_effort"] != "none"
    return given | implied


def _with_reasoning_renamed(message: Json) -> Json:
    """As the chat route does, and /tokenize does not."""
    if message.get("reasoning_content") is None or message.get("reasoning") is not None:
        return message
    return message | {"reasoning": message["reasoning_content"]}


def _template_message(given: Json, template: TemplateTraits) -> Json:
    role, texts = given["role"], chats.texts_of(given.get("content"))
    if role == "system":
        texts = [text for text in texts if not text.startswith(chats.ATTRIBUTION)]
    message: Json = {"role": role}
    if template.reads_parts:
        message["content"] = "\n".join(texts) if role == "tool" else chats.text_parts(texts)
    else:
        message["content"] = "\n".join(filter(None, texts))
    if role == "assistant":
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [chats.with_parsed_arguments(call) for call in calls]
        if (thought := chats.first_given(given, "reasoning", "reasoning_content")) is not None:
            message["reasoning"] = message["reasoning_content"] = thought
    if role == "tool" and "tool_call_id" in given:
        message["tool_call_id"] = given["tool_call_id"]
    return message | {n: given[n] for n in ("name", "task") if isinstance(given.get(n), str)}


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    system = [m for m in messages if m["role"] in ("system", "developer")]
    others = [m for m in messages if m["role"] not in ("system", "developer")]
    if system == messages[:1]:
        return [system[0] | {"role": "system"}, *others]
    texts = ("\n".join(chats.texts_of(message["content"])) for message in system)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]
