from kvatlas_core.index import Match
from kvatlas_core.placement.demand import Demand
from kvatlas_core.placement.estimates import Averages
from kvatlas_core.placement.offers import CostTerms
from kvatlas_core.placement.quotes import Quotes
from kvatlas_core.placement.settings import Settings

class Costs:
    """One request's cost on every slot. `mask` marks those to choose from; one at least."""

    def __init__(
        self,
        quotes: Quotes,
        match: Match,
        mask: bytes,
        network_ms: bytes,  # a double for each slot
        demand: Demand,
        averages: Averages,
        settings: Settings,
        now: float,
        decode_only: bool,
    ) -> None: ...
    def terms(self, slot: int) -> CostTerms: ...
    def total_ms(self, slot: int) -> float: ...
    def cheapest(self, count: int) -> list[int]:
        """Cheapest first; on a tie, the one that stored less."""

    def underused(self) -> int:
        """The cheapest slot, unless one with less of the prompt stored under half its fair share,
        and what it is short by, valued like an excess, makes up for its higher cost.
        """

    def by_hash(self, family: int, tolerance_ms: float) -> int:
        """The rendezvous choice among the slots that are nearly as cheap as the cheapest.

        Left out are those over their share, and those with less of the prompt or further from it.
        """
