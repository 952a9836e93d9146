"""Searches of a table of blocks. All but `lineage` scan it whole, and return packed hashes."""

from kvatlas_agent.mirror.blocks import Blocks
from kvatlas_agent.mirror.claims import Claims

def lineage(tree: Blocks, hash: int, count: int) -> tuple[list[int], int]:
    """The keys of up to `count` known blocks that end with this one, and its adapter."""

def descendants(tree: Blocks, roots: set[int]) -> bytes: ...
def of_adapter(tree: Blocks, adapter: int) -> bytes: ...
def on_tier(tree: Blocks, tier: int, keys: bytes | None = None) -> bytes:
    """The blocks that a tier holds: all, or those that end at these keys."""

def aged(tree: Blocks, claims: Claims, oldest: int) -> bytes:
    """Age the slower tiers' blocks, and return those older than `oldest`.

    A block whose key is also on the GPU has its age reset instead.
    """
