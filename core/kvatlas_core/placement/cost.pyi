from kvatlas_core.index import Match
from kvatlas_core.placement.demand import Demand
from kvatlas_core.placement.estimates import Estimates
from kvatlas_core.placement.offers import CostTerms
from kvatlas_core.placement.quotes import Quotes
from kvatlas_core.placement.settings import Settings

class Costs:
    """One request's cost on every slot. `mask` marks the eligible slots, and must not be empty."""

    def __init__(
        self,
        quotes: Quotes,
        match: Match,
        mask: bytes,
        network_ms: bytes,  # a double for each slot
        demand: Demand,
        estimates: Estimates,
        settings: Settings,
        now: float,
        decode_only: bool,
    ) -> None: ...
    def terms(self, slot: int) -> CostTerms: ...
    def total_ms(self, slot: int) -> float: ...
    def cheapest(self, count: int) -> list[int]:
        """The `count` cheapest slots in order. A tie goes to the one that stored less lately."""

    def underused(self) -> int:
        """A slot whose cache is underused, or else the cheapest slot.

        A slot qualifies if it has less of the prompt cached than the cheapest, is no further away,
        and has stored under half of its fair share. It wins if that shortfall, priced as the
        balance term prices an excess, makes up for its higher cost.
        """

    def by_hash(self, family: int, tolerance_ms: float) -> int:
        """Choose by rendezvous hashing among the slots that are nearly as cheap as the cheapest.

        A slot is left out if it has stored more than its fair share, or if it is worse than the
        cheapest in cached prefix, reload time or network latency.
        """
