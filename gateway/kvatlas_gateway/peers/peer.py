"""One peer: whether it answers, how far away it is, and whether it has kept its word."""

import asyncio
import logging
import math
import time
from collections import deque
from contextlib import AbstractAsyncContextManager

import aiohttp
import msgspec

from kvatlas import Rival
from kvatlas_gateway.bearer import Bearer
from kvatlas_gateway.config import PeerConfig
from kvatlas_gateway.peers import wire
from kvatlas_routing.engine_client import HTTP_FAILURES

_PROBE_S, _PATIENCE_S = 1.0, 2.0
_MAX_LISTING_BYTES = 4 << 20
_ROUND_TRIPS = 5
_LEAST_DELAY_S = 0.01  # of two gateways' own work
_LONGEST_WAIT_S = 5.0  # that is believed of a peer, so that it is asked again
_FIRST_PENALTY_S, _LONGEST_PENALTY_S = 10.0, 300.0

log = logging.getLogger("kvatlas.gateway")


class Peer:
    def __init__(self, config: PeerConfig, session: aiohttp.ClientSession) -> None:
        self.name, self._url, self._session = config.name, config.url.rstrip("/"), session
        self.key = Bearer(None, config.key_file, f"the API key for the peer {config.name}")
        # The deadlines of forwarded requests that have yet to start. A failure ends them at once.
        self.unstarted: set[asyncio.Timeout] = set()
        self._versions: dict[str, frozenset[str]] = {}  # empty while it does not answer
        self._round_trips: deque[float] = deque(maxlen=_ROUND_TRIPS)
        self._busy_until = self._barred_until = self._penalty_s = 0.0
        self._complaint = ""

    @property
    def round_trip_s(self) -> float:
        return min(self._round_trips, default=math.inf) + _LEAST_DELAY_S

    @property
    def is_available(self) -> bool:
        """After a failure, it gets one request at a time until it has served one."""
        if not self._versions or time.monotonic() < self._barred_until:
            return False
        return not (self._penalty_s and self.unstarted)

    def as_rival(self, model: str) -> Rival | None:
        if not (self.is_available and (versions := self._versions.get(model))):
            return None
        wait_s = max(self._busy_until - time.monotonic(), 0)
        return Rival(self.name, self.round_trip_s + wait_s, versions)

    def send(
        self, path: str, content: bytes | None, headers: dict[str, str]
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.request(
            "GET" if content is None else "POST",
            self._url.removesuffix("/v1") + path,
            data=content,
            headers=headers | self.key.headers,
            timeout=aiohttp.ClientTimeout(sock_connect=_PATIENCE_S),
            allow_redirects=False,
            auto_decompress=False,
        )

    def declined(self, wait_s: float) -> None:
        self._busy_until = time.monotonic() + min(wait_s, _LONGEST_WAIT_S)

    def is_full_for(self, seconds: float) -> None:
        """We are at our limit there."""
        until = time.monotonic() + min(seconds, _LONGEST_PENALTY_S)
        self._barred_until = max(self._barred_until, until)

    def served(self) -> None:
        if time.monotonic() >= self._barred_until:
            self._penalty_s = 0.0

    def failed(self, cause: str) -> None:
        """Requests that fail together count as one failure."""
        if (now := time.monotonic()) >= self._barred_until:
            self._penalty_s = min(max(2 * self._penalty_s, _FIRST_PENALTY_S), _LONGEST_PENALTY_S)
            self._barred_until = now + self._penalty_s
            log.warning(
                "the peer %s gets nothing for %.0f s: %s", self.name, self._penalty_s, cause
            )

    async def watch(self) -> None:
        while True:
            began, complaint = time.monotonic(), ""
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    self._versions = await self._ask_for_models()
                self._round_trips.append(time.monotonic() - began)
            except (*HTTP_FAILURES, ValueError) as failure:
                self._versions, complaint = {}, str(failure) or "it does not answer"
                for deadline in self.unstarted:
                    if not deadline.expired():
                        deadline.reschedule(0)
            if complaint != self._complaint:
                self._complaint = complaint
                level = logging.WARNING if complaint else logging.INFO
                log.log(level, "the peer %s: %s", self.name, complaint or "it answers again")
            await asyncio.sleep(_PROBE_S)

    async def _ask_for_models(self) -> dict[str, frozenset[str]]:
        async with self.send(wire.MODELS_PATH, None, {}) as response:
            if response.status == 401:
                raise ValueError("it refuses our API key (--peer-key-file)")
            if response.status != 200 or (response.content_length or math.inf) > _MAX_LISTING_BYTES:
                raise ValueError(f"it answers {response.status}; is it a kvatlas gateway?")
            return msgspec.json.decode(await response.read(), type=wire.PeerModels).versions
