"""What is known of a request's prompt, and the routes that have one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
TEXT = "/v1/completions"
SGLANG_GENERATE = "/generate"
VLLM_GENERATE = "/inference/v1/generate"

CONVERSATIONS = (CHAT, MESSAGES, RESPONSES)
SGLANG = "sglang"

# What reading a body raises if it is not as its API describes. The engine will say what is wrong.
MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    tokens: Sequence[int] = ()
    media: Sequence[tuple[int, str]] = ()
    complete: bool = False  # otherwise the tokens are only its opening, or none
    # Where the tokens cannot tell: the same for requests that are likely to share a prefix.
    affinity: str | None = None
    failed: bool = False  # the engine did not tell, or rendering it here took too long
    _origin: "Origin | None" = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a prompt's tokens came from, in case they prove wrong."""

    tenant: str
    shape: str
    local: bool
