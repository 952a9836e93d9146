"""How a node's keys are divided: one plane per tier and attention group."""

from enum import IntEnum
from typing import NamedTuple


class Tier(IntEnum):
    """Where a block lives, fastest first."""

    GPU = 0
    CPU = 1
    DISK = 2
    EXTERNAL = 3  # a shared or compressed store, such as LMCache or Mooncake


TIERS = len(Tier)


class Group(NamedTuple):
    """What one attention group needs before the engine can reuse a prefix."""

    stride: int = 1  # grains from one published key to the next
    window: int = 0  # keys needed just before the prefix's end; 0 means all of them


def plane_digest(tier: int, group: int, folded: int) -> int:
    """One plane's share of a node's digest, from the XOR of its keys.

    Shares combine by XOR. The odd factor tells the planes apart, so that a key held on two
    tiers does not cancel itself.
    """
    return folded * (2 * (group * TIERS + tier) + 1) % 2**64
