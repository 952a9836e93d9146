"""What a simulation runs on."""

from dataclasses import dataclass, field

from kvatlas_core.placement.settings import Settings
from kvatlas_sim.scheduler import Hardware
from kvatlas_sim.trace import Job


@dataclass(frozen=True, slots=True)
class Setup:
    nodes: int = 8
    hardware: Hardware = field(default_factory=Hardware)
    speeds: tuple[float, ...] = (1.0,)  # relative, dealt to the nodes in turn
    event_delay_s: float = 0.02
    seed: int = 0
    settings: Settings = field(default_factory=Settings)  # of kvatlas; baselines have none
    # How long any request may be queued. By default that is a router's usual minute under `auto`,
    # and a day under the modes that would then refuse it.
    wait_s: float | None = None
    clients: int = 0  # in a closed loop; 0 keeps the trace's own times
    streamed_share: float = 1.0  # of the replies; a router sees no first token of the others
    # How often the queue is checked if no report comes first. The server uses the same interval.
    release_interval_s: float = 0.05

    def fits(self, job: Job) -> bool:
        """An engine refuses a request that is larger than its whole cache."""
        return job.tokens + job.output_tokens <= self.hardware.cache_tokens
