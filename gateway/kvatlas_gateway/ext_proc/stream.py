"""One `ext_proc` stream, which is one HTTP request, in each of Envoy's body modes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc
from google.protobuf.json_format import MessageToDict

from kvatlas_proto.v1 import ext_proc_pb2 as wire
from kvatlas_routing.errors import ApiError, body_too_large

Context = grpc.aio.ServicerContext[wire.FromProxy, wire.ToProxy]

_PIECE_BYTES = 62_000  # some gateways take no message over 64 KiB


class ProxyLeftError(Exception):
    """The stream ended, because the response did or the caller hung up."""


@dataclass(slots=True, kw_only=True)
class ProxiedRequest:
    method: str
    path: str  # without its query
    headers: dict[str, str]
    metadata: wire.Metadata
    content: bytes = b""
    fails_open: bool = False  # the proxy says that it serves requests while no picker answers


@dataclass(slots=True, kw_only=True)
class Forward:
    """How a request is to go on."""

    content: bytes
    set_headers: dict[str, str]
    remove_headers: list[str]
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)


class DirectResponse(NamedTuple):
    """One that the picker gives itself."""

    status: int
    content: bytes
    headers: Mapping[str, str] = {}


class ProcessingStream:
    """A request is `read_body`, and then `forward` or `respond`. Later messages go to `pass_on`."""

    def __init__(self, context: Context, first: wire.FromProxy) -> None:
        self._context = context
        self._last = first
        # Proxies that do not name their modes follow the Inference Extension, which has only one.
        standard = wire.Modes(request=wire.BODY_MODE_DUPLEX, response=wire.BODY_MODE_DUPLEX)
        self._modes = first.modes if first.HasField("modes") else standard
        headers = read_headers(first.request_headers)
        self.request = ProxiedRequest(
            method=headers.get(":method", ""),
            path=headers.get(":path", "").partition("?")[0],
            headers=headers,
            metadata=first.metadata,
        )

    @property
    def carries_response(self) -> bool:
        return self._modes.response != wire.BODY_MODE_NONE

    async def next(self) -> wire.FromProxy:
        self._last = await read_message(self._context)
        return self._last

    async def read_body(self, limit: int) -> None:
        """In the other modes a request is on its way before its body ends, so we do without."""
        if self._last.request_headers.end:
            return
        declared = self.request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit:
            raise body_too_large(limit)
        if self._modes.request == wire.BODY_MODE_BUFFERED:
            await self._context.write(wire.ToProxy(request_headers={}))
        elif self._modes.request != wire.BODY_MODE_DUPLEX:
            return
        content = bytearray()
        while (message := await self.next()).HasField("request_body"):
            content += message.request_body.content
            if len(content) > limit:
                raise body_too_large(limit)
            if message.request_body.end or self._modes.request == wire.BODY_MODE_BUFFERED:
                break
        if message.HasField("response_headers"):  # the proxy has refused the body itself
            status = int(read_headers(message.response_headers).get(":status", 400))
            cause = "is over the proxy's limit" if status == 413 else "did not arrive whole"
            raise ApiError(status, f"The body {cause}.")
        self.request.content = bytes(content)

    async def forward(self, forward: Forward) -> None:
        content, write = forward.content, self._context.write
        has_body = not self._last.HasField("request_headers")
        length = {"content-length": str(len(content))} if has_body else {}
        changes = wire.Changes(
            headers=_header_changes(forward.set_headers | length, forward.remove_headers),
            clear_route_cache=True,
        )
        reply = wire.ToProxy(metadata=forward.metadata)
        if has_body and self._modes.request == wire.BODY_MODE_BUFFERED:
            changes.body.whole = content
            reply.request_body.changes.CopyFrom(changes)
            await write(reply)
            return
        reply.request_headers.changes.CopyFrom(changes)
        await write(reply)
        if has_body:
            has_trailers = self._last.HasField("request_trailers")
            for start in range(0, len(content) or 1, _PIECE_BYTES):
                stop = start + _PIECE_BYTES
                piece = _piece(content[start:stop], stop >= len(content) and not has_trailers)
                await write(wire.ToProxy(request_body=piece))
            if has_trailers:
                await write(wire.ToProxy(request_trailers={}))

    async def respond(self, response: DirectResponse) -> None:
        headers = _header_changes({"content-type": "application/json", **response.headers}, [])
        own = wire.Response(
            status={"code": response.status}, headers=headers, body=response.content
        )
        await self._context.write(wire.ToProxy(response=own))

    async def add_response_headers(self, headers: Mapping[str, str]) -> None:
        changes = wire.Changes(headers=_header_changes(headers, []))
        await self._context.write(wire.ToProxy(response_headers={"changes": changes}))

    async def pass_on(self, message: wire.FromProxy) -> None:
        """Unchanged. In duplex mode the proxy keeps no copy, so every byte has to go back."""
        part = message.WhichOneof("part")
        if part == "response_body" and self._modes.response == wire.BODY_MODE_DUPLEX:
            body = message.response_body
            await self._context.write(wire.ToProxy(response_body=_piece(body.content, body.end)))
        elif part:
            reply = wire.ToProxy()
            getattr(reply, part).SetInParent()
            await self._context.write(reply)


async def read_message(context: Context) -> wire.FromProxy:
    message = await context.read()
    if not isinstance(message, wire.FromProxy):
        raise ProxyLeftError
    return message


def read_headers(headers: wire.Headers) -> dict[str, str]:
    entries = headers.list.entries
    return {h.name.lower(): h.value.decode(errors="replace") or h.text for h in entries}


def read_metadata(metadata: wire.Metadata, namespace: str, key: str) -> Any:
    """None if it is not there."""
    found = metadata.namespaces.get(namespace)
    return MessageToDict(found).get(key) if found else None


def _piece(content: bytes, end: bool) -> wire.Reply:
    reply = wire.Reply()
    piece = reply.changes.body.piece
    piece.content, piece.end = content, end
    return reply


def _header_changes(headers: Mapping[str, str], remove: list[str]) -> wire.HeaderChanges:
    values = {name.lower(): value.encode() for name, value in headers.items()}
    changes = wire.HeaderChanges(remove=[name for name in remove if name not in values])
    for name, value in values.items():
        header = wire.Header(name=name, value=value)
        changes.set.add(header=header, action=wire.SetHeader.ACTION_OVERWRITE)
    return changes
