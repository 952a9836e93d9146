"""The facts about one request, for the access log and for its span. None of them is prompt text.

Names are OpenTelemetry's where it has one.
"""

import logging
import sys
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

import msgspec

from kvatlas import SetupError
from kvatlas_gateway.metrics import CALLER_LEFT
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import ApiResponse, CacheLayer

Facts = dict[str, str | int | float | bool]


@dataclass(slots=True)
class RequestFacts:
    """It is filled in as the request goes on."""

    request_id: str
    tenant: str = ""
    request: ApiRequest | None = None
    response: ApiResponse | None = None
    status: int = CALLER_LEFT
    began: float = field(default_factory=time.monotonic)

    def attributes(self) -> Facts:
        facts = {"kvatlas.request.id": self.request_id, "kvatlas.tenant": self.tenant or None}
        known = facts | self._of_request() | self._of_response()
        return {name: value for name, value in known.items() if value is not None}

    def _of_request(self) -> dict[str, str | int | float | None]:
        if not (request := self.request):
            return {}
        return {
            "http.route": request.path,
            "gen_ai.operation.name": request.api.operation or None,
            "gen_ai.request.model": request.lora or request.pool,
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.request.stream": request.streams,
            "kvatlas.model": request.pool,
        }

    def _of_response(self) -> dict[str, str | int | float | None]:
        if not (response := self.response):
            return {}
        facts: dict[str, str | int | float | None] = {
            "gen_ai.usage.input_tokens": response.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": response.cached_tokens,
            "gen_ai.usage.output_tokens": response.output_tokens or None,
            "kvatlas.cache": response.layer.value,
        }
        if response.layer is not CacheLayer.PREFIX:
            return facts
        miss, timing = response.miss, response.timing
        return facts | {
            "gen_ai.response.time_to_first_chunk": response.first_token_s,
            "kvatlas.node": response.node,
            "kvatlas.peer": response.peer or None,
            "kvatlas.degraded": response.degraded,
            "kvatlas.expected_tokens": response.expected_tokens,
            "kvatlas.miss": miss.cause.value if miss else None,
            "kvatlas.changed_at": (miss.changed_at or None) if miss else None,
            "kvatlas.tokenize_s": timing.tokenize_s if timing else None,
            "kvatlas.waited_s": timing.waited_s if timing else None,
        }


class AccessLog:
    """One line of JSON for each request. A file that is rotated away is opened anew."""

    def __init__(self, path: Path) -> None:
        try:
            self._handler: logging.Handler = (
                logging.StreamHandler(sys.stdout) if str(path) == "-" else WatchedFileHandler(path)
            )
        except OSError as error:
            raise SetupError(f"cannot write --access-log {path}: {error.strerror}") from None

    def write(self, facts: RequestFacts) -> None:
        line = {
            "time": datetime.now(UTC),
            "http.response.status_code": facts.status,
            "kvatlas.duration_s": time.monotonic() - facts.began,
            **facts.attributes(),
        }
        record = logging.makeLogRecord({"msg": msgspec.json.encode(line).decode()})
        try:
            self._handler.handle(record)
        except OSError:  # it could not be opened anew, which must not fail the request
            self._handler.handleError(record)

    def close(self) -> None:
        self._handler.close()
