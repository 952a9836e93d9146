"""The links to a server or a cluster, and the order in which to ask them."""

import os
import threading
from collections.abc import Callable, Container
from functools import lru_cache

import grpc

from kvatlas.node_list import NodeList
from kvatlas.transport.channels import call_error, open_channel
from kvatlas.transport.credentials import Credentials, call_metadata
from kvatlas.transport.errors import KvatlasError, SetupError, UnavailableError
from kvatlas.transport.link import Link
from kvatlas.transport.views import newest_view, servers_of
from kvatlas_core.shards import HOME_SHARD, preference
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_proto.v1.router_pb2 import ListNodesRequest, ListNodesResponse
from kvatlas_proto.v1.router_pb2_grpc import RouterStub

# How long a server may leave a request unanswered before another is asked. It exceeds the time that
# servers take to give up on each other, so that the next one does not relay to the same silent
# server.
PATIENCE_S = 0.4

HEARING_S = 2.5  # links ping every second

_MAX_ORDERS = 1024
_connected_pid: int | None = None


class Directory:
    """Connects on first use, so that it may be made before a server forks its workers."""

    def __init__(self, seeds: list[str], credentials: Credentials) -> None:
        self.view = View()
        self.node_list = NodeList(self._why_unheard, self._removed_nodes)
        self._seeds = seeds
        self._credentials = credentials
        self._lock = threading.Lock()
        self._links: dict[str, Link] = {}
        self._renew_orders()
        self._closed = False

    def links_for(self, model: str) -> list[Link]:
        """The pool's home first, then the cluster's other servers, then seeds outside it."""
        _refuse_forked_child()
        return self._order(model)

    def best_link(self, model: str) -> Link:
        links = self.links_for(model)
        for link in links:
            if link.responsive(PATIENCE_S):
                return link
        return links[0]

    def list_nodes(self, request: ListNodesRequest, timeout_s: float) -> ListNodesResponse:
        """From the first server that answers."""
        links = self.links_for(request.model)
        error: KvatlasError = UnavailableError("no server answered")
        for link in sorted(links, key=lambda link: not link.responsive(PATIENCE_S)):
            try:
                with open_channel(link.address, self._credentials) as channel:
                    metadata = call_metadata(self._credentials)
                    list_nodes: Callable[..., ListNodesResponse] = RouterStub(channel).ListNodes
                    return list_nodes(request, timeout=timeout_s, metadata=metadata)
            except grpc.RpcError as failure:
                error = call_error(link.address, failure)
            if not isinstance(error, UnavailableError):
                break
        raise error

    @property
    def is_ours(self) -> bool:
        """False in a forked child, where the links, if any, are the parent's."""
        return _connected_pid == os.getpid()

    def close(self) -> None:
        if not self.is_ours:
            self._closed = True
            return
        with self._lock:
            self._closed = True
            self._renew_orders()
            links, self._links = self._links, {}
        for link in links.values():
            link.close(wait_s=1.0 if link.responsive(PATIENCE_S) else 0.1)

    def _sort_links(self, model: str) -> list[Link]:
        with self._lock:
            if self._closed:
                raise SetupError("this client is closed")
            self._connect()
            addresses = preference(servers_of(self.view), model, HOME_SHARD) + self._seeds
            return [self._links[address] for address in dict.fromkeys(addresses)]

    def _renew_orders(self) -> None:
        """Replace the cache of link orders.

        Clearing it would not do, since another thread may be about to store an outdated order.
        """
        self._order = lru_cache(_MAX_ORDERS)(self._sort_links)

    def _removed_nodes(self, model: str) -> Container[str]:
        record = self.view.registry.pools.get(model)
        return record.removed_nodes if record else ()

    def _why_unheard(self) -> str:
        links = list(self._links.values())
        if any(link.heard_within(HEARING_S) for link in links):
            return ""
        return str(next((link.error for link in links if link.error), "no server has answered"))

    def _adopt(self, heard: View) -> None:
        with self._lock:
            view = newest_view(self.view, heard)
            if view is self.view or self._closed:
                return
            self.view = view
            self.node_list.hear_registry(view.registry)
            self._renew_orders()
            retired = self._connect()
        for link in retired:
            # The link is closed from a new thread, since this may be the link's own.
            threading.Thread(target=link.close, args=(1.0,), daemon=True).start()
            self.node_list.forget(link)

    def _connect(self) -> list[Link]:
        """Open the links that are missing, and return those that are no longer wanted."""
        global _connected_pid
        _connected_pid = os.getpid()
        wanted = {*self._seeds, *(server.address for server in self.view.members)}
        for address in wanted - self._links.keys():
            self._links[address] = Link(
                address,
                self._credentials,
                lambda channel: RouterStub(channel).Route,
                self._adopt,
                self.node_list.hear,
            )
        return [self._links.pop(address) for address in self._links.keys() - wanted]


def _refuse_forked_child() -> None:
    if _connected_pid is not None and _connected_pid != os.getpid():
        raise SetupError(
            "kvatlas was used before this process forked, and gRPC does not survive a fork: "
            "make the first call after forking, or start workers with 'spawn'"
        )
