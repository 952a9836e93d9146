"""What running a request on a node costs, in milliseconds. docs/placement.md gives the reasons.

A cost is a node's `quote` multiplied out with a request's `terms`. The compiled Survey does that
for every node at once, and index.pyi states how.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from kvatlas_core.load import NodeLoad
from kvatlas_core.node import Node
from kvatlas_core.prefixes import Prefix
from kvatlas_core.rates import DEFAULT_TOKENS_PER_MS
from kvatlas_core.settings import Settings

ASSUMED_CAPACITY_TOKENS = 250_000

# Weights are in tokens of prefill, so that they scale with the hardware.
_PER_RUNNING_REQUEST = 20.0
_PER_HELD_TOKEN = 0.03
_CROWDING = 2.0  # for each new token, on a node whose KV is all in use
_SHARED_STEP = 1.5  # for each token that lengthens the last step of the request ahead
_STEP_TOKENS = 8_192
_FOREIGN_PROMPT_TOKENS = 1_000
# This share of a queue counts until first tokens are reported, however long it should have taken.
_UNTIL_REPORTED = 0.4

_IDLE_PRICE = 0.1  # as a share of the full price
_FULL_PRICE_BUSY = 0.6  # the share of nodes with a queue at which the price is full
_HOT_DISCOUNT = 3.0  # for each node's worth of arrivals that reuse the prefix

_PRESSURE_BOUND = 1.15  # times the fair share of recently stored tokens
_PRESSURE_SLACK = 2.0  # prompts like this one
_PRESSURE_BASE, _PRESSURE_COLD = 0.05, 0.3
_PRESSURE_GROWTH = 20.0  # so that a small cache spills before it thrashes


class Cost(NamedTuple):
    queue_ms: float
    prefill_ms: float
    reload_ms: float
    network_ms: float
    decode_ms: float
    recompute_ms: float


class Offer(NamedTuple):
    total_ms: float
    node: Node
    cached_tokens: int
    cost: Cost


@dataclass(slots=True)
class Demand:
    """What a request asks of the pool, whichever node takes it."""

    tokens: int
    grain: int
    grains: int  # the longest overlap of any eligible node
    prefix: Prefix | None  # that overlap, if earlier requests reused it too
    share: float  # of the recent arrivals that did
    nodes: int  # eligible
    opens_conversation: bool  # nothing is cached of it but what many prompts share


@dataclass(slots=True)
class Pace:
    """What a pool has learned about its nodes as a whole."""

    tokens_per_ms: float = DEFAULT_TOKENS_PER_MS  # the prefill of a typical node
    turnover_ms: float = 2_500.0  # how much longer a request that is decoding will hold its KV
    busy: float = 0.0  # the share of nodes that recent arrivals found with a queue


def quote(load: NodeLoad) -> tuple[float, ...]:
    ms_per_token = 1 / load.prefill_tokens_per_ms
    foreign_tokens = load.foreign_waiting * _FOREIGN_PROMPT_TOKENS
    held_tokens = load.held_tokens + load.foreign_running * _FOREIGN_PROMPT_TOKENS
    running = load.bookings + load.foreign_running
    engine = load.engine
    if engine and engine.capacity_tokens:
        capacity = engine.capacity_tokens
        free = capacity - load.held_tokens - load.unbooked_tokens
        full = 1.0 if free < 0 else 1 - free / capacity if free < capacity else 0.0
    else:
        capacity, free = ASSUMED_CAPACITY_TOKENS, inf
        full = min(engine.kv_usage, 1.0) if engine and engine.kv_usage > 0 else 0.0
    return (
        load.tag,
        (_UNTIL_REPORTED * load.queued_tokens + foreign_tokens) * ms_per_token,
        load.ready_at * 1000 - _UNTIL_REPORTED * load.queued_tokens * ms_per_token,
        ms_per_token,
        _SHARED_STEP * ms_per_token if load.queued_tokens else 0.0,
        (running * _PER_RUNNING_REQUEST + held_tokens * _PER_HELD_TOKEN) * ms_per_token,
        _CROWDING * full * ms_per_token,
        free,
        capacity,
        1 / running if running else 0.0,
        load.stored_tokens,
        capacity * load.prefill_tokens_per_ms,
    )


def price(settings: Settings, busy: float, nodes_of_traffic: float) -> float:
    """What a recomputed millisecond costs everyone else.

    It follows load. A hot prefix is cheap to copy, since many later requests share the bill.
    """
    level = min(1.0, _IDLE_PRICE + (1 - _IDLE_PRICE) * busy / _FULL_PRICE_BUSY)
    return settings.recompute_price * level / (1 + _HOT_DISCOUNT * nodes_of_traffic)


def terms(
    demand: Demand, pace: Pace, settings: Settings, now: float, *, decode_only: bool = False
) -> tuple[float, ...]:
    """Costs to others go by a typical node's rate, or slow nodes would pay for them twice."""
    ms_per_token = 1 / pace.tokens_per_ms
    new_tokens = demand.tokens - demand.grains * demand.grain
    pressure = 0.0
    if demand.opens_conversation:
        # The less of a prompt is cached, the less there is to lose by spreading it.
        pressure = _PRESSURE_BASE + _PRESSURE_COLD * (new_tokens / (demand.tokens or 1)) ** 2
    return (
        now * 1000,
        demand.tokens,
        demand.grain,
        _STEP_TOKENS,
        pace.turnover_ms,
        1000 / settings.cpu_tokens_per_s,
        1000 / settings.disk_tokens_per_s,
        1000 / settings.external_tokens_per_s,
        price(settings, pace.busy, demand.share * demand.nodes) * ms_per_token,
        pressure * ms_per_token,
        _PRESSURE_BOUND,
        _PRESSURE_SLACK * new_tokens,
        _PRESSURE_GROWTH,
        decode_only,
    )
