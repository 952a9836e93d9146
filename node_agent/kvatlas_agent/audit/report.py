"""What an audit found. `kvatlas audit --json` prints these fields."""

from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from kvatlas_agent.audit.ledger import Ledger
from kvatlas_agent.audit.totals import EngineTotals
from kvatlas_agent.node import AgentNode
from kvatlas_core.naming import some_of
from kvatlas_engines.discovery import Total

_HOURS_A_MONTH = 730


class Prices(NamedTuple):
    node_price_per_hour: float | None = None
    prefill_tokens_per_s: float | None = None  # of one node; by default as the engines' timers say


class Waste(Struct):
    """Prefill that need not have been computed. A field is None if it could not be worked out."""

    node_seconds: float | None = None
    cost_per_month: float | None = None


class PoolReport(Struct, kw_only=True):
    model: str
    nodes: int
    cache_tokens: int  # of all its GPUs together; 0 if unknown
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float | None
    # With each block on one node only, and each request sent to where its prefix is.
    reachable_hit_rate: float | None
    cached_elsewhere_tokens: int
    cached_elsewhere: Waste
    evicted_tokens: int
    evicted: Waste
    # Those of the evicted tokens that there was room for, but for copies of other blocks.
    crowded_out_tokens: int
    # The `cache_tokens` that would have kept this much of the evicted tokens, under such routing.
    cache_tokens_to_keep_half: int | None
    cache_tokens_to_keep_nine_tenths: int | None
    prefill_tokens_per_s: float | None
    unseen: list[str]


class AuditReport(Struct):
    ended_at: datetime
    duration_s: float
    node_price_per_hour: float | None
    pools: list[PoolReport]
    unseen: list[str]


def pool_report(
    ledger: Ledger,
    nodes: Sequence[AgentNode],
    engines: Sequence[EngineTotals],
    duration_s: float,
    prices: Prices,
) -> PoolReport:
    work = {total: sum(engine.growth[total] for engine in engines) for total in Total}
    prompt, node_count = round(work[Total.PROMPT_TOKENS]), len({node.name for node in nodes})
    cached = min(round(work[Total.CACHED_TOKENS]), prompt)
    speed = prices.prefill_tokens_per_s
    if not speed and work[Total.PREFILL_SECONDS] and work[Total.TIMED_TOKENS]:
        # Requests that share a step each count its time, but no node works more than full time.
        least = (prompt - cached) / node_count / duration_s
        speed = max(work[Total.TIMED_TOKENS] / work[Total.PREFILL_SECONDS], least)

    def waste(tokens: int) -> Waste:
        if not speed:
            return Waste()
        price, nodes_wasted = prices.node_price_per_hour, tokens / speed / duration_s
        return Waste(tokens / speed, price and nodes_wasted * price * _HOURS_A_MONTH)

    by_size = ledger.evicted_by_size
    crowded_out = sum(tokens for size, tokens in by_size.items() if size <= ledger.capacity_tokens)
    reachable = min(cached + ledger.cached_elsewhere_tokens + crowded_out, prompt)
    return PoolReport(
        model=nodes[0].spec.model,
        nodes=node_count,
        cache_tokens=ledger.capacity_tokens,
        prompt_tokens=prompt,
        cached_tokens=cached,
        hit_rate=cached / prompt if prompt else None,
        reachable_hit_rate=reachable / prompt
        if prompt and not all(map(_is_unheard, nodes))
        else None,
        cached_elsewhere_tokens=ledger.cached_elsewhere_tokens,
        cached_elsewhere=waste(ledger.cached_elsewhere_tokens),
        evicted_tokens=ledger.evicted_tokens,
        evicted=waste(ledger.evicted_tokens),
        crowded_out_tokens=crowded_out,
        cache_tokens_to_keep_half=_size_to_keep(ledger, 0.5),
        cache_tokens_to_keep_nine_tenths=_size_to_keep(ledger, 0.9),
        prefill_tokens_per_s=speed,
        unseen=_unseen(ledger, nodes, engines, prompt, bool(speed)),
    )


def _is_unheard(node: AgentNode) -> bool:
    return bool(node.unheard_reason) and not node.counts["batches"]


def _size_to_keep(ledger: Ledger, share: float) -> int | None:
    sizes, wanted = sorted(ledger.evicted_by_size), share * ledger.evicted_by_size.total()
    kept = accumulate(ledger.evicted_by_size[size] for size in sizes)
    return next((size for size, tokens in zip(sizes, kept, strict=True) if tokens >= wanted), None)


def _unseen(
    ledger: Ledger,
    nodes: Sequence[AgentNode],
    engines: Sequence[EngineTotals],
    prompt_tokens: int,
    has_speed: bool,
) -> list[str]:
    by_node: dict[str, Callable[[AgentNode], object]] = {
        "No KV events were heard from {}, so their waste is not counted.": _is_unheard,
        "The caches of {} were already warm. The audit assumes that all which they held before is "
        "one shared prefix, so the waste may be too high or too low until they have turned over.": (
            lambda node: node.mirror.guessed_parents
        ),
        "Events of {} were lost, so some of their waste is not counted.": lambda node: (
            node.counts["losses"]
            and node.mirror.guessed_parents == 0
            and not node.counts["restarts"]
        ),
        "The engines of {} were down at the end.": lambda node: node.down_reason,
        "Some events of {} could not be read.": lambda node: (
            node.counts["unreadable"] or node.mirror.state.passed_over
        ),
        "The engines of {} restarted. What they lost does not count as evicted.": lambda node: (
            node.counts["restarts"]
        ),
    }
    notes = [
        sentence.format(some_of(names))
        for sentence, applies in by_node.items()
        if (names := sorted({node.name for node in nodes if applies(node)}))
    ]
    if unread := sum(not engine.was_read for engine in engines):
        notes.append(f"The hit rate leaves out {unread} of the engines, which have no /metrics.")
    elif not prompt_tokens:
        notes.append("The engines counted no prompts.")
    if prompt_tokens and not has_speed:
        notes.append("The engines do not time their prefill. Give --prefill-tokens-per-s.")
    if ledger.sampled_share < 1:
        notes.append(f"The waste is estimated from one block in {1 / ledger.sampled_share:.0f}.")
    if prompt_tokens:
        notes.append("A prompt whose last use was evicted before the audit began counts as new.")
    return notes
