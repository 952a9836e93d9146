"""An error that becomes the caller's response. Each API gives it its own shape."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

BUSY_STATUSES = (429, 503, 529)  # the last is Anthropic's "overloaded"

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Exception):
    never_ran = False  # no engine can have started the request, so another may take it
    unreachable = False  # no connection to the engine could be made
    blameless = False  # it says nothing about the node's health
    original: object = None  # the JSON of the engine, if the error is an engine's

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.fields: dict[str, Any] = {
            "message": message,
            "type": kind,
            "param": param,
            "code": code,
        }

    @classmethod
    def from_engine(cls, status: int, body: bytes) -> Self:
        """Engines nest the error's fields under `error`, or do not, or send plain text."""
        try:
            said = original = msgspec.json.decode(body)
        except ValueError:
            said = original = body[:500].decode(errors="replace")
        if isinstance(said, dict):
            said = said.get("error") or said.get("detail") or said
        if not (isinstance(said, dict) and isinstance(said.get("message"), str)):
            return cls(status, str(said or f"The engine answered with status {status}."))
        error = cls(status, said["message"])
        error.fields |= {name: value for name, value in said.items() if name != "object"}
        error.original = original
        return error


def body_too_large(limit: int) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limit:,} bytes.")
