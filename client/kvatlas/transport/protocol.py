"""The version of the protocols between kvatlas's own programs.

Servers and agents are upgraded together, so the `Uplink` and `Peer` services take only callers of
the server's own version. The `Router` service is public and takes any caller.
"""

from collections.abc import Iterable
from typing import Any

from kvatlas.transport.errors import UnavailableError

PROTOCOL = 2
PROTOCOL_HEADER = ("kvatlas-protocol", str(PROTOCOL))

Metadata = Iterable[Any] | None


def protocol_of(metadata: Metadata) -> int:
    """The version in a call's headers or a response's. Release 0.1 sent none, and counts as 1."""
    told = next((value for name, value in metadata or () if name == PROTOCOL_HEADER[0]), "")
    return int(told) if str(told).isdecimal() else 1


def refuse_older_server(address: str, metadata: Metadata) -> None:
    if protocol_of(metadata) < PROTOCOL:
        raise UnavailableError(f"{address} runs an older kvatlas than this program: upgrade it")
