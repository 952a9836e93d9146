"""What is known of a request's prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field

# What reading a body raises if it is not as its API describes. The engine will say what is wrong.
MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    tokens: Sequence[int] = ()
    media: Sequence[tuple[int, str]] = ()
    complete: bool = False  # otherwise the tokens are only its opening, or none
    exact: bool = False  # so certain that the engine may be handed them, and skip its tokenizing
    # Where the tokens cannot tell: the same for requests that are likely to share a prefix.
    affinity: str | None = None
    failed: bool = False  # the engine did not or cannot tell, or rendering it here took too long
    _origin: "Origin | None" = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a prompt's tokens came from, in case they prove wrong."""

    tenant: str
    shape: str
    local: bool
    misled: bool = False  # for this shape, the engine has run other tokens than it gave
