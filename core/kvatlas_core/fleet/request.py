"""What a router asks of a pool."""

from typing import Final, NamedTuple

from mypy_extensions import mypyc_attr

from kvatlas_core.keys import GRAIN

DEFAULT_LEASE_S: Final = 120.0
MAX_LEASE_S: Final = 86_400.0
USUAL_WAIT_S: Final = 60.0  # how long kvatlas's own routers let a request be queued
MAX_WAIT_S: Final = 86_400.0
MAX_PROMPT_TOKENS: Final = 8 << 20
MAX_REQUEST_ID: Final = 128  # characters
DIGEST_BYTES: Final = 4
MAX_TOOLS: Final = 256  # that have a digest
MAX_MESSAGES: Final = 1_024
MARK_TOKENS: Final = 256  # a marked prefix is known by its key at the last multiple of this
MAX_MARKS: Final = 4
MAX_LIFETIME_S: Final = 86_400.0
MAX_HELD_PREFIXES: Final = 4_096  # by one router
_ALL_NODES: Final = frozenset[str]()


class PromptParts(NamedTuple):
    """Keyed digests of a conversation's parts, packed."""

    system: bytes
    tools: bytes
    messages: bytes
    first_message: int  # its position in the caller's list, which may open with the system text


class Mark(NamedTuple):
    """Asks that a prompt's first `tokens` stay cached."""

    tokens: int
    lifetime_s: float


class Rival(NamedTuple):
    """Another cluster that could serve a request."""

    name: str
    delay_s: float  # the round trip and its wait
    versions: frozenset[str]


class GaveWay(NamedTuple):
    rival: str  # empty if it goes back to the cluster that offered it
    version: str  # that the request would have got here
    score_s: float
    wait_s: float  # the part of that which it would have waited


class TokenCounts(NamedTuple):
    prompt: int
    cached: int  # of those
    output: int


def sampled_keys(keys: bytes) -> list[int]:
    """Those at each multiple of MARK_TOKENS."""
    step = MARK_TOKENS // GRAIN
    return memoryview(keys).cast("Q")[step - 1 :: step].tolist()


@mypyc_attr(serializable=True)  # so that it can be copied
class Request:
    version: str = ""  # empty means the serving versions
    preferred_version: str = ""  # its conversation's, during a rollout
    session: str = ""
    zone: str = ""
    nodes: frozenset[str] = _ALL_NODES
    avoid: str = ""  # a node that has just failed this prompt
    pair: bool = False
    stream: bool = False  # its router will report the first token as soon as prefill is over
    max_tokens: int = 0  # that it asks to generate; 0 if it sets no limit
    fallbacks: int = 0
    costs: bool = False  # the answer should include each term of the cost
    sketch: int = 0  # a similarity hash of its tokens, to notice prompts that diverge early
    lease_s: float = DEFAULT_LEASE_S
    wait_s: float = 0.0  # how long it may be queued in total
    waited_s: float = 0.0  # how long it was already queued on another server
    arrived_at: float = 0.0  # at the first server that it asked
    history_tokens: int = 0  # of the turn that it continues, if admission control has seen that
    priority: int = 0  # lower values go first
    tenant: str = ""
    is_repeat: bool = False  # its tenant's limits admitted it when it was first placed
    share: float = 1.0  # its tenant's, in the queue
    charged_tokens: float = 0.0  # against its tenant's limit, so far
    rivals: tuple[Rival, ...] = ()
    offer_s: float | None = None  # the score to beat, if another cluster offers it to us
    router: str = ""  # who asks, so that one router cannot take all the bookings
    request_id: str = ""  # for operators; by default its booking id
    tokenize_s: float = 0.0  # these two were spent in its router, before it asked
    router_wait_s: float = 0.0
    parts: PromptParts | None = None
    turn: str = ""  # a name by which a later request may ask to be compared with this one
    compared_turn: str = ""
    marks: tuple[Mark, ...] = ()  # each of at least MARK_TOKENS

    def __init__(self, keys: bytes, tokens: int, lora: str = "", booking_id: str = "") -> None:
        self.keys, self.tokens, self.lora, self.booking_id = keys, tokens, lora, booking_id

    @property
    def may_give_way(self) -> bool:
        return bool(self.rivals) or self.offer_s is not None
