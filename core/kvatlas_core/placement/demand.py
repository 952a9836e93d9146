"""What a request asks of the pool, whichever node takes it."""

from typing import Final

from kvatlas_core.fleet.request import MAX_PROMPT_TOKENS, Request
from kvatlas_core.keys import KEY_BYTES, key_at, stable_hash
from kvatlas_core.placement.history import History, LastTurn
from kvatlas_core.placement.prefixes import Prefix
from kvatlas_core.placement.weights import Weights

# A prefix that is reused this often counts as shared, like a system prompt, and not as the history
# of one conversation.
_SHARED_HITS: Final = 2
_IDLE_PRICE: Final = 0.1  # the recompute price in an idle pool, as a share of the full price
_FULL_PRICE_BUSY: Final = 0.6  # The price is full once this share of the nodes has a prefill queue.


class Demand:
    def __init__(
        self,
        request: Request,
        grain: int,
        grains: int,
        nodes: int,
        history: History,
        busy: float,
        weights: Weights,
    ) -> None:
        """`grains` is the longest cached prefix on any eligible node; `nodes` is their number."""
        self.tokens, self.grain, self.grains = request.tokens, grain, grains
        self.new_tokens = request.tokens - grains * grain
        self.most_output = request.max_tokens or MAX_PROMPT_TOKENS
        self.last_turn: LastTurn | None = history.last_turn(request, grains)
        # The record of that prefix, if earlier requests reused it, and its share of recent traffic.
        self.prefix: Prefix | None = history.prefixes.find(request.keys, grains)
        self.share = self.prefix.share(history.prefixes.arrivals) if self.prefix else 0.0
        shared = self.prefix is not None and self.prefix.hits >= _SHARED_HITS
        self.opens_conversation = not self.last_turn and (shared or not grains)
        self.is_warm = 2 * self.new_tokens <= self.tokens and not self.opens_conversation
        self.family = _family(request, grains)
        # The recompute price rises with load. It is discounted for a hot prefix, because many later
        # requests benefit from another copy.
        load = min(busy / _FULL_PRICE_BUSY, 1.0)
        level = _IDLE_PRICE + (1 - _IDLE_PRICE) * load
        discount = 1 + weights.hot_discount * self.share * nodes
        self.price = weights.recompute_price * level / discount
        # The tail term fades with load: in a busy pool, recomputing a prefix to spare one request a
        # wait makes more of the others late.
        self.tail = weights.tail * (1 - load)
        # The less of a prompt is cached, the less there is to lose by spreading it.
        new_share = self.new_tokens / (request.tokens or 1)
        cold = new_share * new_share
        self.balance = weights.balance * (0.05 + 0.3 * cold) if self.opens_conversation else 0.0


def _family(request: Request, cached_grains: int) -> int | None:
    """A key that groups related prompts: the first key after the cached prefix.

    The cached prefix itself may be common to all prompts, so it cannot tell them apart.
    """
    if not request.keys:
        return stable_hash(request.session) if request.session else None
    return key_at(request.keys, min(cached_grains, len(request.keys) // KEY_BYTES - 1))
