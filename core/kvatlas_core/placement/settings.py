"""What an operator may set for a pool. The defaults need no tuning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from kvatlas_core.placement.weights import Weights


class Admission(StrEnum):
    AUTO = "auto"  # queue only where that helps, and reject nothing
    OFF = "off"
    FAIR = "fair"  # queue a request while no eligible node could start it soon
    AGENTS = "agents"  # like FAIR, and also throttle uncached requests while the pool thrashes
    BATCH = "batch"  # like FAIR, but requests that share a prefix are released together


@dataclass(frozen=True, slots=True)
class Settings:
    admission: Admission = Admission.AUTO
    max_share: float = 0.6
    keep_share: float = 0.15  # of the GPU caches, for one tenant's marked prefixes
    cached_token_fraction: float = 0.1  # of what any other token costs a tenant
    node_price_per_hour: float = 0.0
    weights: Weights = field(default_factory=Weights)
    cpu_tokens_per_s: float = 150_000.0
    disk_tokens_per_s: float = 30_000.0
    external_tokens_per_s: float = 20_000.0
    cross_zone_ms: float = 2.0
    zone_latencies: Mapping[frozenset[str], float] = field(default_factory=dict)

    def network_ms(self, zone: str, other_zone: str) -> float:
        """An unnamed zone is taken to be near everything."""
        if zone == other_zone or not zone or not other_zone:
            return 0.0
        return self.zone_latencies.get(frozenset((zone, other_zone)), self.cross_zone_ms)
