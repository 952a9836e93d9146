"""OpenAI's Responses API."""

import re

import msgspec

from kvatlas_engines.requests import RESPONSES, Json
from kvatlas_routing.apis.base import Api, PromptSections, Work, conversation_of
from kvatlas_routing.apis.cache_options import CacheOptions, take_openai_options
from kvatlas_routing.apis.diagnostics import (
    TURN_DIGITS,
    AskedDiagnostics,
    Diagnostics,
    Finding,
    is_notable,
)
from kvatlas_routing.errors import ApiError

_ID = re.compile(rf"resp_([0-9a-f]{{{TURN_DIGITS}}})[0-9a-f]{{36}}")
_REASONS = {
    Finding.MODEL: "model_changed",
    Finding.SYSTEM: "input_changed",
    Finding.TOOLS: "tools_changed",
    Finding.MESSAGES: "input_changed",
}


class _Responses(Api):
    def conversation(self, body: Json) -> PromptSections:
        parts = conversation_of(body.get("instructions"), body.get("tools"), body.get("input"))
        # A stored response stands for the earlier messages, so they cannot have changed.
        return parts._replace(messages=[]) if body.get("previous_response_id") else parts

    def take_cache_options(self, body: Json) -> tuple[Json, CacheOptions]:
        rest, options = take_openai_options(body)
        given = body.get("prompt_cache_options") or {}
        if given.get("prewarm") is True:
            rest |= {"max_output_tokens": 1, "store": False, "background": False}
            options = options._replace(warms=True)
        if (earlier := given.get("comparison_response_id")) is None:
            return rest, options
        if not isinstance(earlier, str):
            message = "`comparison_response_id` must be a string."
            raise ApiError(400, message, param="prompt_cache_options")
        asked = AskedDiagnostics(found[1] if (found := _ID.fullmatch(earlier)) else "")
        return rest, options._replace(diagnostics=asked)

    def drop_output(self, reply: Json) -> bool:
        if not isinstance(response := reply.get("response", reply), dict) or "id" not in response:
            return False
        if reply.get("type") == "response.incomplete":
            reply["type"] = "response.completed"
        if response.get("status") == "incomplete":
            response |= {"status": "completed", "incomplete_details": None}
        response |= {"output": [], "max_output_tokens": None}
        if isinstance(usage := response.get("usage"), dict):
            usage |= {"output_tokens": 0, "total_tokens": usage.get("input_tokens")}
            usage["output_tokens_details"] = {"reasoning_tokens": 0}
        return True

    def add_diagnostics(self, reply: Json, turn: str, found: Diagnostics | None) -> None:
        if found and isinstance(response := reply.get("response", reply), dict):
            response["prompt_cache_diagnostics"] = _as_json(found)

    def error_event(self, error: ApiError) -> bytes:
        """The API puts the fields at the top, and its clients raise only if they are nested."""
        data = msgspec.json.encode(error.fields | {"type": "error", "error": error.fields})
        return b"event: error\ndata: %b\n\n" % data


def _as_json(found: Diagnostics) -> Json:
    finding, missed, reusable, cached = found
    if finding in _REASONS:
        return {
            "type": "cache_miss",
            "reason": _REASONS[finding],
            "cache_missed_tokens": missed,
            "comparison_reusable_tokens": reusable or None,
        }
    if finding is Finding.NOT_FOUND:
        return {"type": "comparison_response_not_found"}
    # The API has no reason for a prompt that is the same, but was evicted or sent elsewhere.
    is_hit = finding is Finding.SAME and not is_notable(reusable - cached, reusable)
    return {"type": "cache_hit" if is_hit else "unavailable"}


APIS = (
    _Responses(
        path=RESPONSES,
        operation="chat",
        work=Work.GENERATES,
        is_conversation=True,
        length_field="max_output_tokens",
        stores_responses=True,
        can_stream=True,
        opening_events=("response.created", "response.queued", "response.in_progress"),
        last_events=("response.completed", "response.incomplete", "response.failed"),
        failure_event="response.failed",
    ),
)
