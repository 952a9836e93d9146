"""`dns:NAME:PORT`: an engine at each address of a name, as the system's resolver gives them."""

import asyncio
import socket
from collections.abc import AsyncIterator

from kvatlas_agent.discovery.addresses import at_url, resolve
from kvatlas_agent.discovery.base import FoundEngine, SourceError, url_of

_POLL_S = 2.0
_NO_ADDRESSES = (socket.EAI_NONAME, socket.EAI_NODATA)


class DnsSource:
    def __init__(self, host: str, port: int, scheme: str) -> None:
        self.name = f"dns:{host}:{port}"
        self._host, self._port, self._scheme = host, port, scheme

    async def listings(self) -> AsyncIterator[list[FoundEngine]]:
        while True:
            try:
                addresses = await resolve(self._host)
            except OSError as error:
                if error.errno not in _NO_ADDRESSES:
                    raise SourceError(error.strerror) from None
                addresses = []
            yield [at_url(url_of(self._scheme, address, self._port)) for address in addresses]
            await asyncio.sleep(_POLL_S)
