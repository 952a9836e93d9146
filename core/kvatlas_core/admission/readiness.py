"""Whether a pool's nodes could start a request now, and if not, how soon."""

from math import inf
from typing import Final

from kvatlas_core.admission.modes import Mode
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Role
from kvatlas_core.placement.estimates import Estimates
from kvatlas_core.placement.filters import barred

# After a failover, releases pause for this long, so that the requests that were queued on the other
# server can arrive here and take their places in line.
_FAILOVER_PAUSE_S: Final = 0.5


class Readiness:
    def __init__(self, fleet: Fleet, estimates: Estimates, mode: Mode) -> None:
        self.mode = mode
        self._fleet, self._estimates = fleet, estimates
        self._paused_until = self._last_failover_at = -inf

    @property
    def is_out(self) -> bool:
        """Whether the pool can serve nothing, as at zero replicas or while its engine restarts."""
        return self._fleet.derived("out", self._is_out)

    def note_failover(self, now: float) -> None:
        """A request has come that another server had queued."""
        if now - self._last_failover_at > 4 * _FAILOVER_PAUSE_S:
            self._paused_until = now + _FAILOVER_PAUSE_S
        self._last_failover_at = now

    def could_start(self, mask: bytes, new_tokens: int, now: float) -> bool:
        if not self.mode.queues:
            return any(mask)
        return now >= self._paused_until and not self.soonest_s(mask, new_tokens, now)

    def could_any_start(self, reserved: int, now: float) -> bool:
        """Whether any node outside this mask is ready for a prompt, however short."""
        rest = self._fleet.derived("prefill nodes", self._prefill_nodes) & ~reserved
        return self.could_start(rest.to_bytes(self._fleet.index.slots, "little"), 0, now)

    def soonest_s(self, mask: bytes, new_tokens: int, now: float) -> float:
        estimates, mode = self._estimates, self.mode
        has_speed = mode.assumes_speed or estimates.knows_speed
        by_engine = estimates.averages.reported < 0.5 or not has_speed
        quotes = estimates.quotes(now)
        return quotes.soonest_ms(mask, new_tokens, now, mode.lead_ms, by_engine) / 1000

    def _is_out(self) -> bool:
        nodes = self._fleet.nodes.values()
        roles = {node.info.role for node in nodes if not barred(node.health)}
        return not (Role.BOTH in roles or roles == {Role.PREFILL, Role.DECODE})

    def _prefill_nodes(self) -> int:
        """The mask of the nodes that take new prompts.

        Other nodes, such as decode nodes, may look idle, but that is no reason to search the queue.
        """
        nodes = [
            node
            for node in self._fleet.nodes.values()
            if node.info.role is not Role.DECODE
            and not barred(node.health)
            and node not in self._fleet.busy
        ]
        return sum(1 << 8 * n.slot for n in nodes if n.health.on_trial or not n.health.ejected)
