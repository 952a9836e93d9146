"""The Uplink service."""

import time
from dataclasses import dataclass, field
from typing import Any

from kvatlas_proto.v1.uplink_pb2 import NodeReply, SyncRequest, SyncResponse
from kvatlas_server.api.access import AccessRole
from kvatlas_server.api.streams import BidiStream, Context, Service, TimeSlicer, open_to
from kvatlas_server.cluster.restores import Restores
from kvatlas_server.pools.sharing import Sharing
from kvatlas_server.pools.uplink import AgentStream, Uplink


@dataclass
class UplinkService(Service):
    internal = True

    uplink: Uplink
    sharing: Sharing
    restores: Restores
    _slicer: TimeSlicer = field(default_factory=TimeSlicer)

    @open_to(AccessRole.AGENT)
    async def Sync(self, _: Any, context: Context) -> None:
        stream = BidiStream(self.call_guard, context, SyncResponse, AccessRole.AGENT)

        def send(reply: NodeReply) -> None:
            # Routers' traffic causes these replies, so they are dropped if the agent is not
            # reading. Otherwise they would pile up without limit.
            droppable = reply.WhichOneof("reply") in ("dispute", "hint", "outcome")
            if not (stream.congested and droppable):
                stream.respond().replies.append(reply)

        async def handle(request: SyncRequest) -> None:
            if request.HasField("candidacies"):
                self.sharing.stand(agent, request.candidacies)
            if (duties := self.sharing.heard(agent, time.monotonic())) is not None:
                stream.respond().duties.CopyFrom(duties)
            if not request.updates:
                stream.respond()
            for update in request.updates:
                heartbeat = update.HasField("heartbeat")
                if not (heartbeat and self.uplink.skip_repeat(agent, update, time.monotonic())):
                    if update.HasField("hello"):
                        self.restores.hear(update.hello.info.applied)
                    async with self._slicer:
                        self.uplink.receive(agent, update, time.monotonic())
                if heartbeat:
                    stream.respond()
                if stream.congested:
                    await stream.next_turn()

        agent = AgentStream(context.peer().partition(":")[2], send)
        try:
            await stream.run(handle)
        finally:
            self.uplink.disconnect(agent)
            self.sharing.leave(agent)
