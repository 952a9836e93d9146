"""Why a prompt missed the cache, as its router is told."""

from enum import StrEnum
from typing import Final, NamedTuple

# A difference of fewer tokens may be only a partial block, or the end of a chat template.
NOTABLE_TOKENS: Final = 48


class Cause(StrEnum):
    NEW = "new"  # nothing but text that the pool had not seen
    CHANGED = "changed"  # the prompt differs from its conversation's last turn
    EVICTED = "evicted"
    PASSED_OVER = "passed_over"  # another node had it, but was too busy or not eligible
    INVALIDATED = "invalidated"


class Miss(NamedTuple):
    """The largest cause of what was not cached, leaving aside a turn's new messages."""

    cause: Cause
    tokens: int  # that it explains
    changed_at: str = ""  # with CHANGED, if it is known: "system", "tools[3]" or "messages[2]"


class Comparison(NamedTuple):
    """How a prompt differs from an earlier turn."""

    changed_at: str  # empty if no part differs
    missed_tokens: int  # that would have been reused if it had not changed
    reusable_tokens: int  # the earlier prompt's length; 0 if that turn is not known


def corrected(miss: Miss | None, planned: int, expected: int, found: int | None) -> Miss | None:
    """The miss as it turned out. The other arguments are counts of cached tokens.

    `planned` is that of the chosen node, `expected` that of the node which ran the request, and
    `found` that engine's own count.
    """
    lost = 0 if found is None else expected - found
    if miss and lost < 0:  # the engine had what the index had yet to hear of
        left = miss.tokens + lost
        miss = miss._replace(tokens=left) if left >= NOTABLE_TOKENS else None
    for other in (Miss(Cause.PASSED_OVER, planned - expected), Miss(Cause.EVICTED, lost)):
        explained = miss.tokens if miss and miss.cause is not Cause.NEW else 0
        if other.tokens >= NOTABLE_TOKENS and other.tokens > explained:
            miss = other
    return miss
