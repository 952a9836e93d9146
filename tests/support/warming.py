"""Warming a prompt through the unchanged SDKs. Simulated and real engines share it."""

from tests.gateway.rig import user
from tests.support.misses import words

WAYS = [(api, stream) for api in ("messages", "responses") for stream in (False, True)]


def marked(text, **marker):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral", **marker}}]


def warm_messages(gateway, system, stream):
    request = {"model": gateway.model, "max_tokens": 0, "system": marked(system, ttl="1h")}
    if stream:
        with gateway.anthropic().messages.stream(**request, messages=user("warm")) as events:
            message = events.get_final_message()
    else:
        message = gateway.anthropic().messages.create(**request, messages=user("warm"))
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert message.usage.output_tokens == 0


def warm_responses(gateway, system, stream):
    request = {"model": gateway.model, "instructions": system, "input": "warm"}
    request["prompt_cache_options"] = {"prewarm": True, "ttl": "12h"}
    if stream:
        with gateway.openai.responses.stream(**request) as events:
            response = events.get_final_response()
    else:
        response = gateway.openai.responses.create(**request)
    assert (response.output, response.status, response.usage.output_tokens) == ([], "completed", 0)


def cached_share(gateway, system):
    """Of a question behind this system text, by the engine's count."""
    _, reply = gateway.chat([{"role": "system", "content": system}, *user("Why?")], max_tokens=1)
    details = reply.usage.prompt_tokens_details
    return (details.cached_tokens if details else 0) / reply.usage.prompt_tokens


def check_warming(fleet, gateway, api, stream, size=200):
    system = words(size)
    {"messages": warm_messages, "responses": warm_responses}[api](gateway, system, stream)
    fleet.settle()
    assert cached_share(gateway, system) > 0.8
