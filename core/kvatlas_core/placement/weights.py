"""Everything that the default policy trades off. docs/placement.md says what each one does."""

from dataclasses import dataclass, fields
from typing import Final


@dataclass(frozen=True, slots=True)
class Weights:
    recompute_price: float = 8.0  # what a millisecond of prefill costs everyone else, under load
    hot_discount: float = 6.0  # off that price, for each node's worth of arrivals on the prefix
    balance: float = 1.0  # on what a node lately stored beyond its fair share
    decode: float = 1.0  # on the requests and prompt tokens that a node is running
    crowding: float = 2.0  # on the square of the share of its KV that would be in use
    sharing: float = 1.0  # on the delay to the requests that are queued there
    tail: float = 4.0  # on the part of a first token's time that is among the pool's slowest
    stickiness: float = 128.0  # tokens of prefill that a conversation pays to stay on its node
    retention: float = 2.0  # cache turnovers of head start, for each e-fold chance of returning


# Those that are set by name. The price has a setting of its own.
WEIGHTS: Final = [field.name for field in fields(Weights) if field.name != "recompute_price"]
MAX_WEIGHT: Final = 1e6
