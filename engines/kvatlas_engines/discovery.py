"""What an adapter tells the agent about an engine, and how it asks the engine."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar

from msgspec import Struct

from kvatlas_core.fleet.node import Eviction
from kvatlas_core.keys import stable_hash

T = TypeVar("T")

MAX_RANKS = 1024


class EngineError(Exception):
    """The engine refused the connection, or says that it is not well."""


class EngineSlowError(EngineError):
    """No answer came in time, which a busy engine may be forgiven."""


class EngineRefusalError(EngineError):
    """It answered, with an error."""

    def __init__(self, route: str, status: int) -> None:
        super().__init__(f"{route} answers {status}")
        self.status = status


class EngineReader(Protocol):
    """The engine's HTTP interface, as the agent lends it to an adapter."""

    @property
    def host(self) -> str: ...

    async def read(
        self, route: str, form: type[T], *, optional: bool = False, slow: bool = False
    ) -> T | None:
        """GET a route's JSON. None if the engine lacks the route, or answers in another form.

        An error status raises EngineRefusalError, unless the route is `optional`. A `slow` route
        gets a minute to answer.
        """

    async def read_as_admin(self, route: str, form: type[T]) -> T | None:
        """An optional `read` with the engine's admin key."""

    async def post_as_admin(self, route: str) -> bytes | None:
        """The reply, or None if the engine lacks the route."""


class Publisher(Struct):
    """Where one rank publishes its KV events, in the form of --kv-events-config."""

    publisher: str | None = None
    enable_kv_cache_events: bool = True
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    bind: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Offloading:
    """What an engine's settings say of its slower tiers, which its events do not."""

    shared_store: str = ""  # the name of the external tier, if other nodes can load from it
    shared_media: frozenset[str] = frozenset()  # that belong to it, besides the external ones
    backs_up_cpu: bool = False  # all that reaches the CPU tier is written on, with no event
    lasting: str = ""  # a tier that a flush of the engine may not reach, in an operator's words
    # A tier may load only whole chunks, whose size is given in tokens or in blocks.
    chunk_tokens: int = 0
    chunk_blocks: int = 0
    names_whole_chunks: bool = False  # its events name only a chunk's last block


class Description(NamedTuple):
    served_names: tuple[str, ...] = ()
    context_tokens: int = 0  # 0 if unknown
    tokenizer: str = ""  # the folder or hub id from which it loaded that
    takes_prompt_ids: bool = True  # as far as its model is concerned
    release: str = ""
    role: str = "both"  # or "prefill" or "decode"
    publishers: Mapping[int, Publisher] | None = None  # by rank; None if it does not tell
    offloading: Offloading = Offloading()
    eviction: Eviction = Eviction.LRU
    bootstrap_port: int = 0  # where a decode node meets this prefill node
    warnings: tuple[str, ...] = ()  # for the agent's log


class LiveSettings(NamedTuple):
    """A field is None if the engine does not show it."""

    weight_version: str | None = None
    role: str | None = None


class Gauge(Enum):
    RUNNING = auto()  # requests
    WAITING = auto()
    KV_USAGE = auto()  # from 0 to 1
    CAPACITY = auto()  # of the GPU cache, in tokens


class Total(Enum):
    """A counter of an engine's work since its start."""

    PROMPT_TOKENS = auto()
    CACHED_TOKENS = auto()  # of those, on any tier
    PREFILL_SECONDS = auto()  # summed over requests
    TIMED_TOKENS = auto()  # computed in those seconds


def store_name(kind: str, *address: object) -> str:
    """An address may hold a password, so only its hash leaves the host."""
    return f"{kind}-{stable_hash(*map(str, address)):016x}"


def with_own_host(url: str, engine_host: str) -> str:
    """A loopback address means another store on every host, so name the engine's host instead."""
    is_here = re.fullmatch(r"localhost|127\.[\d.]+|::1?|0\.0\.0\.0", engine_host)
    host = socket.gethostname() if is_here else engine_host
    url = url.strip().removeprefix("tcp://")
    return re.sub(r"localhost|127\.0\.0\.1|\[::1\]", lambda _: host, url)
