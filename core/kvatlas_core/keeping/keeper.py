"""Decides which marked prefixes to renew, and when.

Only routers have a prefix's tokens, so they send the renewals. Each asks a few times a second which
of the prefixes that it holds are due, and which it can forget.
"""

from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum, auto
from typing import Final, NamedTuple

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Eviction, Node, Role
from kvatlas_core.fleet.request import MARK_TOKENS, Mark, Request, sampled_keys
from kvatlas_core.keeping.payoff import Payoff
from kvatlas_core.keeping.recency import Recency

_MAX_PREFIXES: Final = 8_192
_MAX_IDLE_TENANTS: Final = 1_024  # without marks, whose balances are still remembered
_MOST_OF_A_NODE: Final = 0.4  # of its room, for all tenants together
_RENEWAL_COST: Final = 0.01  # to that of computing the prefix
_FOLLOWED_ROUNDS: Final = 4  # for how long a dropped prefix is watched for a return
_HELD_S: Final = 5.0  # a router that has not asked about a prefix for this long has lost it
_SWEEP_S: Final = 5.0
# A priority cannot be taken back, so it is at most this many turnovers of the caches ahead.
_LEAD_TURNOVERS: Final = 4


class KeepState(Enum):
    """Each time that a prefix comes near eviction, it becomes DUE or DROPPED, or stays KEPT while
    its priority lasts. A request that uses it makes it RECENT."""

    RECENT = auto()  # the engine keeps it anyway
    DUE = auto()  # it becomes KEPT when a router has been told to renew it
    KEPT = auto()
    DROPPED = auto()  # left to be evicted


class Renewal(NamedTuple):
    id: int
    node: Node
    lora: str
    lead_s: float  # how far ahead of the retention clock its priority is to be


class MarkedPrefix:
    state: KeepState = KeepState.RECENT
    is_reused: bool = False
    old_tokens: int = 0  # its part that no other prompt keeps cached; 0 while it is RECENT
    hits_per_old_token: float = 0.0  # its node's, when it was last used or charged
    rounds: int = 0  # how often it has come near eviction since its last use
    dropped_rounds: int = 0
    priority_ends_at: float = 0.0

    def __init__(self, keys: list[int], request: Request, node: Node, now: float) -> None:
        self.keys, self.id, self.tokens = keys, keys[-1], len(keys) * MARK_TOKENS
        self.tenant, self.lora, self.node = request.tenant, request.lora, node
        self.expires_at = self.held_at = now

    @property
    def kept_tokens(self) -> int:
        return self.old_tokens if self.state in (KeepState.DUE, KeepState.KEPT) else 0


