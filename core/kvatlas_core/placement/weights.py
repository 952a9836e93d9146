"""Everything that the default policy trades off. docs/concepts/placement.md explains them."""

from dataclasses import dataclass, fields
from typing import Final


@dataclass(frozen=True, slots=True)
class Weights:
    # What a millisecond of prefill costs all other requests when the pool is under load.
    recompute_price: float = 8.0
    # How much cheaper it is to recompute a hot prefix, for each node's worth of traffic that it
    # gets.
    hot_discount: float = 6.0
    # The penalty for a node that has recently stored more than its fair share.
    balance: float = 1.0
    # The penalty for the requests and prompt tokens that a node is already running.
    decode: float = 1.0
    # The penalty for KV cache pressure, which grows with the square of the node's usage.
    crowding: float = 2.0
    # The penalty for delaying the requests that are queued on the node.
    sharing: float = 1.0
    # The penalty for the part of the time to first token that exceeds the pool's 90th percentile.
    tail: float = 4.0
    # How many tokens of extra prefill a conversation accepts in order to stay on its node.
    stickiness: float = 128.0
    # How much longer to keep prompts that are likely to recur. A prompt that is e times as likely
    # is kept for this many more turnovers of the cache.
    retention: float = 2.0


# The weights that an operator sets by name. The recompute price has a setting of its own.
WEIGHTS: Final = [field.name for field in fields(Weights) if field.name != "recompute_price"]
MAX_WEIGHT: Final = 1e6
