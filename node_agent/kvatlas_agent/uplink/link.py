"""The gRPC stream to one server, reopened for as long as it is wanted."""

import asyncio
import logging
import time
from collections.abc import Callable

import grpc

from kvatlas import Credentials, KvatlasError, SetupError, UnavailableError
from kvatlas.transport.channels import open_aio_channel, retry_delay
from kvatlas.transport.credentials import call_metadata
from kvatlas.transport.errors import error_for
from kvatlas.transport.protocol import PROTOCOL_HEADER, refuse_older_server
from kvatlas_agent.uplink.sender import UplinkSender
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_proto.v1.uplink_pb2 import SyncRequest, SyncResponse
from kvatlas_proto.v1.uplink_pb2_grpc import UplinkStub

SILENCE_S = 3.0

_log = logging.getLogger(__name__)


class ServerLink:
    def __init__(
        self,
        address: str,
        credentials: Credentials,
        on_view: Callable[[str, View], None],
    ) -> None:
        self._address = address
        self._credentials = credentials
        self._on_view = on_view
        self.sender = UplinkSender(address)
        self.is_answering = False
        self._due = asyncio.Event()
        self._ending = False
        self._heard_at = 0.0

    def wake(self) -> None:
        self._due.set()

    def end(self) -> None:
        """Have `run` return once what is due has been sent."""
        self._ending = True
        self._due.set()

    async def run(self) -> None:
        failures, complaint = 0, None
        while not self._ending:
            error = await self._stream_once()
            if self.is_answering:
                self.is_answering, failures, complaint = False, 0, None
            if not self._ending:
                if (kind := (type(error), "upgrade" in str(error))) != complaint:
                    complaint = kind
                    _log.warning("waiting for the server %s: %s", self._address, error)
                await asyncio.sleep(retry_delay(failures))
                failures += 1

    async def _stream_once(self) -> KvatlasError:
        """Returns why the stream ended."""
        try:
            metadata = (*call_metadata(self._credentials), PROTOCOL_HEADER)
            channel = open_aio_channel(self._address, self._credentials)
        except SetupError as error:  # a file is being rotated
            return error
        self.sender.reopened()
        self._heard_at = time.monotonic()
        async with channel:
            call = UplinkStub(channel).Sync(metadata=metadata)
            reading = asyncio.create_task(self._read(call))
            writing = asyncio.create_task(self._write(call))
            try:
                while (left := self._heard_at + SILENCE_S - time.monotonic()) > 0:
                    tasks = [reading] if writing.done() else [reading, writing]
                    await asyncio.wait(tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED)
                    if reading.done():
                        return reading.result()
                    if writing.done():
                        writing.result()
                return UnavailableError(f"it has not answered for {SILENCE_S:g} s")
            finally:
                reading.cancel()
                writing.cancel()

    async def _read(
        self, call: "grpc.aio.StreamStreamCall[SyncRequest, SyncResponse]"
    ) -> KvatlasError:
        try:
            async for response in call:
                self._heard_at = time.monotonic()
                if not self.is_answering:
                    refuse_older_server(self._address, await call.initial_metadata())
                    self.is_answering = True
                    _log.info("connected to the server %s", self._address)
                if response.HasField("view"):
                    self._on_view(self._address, response.view)
                self.sender.receive(response, self._heard_at)
                if response.replies or response.HasField("view"):
                    self._due.set()
        except grpc.RpcError as failure:
            return error_for(failure.code(), failure.details() or failure.code().name)
        except UnavailableError as error:
            return error
        return UnavailableError("it closed the stream")

    async def _write(self, call: "grpc.aio.StreamStreamCall[SyncRequest, SyncResponse]") -> None:
        try:
            while True:
                await self._due.wait()
                self._due.clear()
                more = self.is_answering
                while more and (request := self.sender.next_request(time.monotonic())) is not None:
                    more = self.sender.has_backlog
                    await call.write(request)
                if self._ending and not self._due.is_set():
                    await call.done_writing()
                    return
        except (grpc.RpcError, asyncio.InvalidStateError):
            return  # the reader learns the status