class Keeper:
    def __init__(self, fleet: Fleet) -> None:
        self.budget = 0.0  # in tokens, for each tenant
        self._fleet = fleet
        self._prefixes: OrderedDict[int, MarkedPrefix] = OrderedDict()  # the oldest mark first
        self._payoffs: dict[str, Payoff] = {}
        # Of the prefixes that were really kept. Among many tenants some are ahead by luck, and this
        # stops them when keeping loses as a whole.
        self._pools_payoff = Payoff()
        self._marking_tenants = 0
        self._recencies: dict[Node, Recency] = {}  # of the nodes that have marked prefixes
        self._kept_by_node: dict[Node, int] = {}
        self._swept_at = 0.0

    def ran(self, request: Request, node: Node, output_tokens: int, now: float) -> None:
        """Call it when a request has ended, and its booking is closed."""
        if not (request.marks or self._prefixes):
            return
        keys = sampled_keys(request.keys)
        used = [self._prefixes[key] for key in dict.fromkeys(keys) if key in self._prefixes]
        for prefix in used:
            self._credit(prefix, now)
            self._set(prefix, KeepState.RECENT, 0)
            prefix.is_reused, prefix.node, prefix.rounds, prefix.dropped_rounds = True, node, 0, 0
        marks = request.marks if self.budget and _can_keep(node) else ()
        marked = [self._mark(mark, keys, request, node, now) for mark in marks]
        if recency := self._recency_of(node, create=bool(used or marked)):
            other_tokens = request.tokens % MARK_TOKENS + output_tokens
            recency.use(keys, other_tokens, _room(node))
            for prefix in (*used, *marked):
                prefix.hits_per_old_token = recency.hits_per_old_token
        self._replace_earlier_turns(used, marked)
        while len(self._prefixes) > _MAX_PREFIXES:
            self._forget(self._least_needed())
        self.review(node, now)

    def review(self, node: Node, now: float) -> None:
        """Call it when a node has taken on a request, which may push prefixes out."""
        if not (recency := self._recencies.get(node)):
            return
        near: set[MarkedPrefix] = set()
        for generation in recency.age(_room(node)):
            for key in generation.keys | generation.followed:
                if (prefix := self._prefixes.get(key)) and prefix.node is node:
                    is_dropped = prefix.state is KeepState.DROPPED
                    if key in (generation.followed if is_dropped else generation.keys):
                        near.add(prefix)
        # Renewing a prefix renews the shorter ones within it.
        for prefix in sorted(near, key=lambda each: (-each.tokens, each.id)):
            self._decide(prefix, recency, now)

    def renewals(
        self, held: Iterable[int], turnover_s: float, now: float
    ) -> tuple[list[Renewal], list[int]]:
        """Of the prefixes that a router holds, those to renew now and those to forget."""
        due, released = [], []
        for key in held:
            prefix = self._prefixes.get(key)
            if not (prefix and self._is_wanted(prefix, now)):
                released.append(key)
                continue
            prefix.held_at = now
            if prefix.state is KeepState.DUE:
                self._set(prefix, KeepState.KEPT, prefix.old_tokens)
                lead_s = 0.0
                if prefix.node.info.engine.eviction is Eviction.PRIORITY:
                    lead_s = min(prefix.expires_at - now, _LEAD_TURNOVERS * turnover_s)
                prefix.priority_ends_at = now + lead_s
                due.append(Renewal(key, prefix.node, prefix.lora, lead_s))
        return due, released

    def would_keep(self, tenant: str, now: float) -> bool:
        """Whether a new mark of this tenant's is likely to be honoured."""
        payoff = self._payoffs.get(tenant) or Payoff()
        return payoff.marked_tokens < self.budget and self._pays(payoff, False, now)

    def tick(self, now: float) -> None:
        if now - self._swept_at < _SWEEP_S or not self._payoffs:
            return
        self._swept_at = now
        for prefix in list(self._prefixes.values()):
            if now >= prefix.expires_at or self._fleet.nodes.get(prefix.node.id) is not prefix.node:
                self._forget(prefix)
        nodes = {prefix.node for prefix in self._prefixes.values()}
        self._recencies = {node: self._recencies[node] for node in nodes}
        self._kept_by_node = {node: self._kept_by_node.get(node, 0) for node in nodes}
        idle = [tenant for tenant, payoff in self._payoffs.items() if not payoff.marked_tokens]
        for tenant in idle[:-_MAX_IDLE_TENANTS]:
            del self._payoffs[tenant]

    def _mark(
        self, mark: Mark, keys: list[int], request: Request, node: Node, now: float
    ) -> MarkedPrefix:
        keys = keys[: mark.tokens // MARK_TOKENS]
        if not (prefix := self._prefixes.get(keys[-1])):
            prefix = self._prefixes[keys[-1]] = MarkedPrefix(keys, request, node, now)
            payoff = self._payoffs[prefix.tenant] = self._payoffs.get(prefix.tenant) or Payoff()
            self._marking_tenants += not payoff.marked_tokens
            payoff.marked_tokens += prefix.tokens
        prefix.expires_at, prefix.held_at = max(prefix.expires_at, now + mark.lifetime_s), now
        self._prefixes.move_to_end(prefix.id)
        return prefix

    def _replace_earlier_turns(self, used: list[MarkedPrefix], marked: list[MarkedPrefix]) -> None:
        """A conversation moves its mark on with each turn."""
        for earlier in (prefix for prefix in used if prefix not in marked):
            for later in marked:
                if later.tokens > earlier.tokens and later.expires_at >= earlier.expires_at:
                    later.is_reused = True
                    self._forget(earlier)
                    break

    def _credit(self, prefix: MarkedPrefix, now: float) -> None:
        """For a prefix that is used again, unless the engine would still have had it."""
        recency = self._recencies.get(prefix.node)
        if not (recency and prefix.old_tokens):
            return
        if prefix.rounds > 1 or recency.would_be_gone(prefix.id, _room(prefix.node)):
            self._settle(prefix, prefix.old_tokens, now)

    def _settle(self, prefix: MarkedPrefix, tokens: float, now: float) -> None:
        self._payoffs[prefix.tenant].add(tokens, prefix.is_reused, self.budget, now)
        if prefix.kept_tokens:
            self._pools_payoff.add(tokens, prefix.is_reused, self.budget, now)

    def _decide(self, prefix: MarkedPrefix, recency: Recency, now: float) -> None:
        """Charge a prefix that is near eviction for another round, and keep it if that pays."""
        if now >= prefix.expires_at or prefix.dropped_rounds >= _FOLLOWED_ROUNDS:
            self._forget(prefix)
            return
        old_tokens = prefix.old_tokens if prefix.dropped_rounds else recency.old_tokens(prefix.keys)
        price = recency.hits_per_old_token - prefix.hits_per_old_token
        prefix.hits_per_old_token = recency.hits_per_old_token
        if not old_tokens:
            self._set(prefix, KeepState.RECENT, 0)
            return
        prefix.rounds += 1
        self._settle(prefix, -price * old_tokens, now)
        is_held = now - prefix.held_at < _HELD_S and prefix.state is not KeepState.DUE
        if now < prefix.priority_ends_at:
            self._set(prefix, KeepState.KEPT, old_tokens)
        elif self._fits(prefix, old_tokens) and is_held and self._is_wanted(prefix, now):
            if not prefix.kept_tokens:
                self._pools_payoff.add(-price * old_tokens, prefix.is_reused, self.budget, now)
            self._set(prefix, KeepState.DUE, old_tokens)
            self._settle(prefix, -_RENEWAL_COST * old_tokens, now)
        else:
            self._set(prefix, KeepState.DROPPED, old_tokens)
            prefix.dropped_rounds += 1
            recency.follow(prefix.id)
            return
        recency.renew(prefix.keys, _room(prefix.node))

    def _fits(self, prefix: MarkedPrefix, tokens: int) -> bool:
        """Whether its tenant's budget and its node have room to keep this much of it."""
        more, node = tokens - prefix.kept_tokens, prefix.node
        on_node = self._kept_by_node.get(node, 0) + more
        is_in_budget = self._payoffs[prefix.tenant].kept_tokens + more <= self.budget
        return is_in_budget and on_node <= _MOST_OF_A_NODE * _room(node)

    def _is_wanted(self, prefix: MarkedPrefix, now: float) -> bool:
        if now >= prefix.expires_at or prefix.dropped_rounds or not _can_keep(prefix.node):
            return False
        return self._pays(self._payoffs[prefix.tenant], prefix.is_reused, now)

    def _pays(self, payoff: Payoff, is_reused: bool, now: float) -> bool:
        for_all = self._pools_payoff.pays(is_reused, self.budget, 1, now)
        return for_all and payoff.pays(is_reused, self.budget, self._marking_tenants, now)

    def _set(self, prefix: MarkedPrefix, state: KeepState, old_tokens: int) -> None:
        before = prefix.kept_tokens
        prefix.state, prefix.old_tokens = state, old_tokens
        if more := prefix.kept_tokens - before:
            self._payoffs[prefix.tenant].kept_tokens += more
            self._kept_by_node[prefix.node] = self._kept_by_node.get(prefix.node, 0) + more

    def _forget(self, prefix: MarkedPrefix) -> None:
        self._set(prefix, KeepState.DROPPED, 0)
        del self._prefixes[prefix.id]
        payoff = self._payoffs[prefix.tenant]
        payoff.marked_tokens -= prefix.tokens
        self._marking_tenants -= not payoff.marked_tokens

    def _least_needed(self) -> MarkedPrefix:
        """The oldest that is not being kept, so that a flood of marks displaces none that is."""
        for _ in range(len(self._prefixes)):
            if not (oldest := next(iter(self._prefixes.values()))).kept_tokens:
                break
            self._prefixes.move_to_end(oldest.id)
        return oldest

    def _recency_of(self, node: Node, create: bool) -> Recency | None:
        if create and node not in self._recencies:
            self._recencies[node] = Recency()
        return self._recencies.get(node)


def _room(node: Node) -> int:
    """The tokens of its cache that running and queued requests leave for unused blocks."""
    load = node.load
    in_use = load.held_tokens - load.shared_tokens + int(load.unbooked_tokens)
    return max(load.size_tokens - max(in_use, 0), load.size_tokens // 8, 1)


def _can_keep(node: Node) -> bool:
    health, info = node.health, node.info
    takes_requests = health.trusted and not (health.drained or health.ejected)
    return takes_requests and info.role is Role.BOTH and not info.engine.no_events
