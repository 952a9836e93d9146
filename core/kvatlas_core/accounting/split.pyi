"""What was known of a prompt when it was placed, and how its tokens are divided among buckets."""

from kvatlas_core.accounting.totals import Tally
from kvatlas_core.fleet.node import Node

class Split:
    """Lengths are in tokens from the prompt's start, except for those given in grains."""

    node: Node
    sequence: int  # the node's last delta at placement
    invalidated: bool  # the prefix was invalidated after it was last seen
    distance: int  # the size of the smallest cache that would have kept what was seen
    best: int  # the longest prefix that any node has
    seen: int  # the longest prefix that any earlier prompt had

    def __init__(self, tokens: int, grain: int, best_grains: int, seen_grains: int) -> None:
        """`best_grains` is the most that any node has, counting earlier bookings."""

    def put_on(self, node: Node, reach_grains: tuple[int, int, int, int], expected: int) -> None:
        """Set the node, its claims by tier, and the tokens expected once its bookings have run."""

    def settle(self, tally: Tally, cached_tokens: int | None) -> int:
        """Add each token to one bucket, by the engine's count or else by the prediction.

        Returns the tokens that the node neither had nor was expected to have.
        """
