"""The registry and server list that this server obeys, and who must hear when they change."""

from collections.abc import Callable
from typing import Protocol

from kvatlas.transport.views import newest_view
from kvatlas_proto.v1.registry_pb2 import Registry, View
from kvatlas_proto.v1.types_pb2 import Stamp

# Edits a copy of the registry whose revision is already the new one. It may run more than once.
Change = Callable[[Registry], None]


class RegistryStore(Protocol):
    async def update(self, change: Change) -> Registry:
        """Store a change durably. Raises UnavailableError if it cannot."""


class Views:
    def __init__(self) -> None:
        self.current = View()
        self.stamp = Stamp()
        self.listeners: dict[Callable[[View], None], None] = {}  # a set that keeps its order

    def adopt(self, heard: View) -> None:
        view = newest_view(self.current, heard)
        if view is not self.current:
            self.current = view
            self.stamp = Stamp(registry_id=view.registry.id, revision=view.registry.revision)
            for listener in list(self.listeners):
                listener(view)

    def adopt_registry(self, registry: Registry) -> None:
        """Adopt a newer revision of the same registry. Only the store may switch to another id."""
        if registry.id == self.current.registry.id:
            self.adopt(View(registry=registry))
