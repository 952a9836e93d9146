"""Stores a change of the registry, and waits until every server with a lease has applied it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvatlas import KvatlasError, UnavailableError
from kvatlas_proto.v1.admin_pb2 import ChangeResponse
from kvatlas_proto.v1.registry_pb2 import PoolRecord, Registry
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.registry.views import Change, RegistryStore, Views

Edit = Callable[[PoolRecord, int], None]  # gets the pool's entry and the new revision

_CALL_S = 1.0
_LONGEST_WAIT_S = 20.0  # several leases


@dataclass
class Committer:
    views: Views
    servers: Servers
    store: RegistryStore = field(init=False)  # set once it is open, before any call is served

    async def commit(self, model: str, nodes: Iterable[str], edit: Edit) -> ChangeResponse:
        """`nodes` are those that the edit affects."""
        return await self.commit_change(nodes, lambda r: edit(r.pools[model], r.revision))

    async def commit_change(self, nodes: Iterable[str], change: Change) -> ChangeResponse:
        """Of any number of pools."""

        async def write() -> Registry:
            registry = await self.store.update(change)
            self.views.adopt_registry(registry)
            return registry

        # A caller who hangs up must not leave a change stored and not obeyed.
        registry = await asyncio.shield(write())
        others = list(self.servers.links)
        heard = await asyncio.gather(*(self._tell(address, registry) for address in others))
        return ChangeResponse(
            stamp={"registry_id": registry.id, "revision": registry.revision},
            nodes=nodes,
            unacknowledged=[address for address, ok in zip(others, heard, strict=True) if not ok],
        )

    async def _tell(self, address: str, registry: Registry) -> bool:
        """True once the server obeys the registry, False once it has lost its lease."""
        deadline = time.monotonic() + _LONGEST_WAIT_S
        while address in self.servers.links:
            try:
                stamp = await self.servers.call(
                    address, lambda stub, **options: stub.Adopt(registry, **options), _CALL_S
                )
                if stamp.registry_id == registry.id:
                    return True
                cause = "it has another registry"
            except KvatlasError as error:
                cause = str(error)
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"the change is stored, but server {address} has neither acknowledged it nor "
                    f"lost its lease: {cause}"
                )
            await asyncio.sleep(0.1)
        return False
