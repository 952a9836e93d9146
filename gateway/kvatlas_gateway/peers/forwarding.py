"""Offers one request to a peer, and carries its reply back.

Nothing reaches the caller before the peer's first token, so until then the request can come home.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from enum import StrEnum
from urllib.parse import quote, unquote

import aiohttp

from kvatlas import GaveWay, TokenCounts
from kvatlas_gateway.peers import wire
from kvatlas_gateway.peers.peer import Peer
from kvatlas_routing.apis import Work
from kvatlas_routing.engine_client import HTTP_FAILURES
from kvatlas_routing.errors import ApiError
from kvatlas_routing.outbound import asking_for_usage
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import ApiResponse, Relay
from kvatlas_routing.sse import Meaning, SseReader, error_of
from kvatlas_routing.usage import read_usage

_SLACK_S = 2.0
_LONGEST_START_S = 60.0
_S_PER_TOKEN = 0.25  # is allowed for the output of a reply that is not streamed
_MAX_REPLY_BYTES = 256 << 20
_CONTENT_TYPES = ("application/json", "application/octet-stream", "text/plain")
_PASSED_BACK = ("x-kvatlas-miss", "x-kvatlas-changed-at")
_CALLERS_NAMES = ("user", "safety_identifier", "prompt_cache_key", "metadata")  # they stay at home


class OfferResult(StrEnum):
    SERVED = "served"
    DECLINED = "declined"  # it would not be quicker there, or the peer may not or cannot run it
    LIMITED = "limited"  # we are at our limit there
    FAILED = "failed"


class Forwarding:
    """Of one request. `response` is set once the peer has started on it."""

    def __init__(
        self, request: ApiRequest, gave_way: GaveWay, peer: Peer, our_headers: dict[str, str]
    ) -> None:
        self._request, self._gave_way, self._peer = request, gave_way, peer
        self._our_headers = our_headers
        self._sent_bytes = self._received_bytes = 0
        self.response: ApiResponse | None = None

    async def run(self, relay: Relay, engine_timeout_s: float) -> OfferResult:
        """Raises ApiError if the peer fails after the caller has had part of a stream."""
        request, peer, began = self._request, self._peer, time.monotonic()
        allowed_s = min(2 * self._gave_way.score_s + _SLACK_S, _LONGEST_START_S)
        if not request.streams:  # its first token cannot be seen
            allowed_s += min((request.max_tokens or math.inf) * _S_PER_TOKEN, engine_timeout_s)
        try:
            async with asyncio.timeout(allowed_s) as deadline:
                peer.unstarted.add(deadline)
                try:
                    async with peer.send(request.path, *self._outbound()) as reply:
                        if reply.status != 200:
                            return self._refused(reply, time.monotonic() - began)
                        response = self._read_headers(reply.headers)
                        if request.streams:
                            await self._stream(reply, response, relay, deadline, engine_timeout_s)
                        else:
                            await self._read_whole(reply, response)
                finally:
                    peer.unstarted.discard(deadline)
        except (*HTTP_FAILURES, ApiError) as failure:
            peer.failed(cause := str(failure) or "it did not answer in time")
            if self.response:
                raise ApiError(502, f"The peer {peer.name} failed in the reply: {cause}") from None
            return OfferResult.FAILED
        peer.served()
        return OfferResult.SERVED

    def token_counts(self, own_prompt_tokens: int) -> TokenCounts:
        """The peer's counts, as far as they can be true. A token takes at least a byte."""
        theirs = self.response.token_counts() if self.response else TokenCounts(0, 0, 0)
        prompt = own_prompt_tokens or min(theirs.prompt, self._sent_bytes)
        output = min(theirs.output, self._received_bytes)
        return TokenCounts(prompt, min(theirs.cached, prompt), output)

    def _outbound(self) -> tuple[bytes, dict[str, str]]:
        """Our tenant's salt goes along, and the peer mixes it into its salt for us."""
        request, gave_way = self._request, self._gave_way
        headers = request.headers | {
            "x-request-id": request.id,
            "x-kvatlas-priority": str(request.priority),
            "x-kvatlas-version": quote(gave_way.version),
            wire.OFFER_HEADER: str(int(max(gave_way.score_s - self._peer.round_trip_s, 0) * 1000)),
        }
        headers.pop("tracestate", None)
        if session := request.session_id():
            headers["x-kvatlas-session"] = session
        body = {name: v for name, v in request.salted_body.items() if name not in _CALLERS_NAMES}
        body["model"] = wire.model_name(request.pool, request.lora)
        body = asking_for_usage(body) if request.streams and not request.wants_usage else body
        content = request.api.encode(body, headers)
        self._sent_bytes = len(content)
        return content, headers

    def _refused(self, reply: aiohttp.ClientResponse, took_s: float) -> OfferResult:
        if took_s > self._peer.round_trip_s + _SLACK_S:
            raise ApiError(502, f"it took {took_s:.1f} s to answer {reply.status}")
        if reply.status == 429:
            self._peer.is_full_for(wire.read_seconds(reply.headers.get("retry-after-ms")) or 1)
            return OfferResult.LIMITED
        if reply.status == wire.DECLINED:
            self._peer.declined(wire.read_seconds(reply.headers.get(wire.WAIT_HEADER)) or 0)
        elif not 400 <= reply.status < 500:  # our own engines will judge a request that is bad
            raise ApiError(502, f"it answered {reply.status}")
        return OfferResult.DECLINED

    def _read_headers(self, headers: Mapping[str, str]) -> ApiResponse:
        def count(name: str) -> int | None:
            value = headers.get(f"x-kvatlas-{name}-tokens", "")
            return int(value) if value.isascii() and value.isdecimal() and len(value) < 10 else None

        if unquote(headers.get("x-kvatlas-version", "")) != self._gave_way.version:
            raise ApiError(502, "it answered from another version of the weights")
        passed = {name: headers.get(name, "") for name in _PASSED_BACK}
        fit = {n: v for n, v in passed.items() if v and v.isascii() and v.isprintable()}
        return ApiResponse(
            node=ascii(unquote(headers.get("x-kvatlas-node", ""))[:256])[1:-1],
            version=self._gave_way.version,
            peer=self._peer.name,
            prompt_tokens=count("prompt"),
            expected_tokens=count("cached") or 0,
            more_headers=fit | self._our_headers,
        )

    async def _read_whole(self, reply: aiohttp.ClientResponse, response: ApiResponse) -> None:
        if (reply.content_length or _MAX_REPLY_BYTES) >= _MAX_REPLY_BYTES:
            raise ApiError(502, "its reply is empty, or too large")
        response.body = await reply.read()
        self._received_bytes = len(response.body)
        response.take_usage(usage := read_usage(response.body))
        has_usage = self._request.api.work is Work.GENERATES and self._request.is_one_sequence
        is_valid = usage.prompt_tokens if has_usage else reply.content_type in _CONTENT_TYPES
        if not is_valid:
            raise ApiError(502, "its reply is not one of this API")
        if not has_usage:
            response.engine_headers = {"content-type": reply.content_type}
        self.response = response

    async def _stream(
        self,
        reply: aiohttp.ClientResponse,
        response: ApiResponse,
        relay: Relay,
        deadline: asyncio.Timeout,
        silence_s: float,
    ) -> None:
        request, reader, pending = self._request, SseReader(self._request.api), b""
        unread_bytes = 0
        async for received in reply.content.iter_any():
            unread_bytes += len(received)
            self._received_bytes += len(received)
            if unread_bytes > _MAX_REPLY_BYTES:
                raise ApiError(502, "its stream is too large")
            for event in reader.feed(received):
                if event.usage:
                    response.take_usage(event.usage)
                if event.meaning is Meaning.ERROR:
                    raise error_of(event)
                if event.meaning in (Meaning.LAST, Meaning.LAST_OF_FAILURE) and self.response:
                    response.ending = event.text
                    return await relay(response, pending)
                response.content_events += event.meaning is Meaning.CONTENT
                if response.content_events and not self.response:
                    self._peer.unstarted.discard(deadline)
                    response.first_token_s = time.monotonic() - request.arrived_at
                    self.response = response
                if event.meaning is not Meaning.USAGE or request.wants_usage:
                    pending += event.text
            if self.response:
                deadline.reschedule(None)  # a slow caller is not the peer's fault
                await relay(response, pending)
                deadline.reschedule(asyncio.get_running_loop().time() + silence_s)
                pending, unread_bytes = b"", 0
        raise ApiError(502, "its stream ended early")
