"""Vectors from an OpenAI-compatible endpoint."""

import logging
import time
from typing import Annotated

import aiohttp
import msgspec

from kvatlas_gateway.bearer import Bearer
from kvatlas_gateway.config import SemanticConfig
from kvatlas_routing.engine_client import HTTP_FAILURES

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_PAUSE_S = 5.0

log = logging.getLogger("kvatlas.gateway")


class _Embedding(msgspec.Struct):
    embedding: list[float]


class _Embeddings(msgspec.Struct):
    data: Annotated[list[_Embedding], msgspec.Meta(min_length=1)]


class Embedder:
    def __init__(self, session: aiohttp.ClientSession, config: SemanticConfig) -> None:
        self.bearer = Bearer(config.api_key, config.api_key_file, "the embeddings API key")
        self._session = session
        self._url = config.url.rstrip("/").removesuffix("/embeddings") + "/embeddings"
        self._model = config.model
        self._paused_until = 0.0

    async def embed(self, text: str) -> list[float] | None:
        """None on any failure. After an outage it pauses, so that few requests wait in vain."""
        if time.monotonic() < self._paused_until:
            return None
        body = msgspec.json.encode({"model": self._model, "input": text})
        try:
            async with self._session.post(
                self._url,
                data=body,
                headers=self.bearer.headers,
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                content = await response.read()
            if response.status == 200:
                vector = msgspec.json.decode(content, type=_Embeddings).data[0].embedding
                return vector if any(vector) else None
            if response.status in (400, 413, 422):
                return None  # only this text is at fault
            problem = f"status {response.status}"
        except (*HTTP_FAILURES, ValueError) as failure:
            problem = str(failure) or "no answer in time"
        log.warning("no embeddings, so no semantic cache for %.0f s: %s", _PAUSE_S, problem)
        self._paused_until = time.monotonic() + _PAUSE_S
        return None
