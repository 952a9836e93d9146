"""The API key that the gateway presents to another service."""

import logging
from pathlib import Path

from kvatlas import SetupError
from kvatlas.transport.credentials import parse_bearer_tokens, read_bearer_tokens

log = logging.getLogger("kvatlas.gateway")


class Bearer:
    """Its file may be replaced while the gateway runs."""

    def __init__(self, key: str | None, path: Path | None, name: str) -> None:
        self._path = path
        self._problem = ""
        self._keys = parse_bearer_tokens(key, name) if key else []
        if path:
            self._keys = read_bearer_tokens(path)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._keys[0]}"} if self._keys else {}

    def reload(self) -> None:
        try:
            if self._path:
                self._keys, self._problem = read_bearer_tokens(self._path), ""
        except SetupError as error:
            if str(error) != self._problem:
                log.error("still presenting the earlier key: %s", error)
            self._problem = str(error)
