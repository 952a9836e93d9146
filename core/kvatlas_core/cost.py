"""What running a request on a node costs, in milliseconds."""

from typing import NamedTuple

from kvatlas_core.index import Match
from kvatlas_core.node import Node
from kvatlas_core.request import Request
from kvatlas_core.settings import Settings

_DECODE_MS_PER_REQUEST = 5.0
_FOREIGN_PROMPT_TOKENS = 1_000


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


def make_offer(node: Node, request: Request, match: Match, grain: int, settings: Settings) -> Offer:
    load = node.load
    gpu, cpu, disk, external = match.reach(node.slot)
    cached_tokens = match.expected(node.slot) * grain
    prefill_ms = (request.tokens - cached_tokens) / load.prefill_tokens_per_ms
    queued_tokens = load.queued_tokens + load.foreign_waiting * _FOREIGN_PROMPT_TOKENS
    reload_s = grain * (
        (cpu - gpu) / settings.cpu_tokens_per_s
        + (disk - cpu) / settings.disk_tokens_per_s
        + (external - disk) / settings.external_tokens_per_s
    )
    cost = Cost(
        queued_tokens / load.prefill_tokens_per_ms,
        prefill_ms,
        reload_s * 1000,
        settings.network_ms(request.zone, node.info.zone),
        (load.bookings + load.foreign_running) * _DECODE_MS_PER_REQUEST,
        settings.recompute_price * prefill_ms,
    )
    return Offer(sum(cost), node, cached_tokens, cost)
