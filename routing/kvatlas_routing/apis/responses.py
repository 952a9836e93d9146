"""OpenAI's Responses API."""

import msgspec

from kvatlas_engines.requests import RESPONSES
from kvatlas_routing.apis.base import Api, Work
from kvatlas_routing.errors import ApiError


class _Responses(Api):
    def error_event(self, error: ApiError) -> bytes:
        """The API puts the fields at the top, and its clients raise only if they are nested."""
        data = msgspec.json.encode(error.fields | {"type": "error", "error": error.fields})
        return b"event: error\ndata: %b\n\n" % data


APIS = (
    _Responses(
        path=RESPONSES,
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
