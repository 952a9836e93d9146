"""How the admission modes differ."""

from math import inf
from typing import Final, NamedTuple

from kvatlas_core.admission.by_arrival import ByArrival
from kvatlas_core.admission.by_prefix import ByPrefix
from kvatlas_core.admission.pacing import Pacing
from kvatlas_core.admission.queued_request import QueueOrder
from kvatlas_core.admission.recomputation import Recomputation
from kvatlas_core.admission.thrash_control import ThrashControl
from kvatlas_core.admission.throttle import Throttle
from kvatlas_core.placement.policy import Placer
from kvatlas_core.placement.settings import Admission


class Mode(NamedTuple):
    queues: bool = True
    # It refuses a request that cannot wait. If not, it sends that request on.
    refuses: bool = True
    # A node is ready for another request this long before its prefill queue ends.
    lead_ms: float = 100.0
    # It queues requests by an assumed prefill speed, until the real one has been measured.
    assumes_speed: bool = True
    # If above 0, requests are ordered by prefix, and a second of waiting counts as this many
    # seconds less prefill.
    ageing: float = 0.0
    # Others may overtake a request until it has waited this multiple of its turn by arrival.
    patience: float = inf

    def new_order(self, tokens_per_s: float) -> QueueOrder:
        return ByPrefix(tokens_per_s, self.ageing) if self.ageing else ByArrival()


MODES: Final = {
    # It leaves engines more of a queue, since it must never make one wait for work.
    Admission.AUTO: Mode(
        refuses=False, lead_ms=500.0, assumes_speed=False, ageing=0.01, patience=1.5
    ),
    Admission.OFF: Mode(queues=False),
    Admission.FAIR: Mode(),
    Admission.AGENTS: Mode(),
    Admission.BATCH: Mode(ageing=0.002),
}


def new_throttle(placer: Placer, recomputation: Recomputation) -> Throttle:
    if placer.settings.admission is Admission.AUTO:
        return Pacing(placer.fleet, placer.estimates)
    if placer.settings.admission is Admission.AGENTS:
        return ThrashControl(placer.estimates, recomputation)
    return Throttle()
