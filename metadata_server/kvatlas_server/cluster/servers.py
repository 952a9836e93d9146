"""The other servers of the cluster. A lone server has none."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, TypeVar

import grpc

from kvatlas import Credentials, KvatlasError
from kvatlas.transport.channels import call_error, open_aio_channel
from kvatlas.transport.credentials import call_metadata
from kvatlas.transport.link import Link
from kvatlas.transport.mailbox import Mailbox
from kvatlas.transport.protocol import PROTOCOL_HEADER
from kvatlas.transport.pushed_nodes import Listing, updated
from kvatlas.transport.queue_wait import QueueWait
from kvatlas.transport.views import servers_of
from kvatlas_core.shards import preference
from kvatlas_proto.v1.peer_pb2_grpc import PeerStub
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_proto.v1.router_pb2 import Answer, NodeListUpdate, Query
from kvatlas_proto.v1.types_pb2 import NodeStatus
from kvatlas_server.registry.views import Views

T = TypeVar("T")

# A server that leaves a request unanswered for this long is skipped, well before its lease ends.
PATIENCE_S = 0.25
_BUSY_S = 0.75  # the longest wait for a server that is still answering other queries
_PING_S = 0.1
_HEARD_S = 2.0  # well within a lease
_MAX_ORDERS = 4096
_WARN_AFTER_S = 10.0  # by then a server that has died has lost its lease

log = logging.getLogger(__name__)


class Servers:
    def __init__(self, address: str, credentials: Credentials, views: Views) -> None:
        self.address = address
        self.links: dict[str, Link] = {}
        self._credentials = credentials
        self._views = views
        self._mailbox = Mailbox()
        self.order = lru_cache(_MAX_ORDERS)(self._order)
        self._listings: dict[str, Listing[NodeStatus]] = {}  # by address, as each has pushed it
        self._warn_at: dict[str, float] = {}
        views.listeners[self._follow] = None

    def _order(self, model: str, shard: int) -> list[str]:
        """Every server, this one included, in the order in which to ask for a shard."""
        order = preference(servers_of(self._views.current), model, shard)
        return order if self.address in order else [*order, self.address]

    def listings(self) -> dict[str, Listing[NodeStatus]]:
        """The nodes that each of the others holds, if it is still heard."""
        heard = (address for address, link in self.links.items() if link.heard_within(_HEARD_S))
        return {address: self._listings.get(address, {}) for address in heard}

    def responsive(self, address: str) -> bool:
        """False for this server itself."""
        link = self.links.get(address)
        return link is not None and link.responsive(PATIENCE_S)

    def hears_majority(self) -> bool:
        """Of the servers that were last known to be in the cluster, counting this one."""
        heard = sum(link.heard_within(_HEARD_S) for link in self.links.values())
        return 2 * (heard + 1) > len(self.links) + 1

    def unreachable(self) -> list[str]:
        """A reason for each server that is not answering."""
        silent = (link for address, link in self.links.items() if not self.responsive(address))
        return [str(link.error or f"{link.address} does not answer") for link in silent]

    def warn_unreachable(self, now: float) -> None:
        """Warn, once for each outage, of a server that keeps its lease and cannot be reached."""
        errors = {address: link.error for address, link in self.links.items() if link.error}
        self._warn_at = {a: self._warn_at.get(a, now + _WARN_AFTER_S) for a in errors}
        for address, error in errors.items():
            if now >= self._warn_at[address]:
                self._warn_at[address] = float("inf")
                hint = "check its --advertise, and that servers share admin tokens and authorities"
                log.warning("cannot reach member %s; %s: %s", address, hint, error)

    async def ask(
        self, address: str, query: Query, wait_s: float, queue_wait: QueueWait | None = None
    ) -> Answer | None:
        """None if the server is silent for `wait_s`, or far too busy."""
        link, deadline = self.links.get(address), time.monotonic() + _BUSY_S
        outcome = (
            await self._mailbox.ask(link, query, wait_s, deadline, queue_wait) if link else None
        )
        return outcome if isinstance(outcome, Answer) else None

    async def call(
        self,
        address: str,
        call: Callable[..., Awaitable[T]],
        timeout_s: float,
        stub: Any = PeerStub,
    ) -> T:
        """Make a unary `call(stub, timeout=, metadata=)`."""
        metadata = (*call_metadata(self._credentials), PROTOCOL_HEADER)
        try:
            async with open_aio_channel(address, self._credentials) as channel:
                return await call(stub(channel), timeout=timeout_s, metadata=metadata)
        except grpc.RpcError as failure:
            raise call_error(address, failure) from None

    async def call_all(
        self, call: Callable[..., Awaitable[T]], timeout_s: float, stub: Any = PeerStub
    ) -> dict[str, T]:
        """The responses of the servers that give one."""
        responses: dict[str, T] = {}

        async def call_one(address: str) -> None:
            try:
                responses[address] = await self.call(address, call, timeout_s, stub)
            except KvatlasError:
                return

        await asyncio.gather(*map(call_one, filter(self.responsive, list(self.links))))
        return responses

    async def close(self) -> None:
        del self._views.listeners[self._follow]
        links, self.links = self.links, {}
        await asyncio.gather(*(asyncio.to_thread(link.close, 0.3) for link in links.values()))

    def _follow(self, view: View) -> None:
        self.order.cache_clear()
        others = {server.address for server in view.members} - {self.address}
        for address in self.links.keys() - others:
            self.links.pop(address).close()
            self._listings.pop(address, None)
        for address in others - self.links.keys():
            self.links[address] = Link(
                address,
                self._credentials,
                lambda channel: PeerStub(channel).Relay,
                self._hear,
                self._hear_nodes,
                _PING_S,
            )

    def _hear(self, view: View) -> None:
        """Adopt another server's view, so that changes arrive even when etcd is unreachable."""
        if view.registry.id == self._views.current.registry.id:
            self._mailbox.loop.call_soon_threadsafe(self._views.adopt, view)

    def _hear_nodes(self, link: Link, update: NodeListUpdate, first: bool) -> None:
        """Apply an update of another server's node list. This runs on the link's thread."""
        before = {} if first else self._listings.get(link.address, {})
        self._listings[link.address] = updated(before, update, lambda node: node)
