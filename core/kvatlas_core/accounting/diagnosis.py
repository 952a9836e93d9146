"""Names the cause of each prompt's miss, and ranks what changing prompts cost."""

from collections import OrderedDict
from typing import Final, NamedTuple

from kvatlas_core.accounting.split import Split
from kvatlas_core.accounting.turns import EarlierTurn, Turns, first_difference, only_asks_anew
from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.miss import NOTABLE_TOKENS, Cause, Comparison, Miss
from kvatlas_core.fleet.rates import FadingRate
from kvatlas_core.fleet.request import Request

_MEMORY_S: Final = 600.0
_TENANTS: Final = 1_024
_LEAST_PROMPTS: Final = 0.5  # a change is listed until its count has faded below this


class ChangeCost(NamedTuple):
    tenant: str
    part: str  # "system", "tools" or "messages"; empty if it is not known
    share: float  # of the tenant's prompts
    tokens_per_hour: float


class _TenantChanges:
    def __init__(self) -> None:
        self.prompts = FadingRate(_MEMORY_S)
        self.by_part: dict[str, tuple[FadingRate, FadingRate]] = {}  # prompts and tokens


class Diagnosis:
    def __init__(self, grain: int) -> None:
        self._grain = grain
        self._turns = Turns()
        self._tenants: OrderedDict[str, _TenantChanges] = OrderedDict()

    def compare(self, request: Request, split: Split) -> Comparison:
        """With the turn that the request names. Call it before `miss`."""
        turn = self._turns.named(request.tenant, request.compared_turn)
        return _compare(request, turn, split) if turn else Comparison("", 0, 0)

    def miss(self, booking: Booking, split: Split) -> Miss | None:
        """Call it once for each placement. None if all is cached that can be."""
        request, expected = booking.request, booking.expected_tokens
        block_tokens = booking.node.block_grains * self._grain
        # An engine reuses only whole blocks, so less than one proves nothing.
        largest = Miss(Cause.NEW, max(NOTABLE_TOKENS, block_tokens) - 1)
        if split.best - expected > largest.tokens:
            largest = Miss(Cause.PASSED_OVER, split.best - expected)
        if split.seen - split.best > largest.tokens:
            cause = Cause.INVALIDATED if split.invalidated else Cause.EVICTED
            largest = Miss(cause, split.seen - split.best)
        if request.parts or request.session:
            change = self._change(request, split, block_tokens)
            self._count(request.tenant, change, booking.placed_at)
            self._turns.record(request)
            if change and change.tokens > largest.tokens:
                largest = change
        if largest.cause is not Cause.NEW:
            return largest
        missed = request.tokens - expected
        return (
            Miss(Cause.NEW, missed) if missed > block_tokens or (missed and not expected) else None
        )

    def costs(self, now: float) -> list[ChangeCost]:
        """The dearest first, over about the last ten minutes."""
        costs = [
            ChangeCost(tenant, part, count / changes.prompts.faded(now), tokens.per_s(now) * 3600)
            for tenant, changes in self._tenants.items()
            for part, (prompts, tokens) in changes.by_part.items()
            if (count := prompts.faded(now)) >= _LEAST_PROMPTS
        ]
        return sorted(costs, key=lambda cost: -cost.tokens_per_hour)

    def _change(self, request: Request, split: Split, block_tokens: int) -> Miss | None:
        if not (turn := self._turns.before(request)):
            return None
        changed_at, missed, _ = _compare(request, turn, split)
        if (
            changed_at
            and turn.parts
            and request.parts
            and only_asks_anew(turn.parts, request.parts)
        ):
            return None
        # Without a part to name, the loss must be more than a sampled prefix could be off by.
        least = NOTABLE_TOKENS if changed_at else NOTABLE_TOKENS + block_tokens
        if not changed_at and split.seen > split.best:
            least += split.seen // 8
        return Miss(Cause.CHANGED, missed, changed_at) if missed >= least else None

    def _count(self, tenant: str, change: Miss | None, now: float) -> None:
        if (changes := self._tenants.get(tenant)) is None:
            changes = self._tenants[tenant] = _TenantChanges()
            if len(self._tenants) > _TENANTS:
                self._tenants.popitem(last=False)
        self._tenants.move_to_end(tenant)
        changes.prompts.add(1, now)
        if change:
            part = change.changed_at.partition("[")[0]
            if part not in changes.by_part:
                changes.by_part[part] = FadingRate(_MEMORY_S), FadingRate(_MEMORY_S)
            prompts, tokens = changes.by_part[part]
            prompts.add(1, now)
            tokens.add(change.tokens, now)


def _compare(request: Request, turn: EarlierTurn, split: Split) -> Comparison:
    changed_at = first_difference(turn.parts, request.parts) if turn.parts and request.parts else ""
    missed = min(turn.tokens, request.tokens) - max(split.seen, split.best)
    return Comparison(changed_at, max(missed, 0), max(turn.tokens, 1))
