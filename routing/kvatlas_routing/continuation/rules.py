"""Which requests give the same reply when they go on from their tokens on another engine."""

from kvatlas_engines import adapter_for
from kvatlas_engines.requests import CHAT, Json
from kvatlas_routing.request import ApiRequest

# Each shapes only the prompt, or acts on the next token with no memory of where the output began.
# Any other field, such as a grammar or a frequency penalty, may have state that dies with the node.
_STATELESS_FIELDS = frozenset(
    {
        *("model", "messages", "prompt", "tools", "parallel_tool_calls", "documents"),
        *("chat_template", "chat_template_kwargs", "add_generation_prompt", "add_special_tokens"),
        *("continue_final_message", "reasoning_effort", "include_reasoning", "lora_path"),
        *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids"),
        *(
            "ignore_eos",
            "stop",
            "stop_token_ids",
            "include_stop_str_in_output",
            "skip_special_tokens",
        ),
        *("stream", "stream_options", "return_token_ids", "return_tokens_as_token_ids"),
        *("cache_salt", "prompt_cache_key", "priority", "request_id", "user", "metadata"),
        *("store", "service_tier", "safety_identifier"),
    }
)
_NEUTRAL_VALUES: Json = {
    "n": 1,
    "best_of": 1,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "seed": -1,
}
_LIMITS = ("max_tokens", "max_completion_tokens", "min_tokens")
_USUAL_TEXT_TOKENS = 16  # the limit of a text completion that names none


def is_continuable(request: ApiRequest, engine: str) -> bool:
    if not (request.streams and request.path in adapter_for(engine).continued_routes):
        return False
    if not request.can_take_one_transfer or request.cache.warms:
        return False
    return all(_is_stateless(request, name, value) for name, value in request.body.items())


def stop_strings(request: ApiRequest) -> list[str]:
    stop = request.body.get("stop") or []
    return [str(each) for each in (stop if isinstance(stop, list) else [stop])]


def after_output(request: ApiRequest, tokens: int) -> Json:
    """The request's body, with its limits on the output lowered by `tokens`."""
    limits = {name: request.body.get(name) for name in _LIMITS}
    if request.path != CHAT and limits["max_tokens"] is None:
        limits["max_tokens"] = _USUAL_TEXT_TOKENS
    return request.body | {
        n: max(most - tokens, 0) for n, most in limits.items() if most is not None
    }


def _is_stateless(request: ApiRequest, name: str, value: object) -> bool:
    if name in _STATELESS_FIELDS or value is None or value == _NEUTRAL_VALUES.get(name):
        return True
    if name in _LIMITS:
        return isinstance(value, int)
    if name == "seed":  # another engine would start its random numbers over
        return bool(request.body.get("temperature") == 0)
    if name in ("logprobs", "top_logprobs"):  # a text completion's offsets would start over
        return request.path == CHAT
    if name == "tool_choice":
        return value in ("auto", "none")
    return not value
