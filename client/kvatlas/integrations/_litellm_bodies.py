"""The request that LiteLLM will send to an engine, by LiteLLM's own conversions."""

import copy
from urllib.parse import urlsplit

import litellm
from litellm.utils import ProviderConfigManager, get_optional_params

from kvatlas_engines.requests import CHAT, MESSAGES, TEXT, Json

# The arguments that bear on a request's prompt, or on how it uses the cache.
_ANTHROPIC_FIELDS = ("system", "tools", "tool_choice", "thinking", "output_config", "max_tokens")
_CHAT_FIELDS = ("tools", "tool_choice", "response_format", "reasoning_effort", "thinking", "n")
_ENGINE_FIELDS = (
    *("cache_salt", "chat_template_kwargs", "documents", "add_generation_prompt"),
    *("continue_final_message", "truncate_prompt_tokens", "prompt_cache_key"),
    *("prompt_logprobs", "echo", "logprobs", "use_beam_search", "stream"),
)


def engine_request(deployment: Json, messages: list[Json], arguments: Json) -> tuple[str, Json]:
    """Its route and its body, given the deployment's `litellm_params` and the call's arguments."""
    arguments = deployment | arguments
    body = _given(arguments, _ENGINE_FIELDS) | (arguments.get("extra_body") or {})
    received = arguments.get("proxy_server_request") or {}
    asked = received.get("body") or arguments
    if "prompt" in asked and "messages" not in asked:  # which LiteLLM shows us as a message
        return TEXT, body | {"prompt": asked["prompt"]}
    provider, _, model = deployment["model"].partition("/")
    # LiteLLM's conversions may change what they are given.
    chat: Json = copy.deepcopy(_given(arguments, _CHAT_FIELDS) | {"messages": messages})
    path = urlsplit(received.get("url") or "").path
    if path.endswith(MESSAGES) or (not path and "litellm_metadata" in arguments):
        # Imported here, so that only these requests are lost to us if LiteLLM moves it again.
        from litellm.llms.anthropic.pass_through.adapters.transformation import AnthropicAdapter

        anthropic = copy.deepcopy(_given(arguments, _ANTHROPIC_FIELDS))
        anthropic |= {"model": model, "messages": chat["messages"]}
        chat = AnthropicAdapter().translate_completion_input_params(anthropic)
    options = get_optional_params(
        model=model, custom_llm_provider=provider, drop_params=True, **_given(chat, _CHAT_FIELDS)
    )
    config = ProviderConfigManager.get_provider_chat_config(model, litellm.LlmProviders(provider))
    sent = config.transform_request(model, chat["messages"], options, {}, {})
    return CHAT, _given(sent, ("messages", *_CHAT_FIELDS)) | body


def _given(arguments: Json, names: tuple[str, ...]) -> Json:
    return {name: arguments[name] for name in names if arguments.get(name) is not None}
