"""Which engines a prompt fits. The server and a client without one share this rule.

A prompt that fits none goes to the largest, since only an engine can cut it short or refuse it in
the words that callers know.
"""

import sys
from bisect import bisect_right
from collections.abc import Iterable
from typing import Final

_UNKNOWN: Final = sys.maxsize


def context_sizes(context_tokens: Iterable[int]) -> list[int]:
    """The sizes in a pool, in order. An engine that tells none is given any prompt."""
    return sorted({size or _UNKNOWN for size in context_tokens})


def needed_context(sizes: list[int], prompt_tokens: int) -> int:
    """The smallest of `sizes` that leaves room for a token of output."""
    return sizes[min(bisect_right(sizes, prompt_tokens), len(sizes) - 1)] if sizes else 0


def fits(context_tokens: int, needed: int) -> bool:
    return not 0 < context_tokens < needed
