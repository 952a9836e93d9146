"""Checks a node's claims against what its engine really found cached."""

from typing import NamedTuple

from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.node import Node, Role
from kvatlas_core.keys import KEY_BYTES


class Dispute(NamedTuple):
    node: Node
    sequence: int  # the node's last delta when the request was placed
    keys: bytes  # the keys that the node claimed on its GPU and the engine missed
    # All the missed keys, if the node was also credited with slower tiers.
    slower_keys: bytes = b""


def audit(booking: Booking, cached_tokens: int, grain: int) -> Dispute | None:
    """A dispute of the keys that the node claimed and its engine did not find, if there are any.

    Even an exact index over-predicts when blocks are evicted between placement and prefill. Only
    the agent can tell whether that happened, so the agent decides what to withdraw.
    """
    info = booking.node.info
    found = cached_tokens + info.slack_tokens

    def missed(claimed: int) -> bytes:
        first, end = cached_tokens // grain, claimed // grain
        return booking.request.keys[first * KEY_BYTES : end * KEY_BYTES] if found < claimed else b""

    if info.role is Role.DECODE or found >= max(booking.gpu_tokens, booking.claimed_tokens):
        return None
    slower = missed(booking.claimed_tokens) if booking.claimed_tokens > booking.gpu_tokens else b""
    return Dispute(booking.node, booking.sequence, missed(booking.gpu_tokens), slower)
