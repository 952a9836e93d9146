"""Anthropic's Messages API."""

import re

import msgspec

from kvatlas_engines.requests import COUNT_TOKENS, MESSAGES, Json
from kvatlas_routing.apis.base import (
    Api,
    PromptSections,
    Work,
    conversation_of,
    without_attribution,
)
from kvatlas_routing.apis.cache_options import (
    ANTHROPIC_LIFETIME_S,
    CacheOptions,
    lifetime_of,
    without,
)
from kvatlas_routing.apis.diagnostics import TURN_DIGITS, AskedDiagnostics, Diagnostics, Finding
from kvatlas_routing.errors import ApiError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_ID = re.compile(rf"msg_turn([0-9a-f]{{{TURN_DIGITS}}})")
_UNEXPLAINED = {Finding.NOT_FOUND: "previous_message_not_found", Finding.UNAVAILABLE: "unavailable"}


class _Messages(Api):
    def clean(self, body: Json) -> Json:
        return body | {"system": without_attribution(body["system"])} if "system" in body else body

    def conversation(self, body: Json) -> PromptSections:
        return conversation_of(body.get("system"), body.get("tools"), body["messages"])

    def take_cache_options(self, body: Json) -> tuple[Json, CacheOptions]:
        """Engines refuse `max_tokens: 0`, so they are asked for one token."""
        marker, limit = body.get("cache_control"), body.get("max_tokens")
        options = CacheOptions(
            diagnostics=_asked_diagnostics(body.get("diagnostics")),
            warms=limit == 0 and type(limit) is int and self.work is Work.GENERATES,
            lifetime_s=lifetime_of(marker, "cache_control", ANTHROPIC_LIFETIME_S) if marker else 0,
        )
        rest = without(body, "diagnostics", "cache_control")
        return rest | {"max_tokens": 1} if options.warms else rest, options

    def drop_output(self, reply: Json) -> bool:
        kind = str(reply.get("type"))
        if isinstance(usage := reply.get("usage"), dict):
            usage["output_tokens"] = 0
        if kind == "message_delta":
            reply["delta"] = {"stop_reason": "max_tokens", "stop_sequence": None}
        elif kind == "message":
            reply |= {"content": [], "stop_reason": "max_tokens", "stop_sequence": None}
        return not kind.startswith("content_block_")

    def add_diagnostics(self, reply: Json, turn: str, found: Diagnostics | None) -> None:
        """The message gets an id of ours, by which any router can find its turn."""
        message = reply.get("message") if reply.get("type") == "message_start" else reply
        if not isinstance(message, dict) or message.get("type") == "message_stop":
            return
        message["id"], message["diagnostics"] = f"msg_turn{turn}", None
        if found and found.finding in _UNEXPLAINED:
            message["diagnostics"] = {"cache_miss_reason": {"type": _UNEXPLAINED[found.finding]}}
        elif found and found.finding is not Finding.SAME:
            kind = f"{found.finding.name.lower()}_changed"
            reason = {"type": kind, "cache_missed_input_tokens": found.missed_tokens}
            message["diagnostics"] = {"cache_miss_reason": reason}

    def error_body(self, error: ApiError) -> bytes:
        """An engine's own error passes as it is, since clients decide by it whether to retry."""
        if isinstance(error.original, dict) and error.original.get("type") == "error":
            return msgspec.json.encode(error.original)
        usual = "invalid_request_error" if error.status < 500 else "api_error"
        fields = {"type": _ERROR_TYPES.get(error.status, usual), "message": str(error)}
        return msgspec.json.encode({"type": "error", "error": fields})

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\n" + super().error_event(error)


def _asked_diagnostics(asked: object) -> AskedDiagnostics | None:
    if asked is None:
        return None
    earlier = asked.get("previous_message_id") if isinstance(asked, dict) else asked
    if not (isinstance(asked, dict) and isinstance(earlier, str | None)):
        message = "`diagnostics` must be an object whose `previous_message_id` is a string or null."
        raise ApiError(400, message, param="diagnostics")
    if earlier is None:
        return AskedDiagnostics(None)
    return AskedDiagnostics(found[1] if (found := _ID.fullmatch(earlier)) else "")


APIS = (
    _Messages(
        path=MESSAGES,
        operation="chat",
        work=Work.GENERATES,
        required=("model", "messages"),
        is_conversation=True,
        can_stream=True,
        opening_events=("message_start",),
        last_events=("message_stop",),
    ),
    _Messages(path=COUNT_TOKENS, work=Work.COUNTS, required=("model", "messages")),
)
