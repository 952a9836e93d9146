"""An engine's HTTP interface: the routes that all engines have, and access for their adapters."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from http import HTTPStatus
from types import MappingProxyType
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Struct

from kvatlas import SetupError
from kvatlas_core.keys import stable_hash
from kvatlas_engines import UNKNOWN, EngineAdapter
from kvatlas_engines.discovery import EngineError, EngineRefusalError, EngineSlowError

T = TypeVar("T")

_TIMEOUT_S, _LONG_TIMEOUT_S = 5.0, 60.0
_SLOW_S = 3.0  # after this long, the log says what the agent is waiting for

_log = logging.getLogger(__name__)


class _Model(Struct):
    id: str
    parent: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None
    root: str | None = None


class _ModelList(Struct):
    data: list[_Model]


class _Tokens(Struct):
    tokens: list[int]


class Models(NamedTuple):
    names: tuple[str, ...] = ()  # of the base model
    adapters: tuple[str, ...] | None = None  # None if the engine may serve some that it omits
    owner: str | None = None
    context_tokens: int = 0
    adapter_paths: Mapping[str, str] = MappingProxyType({})
    base_path: str = ""  # the folder or hub id of the base model


class EngineHttp:
    """An `EngineReader`. Methods raise EngineError, or SetupError if our API key is refused."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        headers: Callable[[bool], dict[str, str]],
        health_route: str = "/health",
    ) -> None:
        """`headers(admin)` gives the headers with the ordinary key, or with the admin key."""
        self._session = session
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers, self._health_route = headers, health_route
        self.adapter = UNKNOWN
        # Routes that the engine lacks, which are not asked for again.
        self._absent: set[str] = set()

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    def meet(self, adapter: EngineAdapter) -> None:
        """Set the engine's adapter, and retry absent routes, since this may be a new process."""
        self.adapter, self._absent = adapter, set()

    async def check_health(self) -> None:
        await self._request("GET", self._health_route)

    async def metrics(self) -> bytes | None:
        return await self._request("GET", "/metrics")

    async def models(self) -> Models:
        listed = _parse(await self._request("GET", "/v1/models"), _ModelList)
        if listed is None:
            return Models()
        bases = [model for model in listed.data if not model.parent]
        lengths = (model.max_model_len or 0 for model in bases)
        adapters = tuple(sorted(model.id for model in listed.data if model.parent))
        return Models(
            names=tuple(model.id for model in bases),
            adapters=adapters if adapters or self.adapter.lists_all_loras else None,
            owner=next((model.owned_by for model in bases), None),
            adapter_paths={model.id: model.root or "" for model in listed.data if model.parent},
            base_path=next((model.root or "" for model in bases), ""),
            context_tokens=next((length for length in lengths if 0 < length < 2**32), 0),
        )

    async def rendering(self, model: str) -> int:
        """For `Engine.rendering`."""
        chat = {"model": model, **self.adapter.rendering_probe}
        try:
            reply = _parse(await self._request("POST", "/tokenize", body=chat), _Tokens)
        except (EngineRefusalError, SetupError):
            return 0
        return stable_hash(str(reply.tokens)) if reply else 0

    async def read(
        self, route: str, form: type[T], *, optional: bool = False, slow: bool = False
    ) -> T | None:
        if route in self._absent:
            return None
        try:
            body = await (self._get_slowly(route) if slow else self._request("GET", route))
        except (EngineRefusalError, SetupError):  # a proxy in front may forbid the route
            if optional:
                return None
            raise
        if body is None:
            self._absent.add(route)
        return _parse(body, form)

    async def read_as_admin(self, route: str, form: type[T]) -> T | None:
        try:
            return _parse(await self._request("GET", route, admin=True), form)
        except (EngineRefusalError, SetupError):
            return None

    async def post_as_admin(self, route: str) -> bytes | None:
        return await self._request("POST", route, admin=True)

    async def _get_slowly(self, route: str) -> bytes | None:
        notice = "waiting for the engine at %s to answer %s, which may take a minute the first time"
        telling = asyncio.get_running_loop().call_later(_SLOW_S, _log.info, notice, self.url, route)
        try:
            return await self._request("GET", route, timeout_s=_LONG_TIMEOUT_S)
        finally:
            telling.cancel()

    async def _request(
        self,
        method: str,
        route: str,
        *,
        body: object = None,
        admin: bool = False,
        timeout_s: float = _TIMEOUT_S,
    ) -> bytes | None:
        """None if the engine lacks the route."""
        try:
            async with self._session.request(
                method,
                self.url + route,
                json=body,
                headers=self._headers(admin),
                timeout=aiohttp.ClientTimeout(total=timeout_s),
            ) as response:
                content = await response.read()
        except TimeoutError:
            raise EngineSlowError(f"{route} does not answer") from None
        except (aiohttp.ClientError, UnicodeError) as error:
            raise EngineError(str(error) or type(error).__name__) from None
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            key = "admin" if admin else "api"
            raise SetupError(
                f"the engine at {self.url} wants its {'admin' if admin else 'API'} key: "
                f"give --engine-{key}-key-file or KVATLAS_ENGINE_{key.upper()}_KEY"
            )
        if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            return None
        if not response.ok:
            raise EngineRefusalError(route, response.status)
        return content


def _parse(body: bytes | None, form: type[T]) -> T | None:
    try:
        return None if body is None else msgspec.json.decode(body, type=form)
    except (msgspec.DecodeError, UnicodeError):
        return None
