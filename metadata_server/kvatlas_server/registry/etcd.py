"""A cluster's registry and server list, in etcd.

Under the cluster's prefix, `registry` holds the registry, `members/ADDRESS` one server each, and
`history` what is needed to compact old copies of the registry.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable

from kvatlas import KvatlasError, UnavailableError
from kvatlas_proto.v1.registry_pb2 import Member, Registry, View
from kvatlas_server.config import Etcd
from kvatlas_server.registry.etcd_client import EtcdClient, EtcdEntry
from kvatlas_server.registry.etcd_history import HISTORY, EtcdHistory
from kvatlas_server.registry.format import changed, decode, encode, new_registry
from kvatlas_server.registry.views import Change, Views

MEMBERS = "members/"
SERVING, LEAVING = b"serving", b"leaving"

_REGISTRY = "registry"
_SWAP_ATTEMPTS = 50
_RETRY_S = 0.5
_REJOIN_S = 8.0  # how long servers have to get new leases after an etcd outage

log = logging.getLogger(__name__)


class EtcdRegistry:
    def __init__(self, config: Etcd, views: Views) -> None:
        self._config = config
        self._views = views
        self._loop = asyncio.get_running_loop()
        self._etcd = EtcdClient(config)
        self._history = EtcdHistory()
        self._writing = asyncio.Lock()
        self._closed = threading.Event()
        self._failed_at = float("-inf")

    async def refresh(self) -> None:
        async with self._writing:
            view, _ = await asyncio.to_thread(self._read, self._etcd)
        self._publish(view)

    async def update(self, change: Change) -> Registry:
        """On return, the view also lists every server that was leased when the change was made."""
        try:
            async with self._writing:
                registry = await asyncio.to_thread(self._swap_in, change)
            await self.refresh()
        except UnavailableError as error:
            raise UnavailableError(f"the change is not confirmed, so repeat it: {error}") from None
        return registry

    async def replace(self, choose: Callable[[Registry | None], Registry | None]) -> None:
        """Store what `choose` returns for etcd's registry, unless None. It may be called again."""

        def swap_in() -> None:
            for _ in range(_SWAP_ATTEMPTS):
                revision, entries = self._etcd.read_all()
                registry = choose(_registry(entries))
                if registry is None or self._swap(self._etcd, registry, revision, entries):
                    return
            raise UnavailableError("other servers keep changing the registry")

        async with self._writing:
            await asyncio.to_thread(swap_in)

    def follow(self) -> None:
        threading.Thread(target=self._watch, name="etcd watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _swap_in(self, change: Change) -> Registry:
        for _ in range(_SWAP_ATTEMPTS):
            view, entries = self._read(self._etcd)
            registry = changed(view.registry, change)
            if self._swap(self._etcd, registry, view.members_revision, entries):
                return registry
        raise UnavailableError("other servers keep changing the registry")

    def _swap(
        self, etcd: EtcdClient, registry: Registry, revision: int, entries: dict[str, EtcdEntry]
    ) -> bool:
        """False if the registry has changed since `entries` were read, at `revision`."""
        value, before = encode(registry), entries.get(_REGISTRY)
        history = self._history.make_room(etcd, entries.get(HISTORY), revision, len(value))
        return etcd.swap(_REGISTRY, value, before.modified if before else 0, {HISTORY: history})

    def _read(self, etcd: EtcdClient) -> tuple[View, dict[str, EtcdEntry]]:
        """The view in etcd, and the keys that it was made from."""
        while True:
            known = self._views.current
            revision, entries = etcd.read_all()
            registry = _registry(entries)
            if registry and not _went_back(known, registry, revision):
                view = View(registry=registry, members=_members(entries), members_revision=revision)
                return view, entries
            # etcd is new, wiped or restored from a backup. What was invalidated must stay so, and
            # only a new id makes clients and agents accept revisions that start over.
            successor = new_registry()
            if known.registry.id:
                log.warning("etcd has lost the registry; writing back the last one known")
                successor.CopyFrom(known.registry)
                successor.id = new_registry().id
            self._swap(etcd, successor, revision, entries)

    def _watch(self) -> None:
        etcd, complaint = EtcdClient(self._config), ""
        while not self._closed.is_set():
            try:
                view, _ = self._read(etcd)
                if complaint:
                    log.info("etcd answers again")
                complaint = ""
                self._loop.call_soon_threadsafe(self._publish, view)
                etcd.wait_for_change(view.members_revision)
                self._closed.wait(0.01)
            except KvatlasError as error:
                if not complaint:
                    log.warning("going on with the last registry and servers: %s", error)
                complaint, self._failed_at = str(error), time.monotonic()
                self._closed.wait(_RETRY_S)
            except RuntimeError:
                return  # the loop has closed

    def _publish(self, view: View) -> None:
        known = self._views.current
        # When etcd was frozen or cut off, every lease runs out though every server is well. Shards
        # should not move for that, and a list without servers would mean a lone server.
        if not view.members or time.monotonic() - self._failed_at < _REJOIN_S:
            servers = {server.address: server for server in (*known.members, *view.members)}
            view = View(
                registry=view.registry,
                members=[servers[address] for address in sorted(servers)],
                members_revision=view.members_revision,
            )
        if view.registry != known.registry or view.members != known.members:
            self._views.adopt(view)


def _went_back(known: View, registry: Registry, revision: int) -> bool:
    # A lower revision counts even under another id: a server that has just started knows no
    # registry, and may have written an empty one first.
    if registry.revision < known.registry.revision:
        return True
    return registry.id == known.registry.id and revision < known.members_revision


def _registry(entries: dict[str, EtcdEntry]) -> Registry | None:
    return decode(entries[_REGISTRY].value, "etcd") if _REGISTRY in entries else None


def _members(entries: dict[str, EtcdEntry]) -> list[Member]:
    return [
        Member(address=key.removeprefix(MEMBERS), leaving=entry.value == LEAVING)
        for key, entry in entries.items()
        if key.startswith(MEMBERS)
    ]
