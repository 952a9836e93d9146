"""Completes the events of the slower tiers with what the engine's settings say of them."""

from dataclasses import dataclass

from msgspec.structs import replace

from kvatlas_agent.config import TIER_TTL_S
from kvatlas_agent.events.decode import Cleared, Event, Stored
from kvatlas_core.index.planes import Tier
from kvatlas_engines.discovery import Offloading

# The media names of LMCache, Mooncake and file tiers. Upper-case `CPU` is the engine's own memory.
USUALLY_SHARED = frozenset({"cpu", "DISK", "STORAGE"})


@dataclass(frozen=True, kw_only=True)
class Tiers(Offloading):
    ttl_s: float = TIER_TTL_S

    @property
    def changes_events(self) -> bool:
        return bool(self.shared_media or self.backs_up_cpu or self.names_whole_chunks)

    def chunk(self, block_size: int) -> int:
        """The chunk size in tokens, or 0 if only the events give it."""
        return self.chunk_tokens or self.chunk_blocks * block_size

    def complete(self, events: list[Event], block_sizes: dict[int, int]) -> list[Event]:
        """The events, with what they omit filled in from the settings.

        `block_sizes` is by group.
        """
        completed: list[Event] = []
        for event in events:
            completed.append(event)
            if isinstance(event, Cleared) or not event.tier:
                continue
            if event.medium in self.shared_media:
                event.tier = Tier.EXTERNAL
            if not isinstance(event, Stored):
                continue
            if self.names_whole_chunks and not event.block_size:
                event.block_size = self.chunk(block_sizes.get(event.group, 0))
            if self.backs_up_cpu and event.tier is Tier.CPU:
                completed.append(replace(event, tier=Tier.EXTERNAL))
        return completed
