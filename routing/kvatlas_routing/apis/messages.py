"""Anthropic's Messages API."""

import msgspec

from kvatlas_engines.requests import COUNT_TOKENS, MESSAGES, Json
from kvatlas_routing.apis.base import Api, Work, without_attribution
from kvatlas_routing.errors import ApiError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class _Messages(Api):
    def clean(self, body: Json) -> Json:
        return body | {"system": without_attribution(body["system"])} if "system" in body else body

    def error_body(self, error: ApiError) -> bytes:
        """An engine's own error passes as it is, since clients decide by it whether to retry."""
        if isinstance(error.original, dict) and error.original.get("type") == "error":
            return msgspec.json.encode(error.original)
        usual = "invalid_request_error" if error.status < 500 else "api_error"
        fields = {"type": _ERROR_TYPES.get(error.status, usual), "message": str(error)}
        return msgspec.json.encode({"type": "error", "error": fields})

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\n" + super().error_event(error)


APIS = (
    _Messages(
        path=MESSAGES,
        work=Work.GENERATES,
        required=("model", "messages"),
        is_conversation=True,
        can_stream=True,
        opening_events=("message_start",),
        last_events=("message_stop",),
    ),
    _Messages(path=COUNT_TOKENS, work=Work.COUNTS, required=("model", "messages")),
)
