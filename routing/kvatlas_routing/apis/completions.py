"""OpenAI's chat and text completions, and the engines' own routes for plain prompts."""

from kvatlas_engines.requests import CHAT, TEXT, Json
from kvatlas_routing.apis.base import (
    Api,
    PromptSections,
    Work,
    conversation_of,
    without_attribution,
)
from kvatlas_routing.apis.cache_options import CacheOptions, take_openai_options
from kvatlas_routing.errors import ApiError


class _Chat(Api):
    def take_cache_options(self, body: Json) -> tuple[Json, CacheOptions]:
        options = body.get("prompt_cache_options")
        if isinstance(options, dict) and options.get("prewarm"):
            message = "`prewarm` is for /v1/responses. To warm a chat, ask for one token."
            raise ApiError(400, message, param="prompt_cache_options")
        return take_openai_options(body)

    def conversation(self, body: Json) -> PromptSections:
        return conversation_of(None, body.get("tools") or body.get("functions"), body["messages"])

    def clean(self, body: Json) -> Json:
        """A proxy in front of us may have made this chat of a request from Claude Code."""
        first, *rest = body["messages"]
        if first.get("role") != "system" or "content" not in first:
            return body
        return body | {
            "messages": [first | {"content": without_attribution(first["content"])}, *rest]
        }


APIS = (
    _Chat(
        path=CHAT,
        operation="chat",
        work=Work.GENERATES,
        required=("messages",),
        is_conversation=True,
        is_universal=True,
        is_cacheable=True,
        can_stream=True,
        usage_on_request=True,
    ),
    Api(
        path=TEXT,
        operation="text_completion",
        work=Work.GENERATES,
        prompt_fields=("prompt",),
        is_universal=True,
        is_cacheable=True,
        can_stream=True,
        usage_on_request=True,
    ),
    Api(
        path="/generate",
        work=Work.GENERATES,
        prompt_fields=("input_ids", "text"),
        length_field="sampling_params.max_new_tokens",
        can_stream=True,
    ),
    Api(
        path="/inference/v1/generate",
        work=Work.GENERATES,
        prompt_fields=("token_ids",),
        length_field="sampling_params.max_tokens",
        can_stream=True,
    ),
    Api(path="/tokenize", work=Work.COUNTS),
    Api(path="/detokenize", work=Work.COUNTS),
)
