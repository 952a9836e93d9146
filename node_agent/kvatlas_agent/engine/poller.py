"""Keeps asking an engine for its health, load, adapters and weight version."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from kvatlas import SetupError
from kvatlas_agent.engine.http import EngineHttp
from kvatlas_agent.engine.scrape import read_metrics
from kvatlas_agent.engine.subscriber import Subscriber, nodes_of
from kvatlas_agent.pace import next_tick
from kvatlas_engines.discovery import EngineError, EngineRefusalError, EngineSlowError

_INTERVAL_S = 1.0
_SILENCE_S = 2.5  # an engine with no answer and no event for this long counts as down

_log = logging.getLogger(__name__)


class Poller:
    def __init__(self, http: EngineHttp, subscribers: list[Subscriber]) -> None:
        self._http = http
        self._subscribers = subscribers
        self._failure = ""
        # Its health check gets no HTTP response at all, as while the engine restarts.
        self.is_unreachable = False
        self.process: str | None = None  # its start time, as last scraped
        # Why it is halted according to its routes, and whether its metrics say that it is asleep.
        self._halted, self._asleep = "", False
        self.role: str | None = None  # as last reported, if the engine can switch roles
        self._answered_at = time.monotonic()
        self._version_due = asyncio.Event()
        self._asking_version = asyncio.Lock()  # so that answers are applied in order
        self._warned: set[str] = set()

    @property
    def down_reason(self) -> str:
        if self._failure:
            return f"the engine at {self._http.url} is down: {self._failure}"
        if self._halted or self._asleep:
            return f"the engine at {self._http.url} is {'asleep' if self._asleep else self._halted}"
        if time.monotonic() - max(self._answered_at, self._published_at) > _SILENCE_S:
            return f"the engine at {self._http.url} neither answers nor publishes"
        return ""

    @property
    def _published_at(self) -> float:
        return max(subscriber.heard_at for subscriber in self._subscribers)

    def excuse_silence(self) -> None:
        """Reset the silence timer after the agent itself stalled, since answers may be unread."""
        self._answered_at = time.monotonic()

    def ask_version_now(self) -> None:
        self._version_due.set()

    async def run(self, *, flush: bool) -> None:
        """Poll for ever. Each route has its own task, so that a slow one delays no other."""

        async def every(interval: float, ask: Callable[[], Awaitable[None]]) -> None:
            while True:
                await next_tick(interval)
                await self._try(ask)

        async with asyncio.TaskGroup() as group:
            group.create_task(every(_INTERVAL_S, self._check_health))
            group.create_task(every(_INTERVAL_S, self._scrape))
            group.create_task(every(_INTERVAL_S, self._read_halt))
            group.create_task(every(_INTERVAL_S, self._read_live_settings))
            group.create_task(every(_INTERVAL_S, self._read_models))
            if flush:
                group.create_task(every(_INTERVAL_S, self._flush_if_stale))
            while await self._version_due.wait():
                self._version_due.clear()
                await self._try(self._read_live_settings)

    async def poll_once(self) -> None:
        """Ask once for what must be known before the servers hear of the engine."""
        for ask in self._scrape, self._read_halt, self._read_models:
            await self._try(ask)

    async def _scrape(self) -> None:
        adapter = self._http.adapter
        breaks = [subscriber.disconnections for subscriber in self._subscribers]
        try:
            text = await self._http.metrics()
            self._answered_at = time.monotonic()
            self._asleep = bool(text and adapter.is_asleep(text))
            if text is None:
                advice = adapter.metrics_advice and f": {adapter.metrics_advice}"
                self._warn(f"the engine has no /metrics to show its load{advice}")
        except (EngineError, SetupError):
            text = None
        loads, process = read_metrics(text or b"", adapter)
        self.process = process
        for subscriber, before in zip(self._subscribers, breaks, strict=True):
            for rank, node in subscriber.ranks.nodes.items():
                # Metrics requested before a disconnection may be from the old process.
                unbroken = before == subscriber.disconnections
                node.scraped(
                    loads.get(subscriber.source.rank or rank), process if unbroken else None
                )

    async def _try(self, ask: Callable[[], Awaitable[None]]) -> None:
        try:
            await ask()
        except EngineError:
            pass  # the health check reports an engine that is down
        except SetupError as error:
            self._answered_at = time.monotonic()
            self._warn(str(error))

    async def _check_health(self) -> None:
        if not self._failure and time.monotonic() - self._published_at < _INTERVAL_S / 2:
            return
        try:
            await self._http.check_health()
            self._failure, self._answered_at, self.is_unreachable = "", time.monotonic(), False
        except EngineSlowError:
            pass  # `down_reason` notices if the silence lasts
        except EngineError as error:
            self._failure = str(error)
            self.is_unreachable = not isinstance(error, EngineRefusalError)

    async def _read_halt(self) -> None:
        self._halted = await self._http.adapter.why_halted(self._http)

    async def _read_live_settings(self) -> None:
        async with self._asking_version:
            version, self.role = await self._http.adapter.live_settings(self._http)
        if version:
            for node in nodes_of(self._subscribers):
                node.report_version(version)

    async def _read_models(self) -> None:
        models = await self._http.models()
        for node in nodes_of(self._subscribers):
            node.list_models(models.names, models.adapters, models.adapter_paths)

    async def _flush_if_stale(self) -> None:
        nodes = nodes_of(self._subscribers)
        stale = {n: n.versions.state.version for n in nodes if n.versions.state.stale_reason}
        if not stale:
            return
        try:
            await self._http.adapter.flush(self._http)
        except (EngineError, SetupError) as error:
            self._warn(f"cannot flush the engine at {self._http.url} yet: {error}")
            return
        _log.info("flushed the engine at %s", self._http.url)
        for node, version in stale.items():
            node.flush_confirmed(version)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)
