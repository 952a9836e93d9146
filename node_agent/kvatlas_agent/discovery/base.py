"""The contract of a source of engines."""

from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

MAX_ENGINES = 2_048


class FoundEngine(NamedTuple):
    url: str
    node: str  # the id of its node, which is the same for every replica of the agent
    identity: str  # it changes when another engine takes over that id
    address: str  # its URL with an IP address for any name, by which aliases are found out
    is_ready: bool = True  # or else it gets no new requests


class SourceError(Exception):
    """The source cannot say which engines there are. Its last listing stays in force."""


class EngineSource(Protocol):
    name: str  # for the log

    def listings(self) -> AsyncIterator[list[FoundEngine]]:
        """All its engines, whenever they may have changed. After a SourceError, call it again."""


def url_of(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
