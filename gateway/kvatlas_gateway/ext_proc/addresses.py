"""Nodes as a proxy knows them: by `IP:PORT`."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import urlsplit

from cachetools import TTLCache

from kvatlas import NodeStatus, Placement, Target
from kvatlas_engines import adapter_for

_KEEP_S = 5.0
_MAX_HOSTS = 65_536

log = logging.getLogger("kvatlas.picker")


class Addresses:
    def __init__(self, rank_ports: bool) -> None:
        """With `rank_ports`, each rank of an engine listens one port above the rank before it."""
        self._rank_ports = rank_ports
        self._lookups: TTLCache[str, asyncio.Task[str | None]] = TTLCache(_MAX_HOSTS, _KEEP_S)

    async def of(self, node: NodeStatus | Placement | Target) -> str | None:
        """None if its URL is of no use."""
        host, port, is_ip = _parse(node.endpoint)
        ip = host if is_ip or not host else await self._resolve(host)
        if not ip:
            return None
        port += _rank(node) if self._rank_ports else 0
        return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"

    async def within(self, subset: set[str], nodes: Iterable[NodeStatus]) -> list[NodeStatus]:
        """An entry without a port stands for all of that host's ports."""
        found = []
        for node in nodes:
            address = await self.of(node)
            host = address.rpartition(":")[0] if address else ""
            if address and not subset.isdisjoint((address, host, host.strip("[]"))):
                found.append(node)
        return found

    async def _resolve(self, host: str) -> str | None:
        if not (lookup := self._lookups.get(host)):
            lookup = self._lookups[host] = asyncio.create_task(_look_up(host))
        return await asyncio.shield(lookup)


def _rank(node: NodeStatus | Placement | Target) -> int:
    if isinstance(node, NodeStatus):
        return node.local_rank or 0
    return int(node.headers.get(adapter_for(node.engine).rank_header, 0))


@lru_cache(maxsize=_MAX_HOSTS)
def _parse(url: str) -> tuple[str, int, bool]:
    """Its host, its port, and whether the host is an IP address."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return "", 0, False
    try:
        return str(ipaddress.ip_address(host)), port, True
    except ValueError:
        return host, port, False


async def _look_up(host: str) -> str | None:
    """IPv4 if it has both kinds, since engines listen on that by default."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        log.warning("cannot resolve %s: %s", host, error)
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
