"""Errors, in the shape of the API that was called."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from kvatlas_gateway.routing.apis import Style

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {403: "permission_error", 413: "request_too_large"}


class ApiError(Exception):
    never_ran = False  # no engine can have started the request, so another may take it
    blameless = False  # it says nothing about the node's health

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
            said = msgspec.json.decode(body)
        except ValueError:
            said = body[:500].decode(errors="replace")
        if isinstance(said, dict):
            said = said.get("error") or said.get("detail") or said
        if isinstance(said, dict) and isinstance(said.get("message"), str):
            error = cls(status, said["message"])
            error.fields |= {name: said[name] for name in error.fields if name in said}
            return error
        return cls(status, str(said or f"The engine answered with status {status}."))

    def body(self, style: Style = Style.OPENAI) -> bytes:
        if style is not Style.ANTHROPIC:
            return msgspec.json.encode({"error": self.fields})
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": str(self)}
        return msgspec.json.encode({"type": "error", "error": error})

    def event(self, style: Style) -> bytes:
        """As the last event of a stream."""
        data = self.body(style)
        if style is Style.RESPONSES:
            # The API puts the fields at the top, and its clients raise only if they are nested.
            data = msgspec.json.encode(self.fields | {"type": "error", "error": self.fields})
        return b"%bdata: %b\n\n" % (b"" if style is Style.OPENAI else b"event: error\n", data)


def body_too_large(limit: int) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limit:,} bytes.")
