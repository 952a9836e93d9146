"""Answers a request's cache options in the engine's reply: diagnostics, and a warming's silence."""

import msgspec

from kvatlas import Comparison
from kvatlas_engines.requests import Json
from kvatlas_routing.apis.diagnostics import diagnose
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import ApiResponse
from kvatlas_routing.sse import Meaning, SseEvent

_WITH_RESPONSE = (Meaning.OPENING, Meaning.LAST)


class ReplyEdits:
    def __init__(
        self, request: ApiRequest, response: ApiResponse, comparison: Comparison | None
    ) -> None:
        self._request, self._response, self._comparison = request, response, comparison

    def whole(self, content: bytes) -> bytes:
        reply = _object(content)
        return msgspec.json.encode(reply) if reply and self._edit(reply, True) else content

    def event(self, event: SseEvent) -> SseEvent:
        """One that the caller is not to get keeps its meaning, and loses its text."""
        has_response = event.meaning in _WITH_RESPONSE
        is_output = event.meaning is Meaning.CONTENT and self._request.cache.warms
        if not (has_response or is_output) or not (reply := _object(event.data)):
            return event
        if not self._edit(reply, has_response):
            return event._replace(text=b"")
        name = str(reply.get("type")).encode()
        return event._replace(text=b"event: %b\ndata: %b\n\n" % (name, msgspec.json.encode(reply)))

    def _edit(self, reply: Json, has_response: bool) -> bool:
        request, response = self._request, self._response
        if has_response and (asked := request.cache.diagnostics):
            found = None
            if asked.compared_turn is not None:
                tokens = response.prompt_tokens or 0, response.reused_tokens
                found = diagnose(request.turn, asked.compared_turn, self._comparison, *tokens)
            request.api.add_diagnostics(reply, request.turn, found)
        return not request.cache.warms or request.api.drop_output(reply)


def _object(content: bytes) -> Json | None:
    try:
        return msgspec.json.decode(content, type=Json)
    except ValueError:
        return None
