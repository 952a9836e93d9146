"""Notices when an engine reloads a LoRA adapter under a name that it used before."""

from collections.abc import Mapping

from kvatlas_agent.events.decode import Stored
from kvatlas_agent.mirror.mirror import Mirror


class Reloads:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._paths: Mapping[str, str] = {}
        self._numbers: dict[str, int] = {}

    def listed(self, paths: Mapping[str, str]) -> bool:
        """Take the engine's list of adapters, each with its path. True if it has changed."""
        before, self._paths = self._paths, paths
        if before == paths:
            return False
        if unloaded := before.keys() - paths.keys():
            self._mirror.ban(unloaded)
        for name in unloaded:
            self._numbers.pop(name, None)
        # A changed path means a reload. The blocks are forgotten and not banned, because some may
        # already belong to the new adapter, and must be able to be learned again.
        for name in (name for name in before.keys() & paths.keys() if before[name] != paths[name]):
            self._mirror.forget_adapter(name)
        return True

    def stores(self, event: Stored) -> None:
        """Detect a reload between two listings, by the adapter number in a store event.

        Call it before the mirror applies the event.
        """
        name, number = event.lora, event.lora_id
        if name and number is not None and number > self._numbers.setdefault(name, number):
            self._numbers[name] = number
            self._mirror.ban({name})
