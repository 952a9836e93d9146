"""`file:PATH`: an engine's URL on each line."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import urlsplit

from kvatlas import SetupError
from kvatlas.transport.files import decode_text
from kvatlas_agent.discovery.addresses import at_url, resolve
from kvatlas_agent.discovery.base import MAX_ENGINES, FoundEngine, SourceError, url_of

_POLL_S = 0.25
_RESOLVE_S = 2.0
_MAX_BYTES = 1 << 20
_URL = re.compile(r"(?:(https?)://)?((?:[\w.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?)(/[\w./%~-]*)?", re.I)


class FileSource:
    def __init__(self, path: Path, scheme: str) -> None:
        """`scheme` is for lines of the form HOST:PORT. Raises SetupError for an unusable file."""
        self.name = f"file:{path}"
        self._path, self._scheme = path, scheme
        try:
            parse_engines(self._read(), scheme)
        except SourceError as error:
            raise SetupError(f"cannot use {path}: {error}") from None

    async def listings(self) -> AsyncIterator[list[FoundEngine]]:
        """A file counts once two reads agree, since the first may catch it half written."""
        listed, seen = None, self._read()
        while True:
            await asyncio.sleep(_POLL_S)
            before, seen = seen, self._read()
            if seen == before != listed:
                yield await _with_addresses(parse_engines(seen, self._scheme))
                listed = seen

    def _read(self) -> bytes:
        try:
            with self._path.open("rb") as file:
                return file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise SourceError(error.strerror) from None


def parse_engines(content: bytes, scheme: str) -> list[FoundEngine]:
    """Raises SourceError. One bad line spoils the file, or its engine would seem to have left."""
    if len(content) > _MAX_BYTES:
        raise SourceError(f"it is over {_MAX_BYTES >> 20} MiB")
    engines: dict[str, FoundEngine] = {}
    for number, line in enumerate(decode_text(content).splitlines(), 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        # The line itself is not quoted, since a URL may hold a password.
        problem = SourceError(f"line {number} is not one URL of the form http://HOST:PORT")
        parts = _URL.fullmatch(text)
        if not parts or not (parts[1] or parts[3]):
            raise problem
        path = (parts[4] or "").rstrip("/").removesuffix("/v1")
        try:
            engine = at_url(f"{parts[1] or scheme}://{parts[2]}".lower() + path)
        except SetupError:
            raise problem from None
        engines.setdefault(engine.node, engine)
        if len(engines) > MAX_ENGINES:
            raise SourceError(f"it lists more than {MAX_ENGINES:,} engines")
    return list(engines.values())


async def _with_addresses(engines: list[FoundEngine]) -> list[FoundEngine]:
    async def look_up(engine: FoundEngine) -> FoundEngine:
        url = urlsplit(engine.url)
        with contextlib.suppress(OSError, UnicodeError, TimeoutError):
            first, *_ = await asyncio.wait_for(resolve(url.hostname or ""), _RESOLVE_S)
            return engine._replace(address=url_of(url.scheme, first, url.port or 0) + url.path)
        return engine

    return await asyncio.gather(*map(look_up, engines))
