"""Engines that are known only by their URLs."""

import asyncio
import socket
from urllib.parse import urlsplit

from kvatlas_agent.config import EngineConfig
from kvatlas_agent.discovery.base import FoundEngine


def at_url(url: str) -> FoundEngine:
    """It has the id that `--engine-url` would give it. Raises SetupError for a bad URL."""
    node, host = EngineConfig(url=url).node_id, urlsplit(url).hostname or ""
    if host.startswith("127.") and host != "127.0.0.1":  # each may have an engine on one port
        node = host + node[node.index(":") :]
    return FoundEngine(url, node, identity=node, address=url)


async def resolve(host: str) -> list[str]:
    """A name's IPv4 addresses, or its IPv6 ones if it has none. Raises OSError.

    A host that has both kinds would otherwise be two engines.
    """
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = sorted({str(address[0]) for *_, address in found})
    return [address for address in addresses if ":" not in address] or addresses
