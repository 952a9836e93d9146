"""Keeps asking an engine for its health, load, adapters and weight version."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable

from kvatlas import SetupError
from kvatlas_agent.node import Node
from kvatlas_agent.probe import EngineError, EngineSlowError, Probe
from kvatlas_agent.scrape import read_metrics
from kvatlas_agent.subscriber import Subscriber

_INTERVAL_S = 1.0
_SILENCE_S = 2.5  # without an answer or an event, after which the engine is taken for dead
_ADAPTER_INTERVALS = 2

_log = logging.getLogger(__name__)


class Watch:
    def __init__(
        self, probe: Probe, subscribers: list[Subscriber], changed: Callable[[Iterable[Node]], None]
    ) -> None:
        self._probe = probe
        self._subscribers = subscribers
        self._changed = changed
        self._failure = ""
        self._answered_at = time.monotonic()
        self._version_due = asyncio.Event()
        self._warned: set[str] = set()

    @property
    def down_reason(self) -> str:
        if self._failure:
            return f"the engine at {self._probe.url} is down: {self._failure}"
        heard_at = max(self._answered_at, *(each.heard_at for each in self._subscribers))
        if time.monotonic() - heard_at > _SILENCE_S:
            return f"the engine at {self._probe.url} neither answers nor publishes"
        return ""

    def excuse_silence(self) -> None:
        """The agent itself was held up, so the engine's answers may be waiting unread."""
        self._answered_at = time.monotonic()

    def ask_version_now(self) -> None:
        self._version_due.set()

    async def follow_health(self) -> None:
        while True:
            try:
                await self._probe.check_health()
                self._failure, self._answered_at = "", time.monotonic()
            except EngineSlowError:
                continue
            except EngineError as error:
                self._failure = str(error)
            except SetupError as error:
                self._answered_at = time.monotonic()
                self._warn(str(error))
            await asyncio.sleep(_INTERVAL_S)

    async def follow_load(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            await self.scrape()

    async def follow_versions(self, *, flush: bool) -> None:
        for turn in itertools.count():
            self._version_due.clear()
            try:
                if version := await self._probe.version():
                    for node in self._nodes():
                        node.report_version(version)
                if turn % _ADAPTER_INTERVALS == 0:
                    adapters = (await self._probe.models()).adapters
                    for node in self._nodes():
                        node.adapters = adapters
                if flush:
                    await self._flush_if_stale()
            except EngineError:
                pass  # the health check tells
            except SetupError as error:
                self._warn(str(error))
            self._changed(self._nodes())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL_S):
                    await self._version_due.wait()

    async def scrape(self) -> None:
        breaks = [subscriber.disconnections for subscriber in self._subscribers]
        try:
            text = await self._probe.metrics()
            self._answered_at = time.monotonic()
            if text is None:
                self._warn(
                    "the engine has no /metrics to show its load: SGLang needs --enable-metrics"
                )
        except (EngineError, SetupError):
            text = None
        loads, process = read_metrics(text or b"")
        for subscriber, before in zip(self._subscribers, breaks, strict=True):
            for rank, node in subscriber.stream.nodes.items():
                node.load = loads.get(subscriber.source.rank or rank)
                # An answer from before a break may be the old process's.
                node.follower.identify(process if before == subscriber.disconnections else None)

    async def _flush_if_stale(self) -> None:
        stale = {
            node: node.weights.state.version for node in self._nodes() if node.info.stale_reason
        }
        if not stale:
            return
        try:
            await self._probe.flush()
        except EngineError as error:
            self._warn(f"cannot flush the engine at {self._probe.url} yet: {error}")
            return
        _log.info("flushed the engine at %s", self._probe.url)
        for node, version in stale.items():
            node.weights.flush_confirmed(version)

    def _nodes(self) -> list[Node]:
        return [node for each in self._subscribers for node in each.stream.nodes.values()]

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)
