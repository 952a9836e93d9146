"""The semantic cache's two models: embeddings propose a question, and entailment confirms it."""

import logging
import time
from collections.abc import Sequence
from typing import Annotated, TypeVar

import aiohttp
import msgspec

from kvatlas_gateway.bearer import Bearer
from kvatlas_gateway.config import SemanticConfig
from kvatlas_routing.engine_client import HTTP_FAILURES

T = TypeVar("T")

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_PAUSE_S = 5.0

log = logging.getLogger("kvatlas.gateway")


class _Embedding(msgspec.Struct):
    embedding: list[float]


class _Embeddings(msgspec.Struct):
    data: Annotated[list[_Embedding], msgspec.Meta(min_length=1)]


class _Prediction(msgspec.Struct):
    label: str
    score: Annotated[float, msgspec.Meta(ge=0, le=1)]


class _Endpoint:
    def __init__(self, session: aiohttp.ClientSession, url: str, bearer: Bearer, name: str) -> None:
        self.bearer = bearer
        self._session, self._url, self._name = session, url, name
        self._paused_until = 0.0

    @property
    def is_working(self) -> bool:
        return time.monotonic() >= self._paused_until

    async def _post(self, body: object, kind: type[T]) -> T | None:
        """None on any failure. After an outage it pauses, so that few requests wait in vain."""
        if not self.is_working:
            return None
        try:
            async with self._session.post(
                self._url,
                data=msgspec.json.encode(body),
                headers=self.bearer.headers,
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                content = await response.read()
            if response.status == 200:
                return msgspec.json.decode(content, type=kind)
            if response.status not in (400, 413, 422):  # or else only this text is at fault
                self._pause(f"status {response.status}")
        except (*HTTP_FAILURES, ValueError) as failure:
            self._pause(str(failure) or "no answer in time")
        return None

    def _pause(self, problem: str) -> None:
        log.warning("no %s, so no semantic cache for %.0f s: %s", self._name, _PAUSE_S, problem)
        self._paused_until = time.monotonic() + _PAUSE_S


class Embedder(_Endpoint):
    """OpenAI's /v1/embeddings."""

    def __init__(self, session: aiohttp.ClientSession, config: SemanticConfig) -> None:
        url = config.url.rstrip("/").removesuffix("/embeddings") + "/embeddings"
        bearer = Bearer(config.api_key, config.api_key_file, "the embeddings API key")
        super().__init__(session, url, bearer, "embeddings")
        self._model = config.model

    async def embed(self, text: str) -> list[float] | None:
        found = await self._post({"model": self._model, "input": text}, _Embeddings)
        return found.data[0].embedding if found and any(found.data[0].embedding) else None


class Entailment(_Endpoint):
    """The /predict of Hugging Face's Text Embeddings Inference, with an entailment model."""

    def __init__(self, session: aiohttp.ClientSession, config: SemanticConfig) -> None:
        url = config.entailment_url.rstrip("/").removesuffix("/predict") + "/predict"
        bearer = Bearer(None, config.entailment_key_file, "the entailment API key")
        super().__init__(session, url, bearer, "entailment")
        self._threshold = config.entailment_threshold

    async def first_equivalent(self, text: str, others: Sequence[str]) -> str | None:
        """The first of `others` that both entails `text` and is entailed by it."""
        if text in others:
            return text
        for other in others:
            # Cut short, two texts that differ only at their ends would pass.
            body = {"inputs": [[text, other], [other, text]], "truncate": False}
            if (directions := await self._post(body, list[list[_Prediction]])) is None:
                return None
            scores = [
                p.score for each in directions for p in each if p.label.lower() == "entailment"
            ]
            if len(scores) != 2:
                self._pause('its model must give each pair a score with the label "entailment"')
                return None
            if min(scores) >= self._threshold:
                return other
        return None
