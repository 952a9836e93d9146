"""Keeps the agent's engines in line with its sources, and with its duties as a replica."""

import asyncio
import logging
import time
from collections.abc import Callable

from kvatlas_agent.discovery.base import MAX_ENGINES, EngineSource, FoundEngine, SourceError
from kvatlas_agent.discovery.engine import DiscoveredEngine
from kvatlas_agent.engine.lifecycle import EngineSupervisor
from kvatlas_agent.host import Host
from kvatlas_agent.pace import next_tick
from kvatlas_proto.v1.uplink_pb2 import Candidacies

_TICK_S = 0.2
_RETRY_S = 1.0

_log = logging.getLogger(__name__)


class Roster:
    def __init__(
        self,
        sources: list[EngineSource],
        supervise: Callable[[FoundEngine], EngineSupervisor],
        host: Host,
    ) -> None:
        self.sources, self._supervise, self._host = sources, supervise, host
        self.engines: dict[str, DiscoveredEngine] = {}  # by node id
        self._listings: dict[EngineSource, list[FoundEngine]] = {}
        self._source_of: dict[str, EngineSource] = {}  # by node id, the last that listed it

    @property
    def has_heard_all(self) -> bool:
        return len(self._listings) == len(self.sources)

    def engines_of(self, source: EngineSource) -> list[DiscoveredEngine]:
        return [engine for node, engine in self.engines.items() if self._source_of[node] is source]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for source in self.sources:
                tasks.create_task(self._watch(source))
            while True:
                await next_tick(_TICK_S)
                now = time.monotonic()
                self._follow_listings(tasks, now)
                self._follow_duties(now)

    async def _watch(self, source: EngineSource) -> None:
        complaint = ""
        while True:
            try:
                async for listing in source.listings():
                    if complaint:
                        _log.info("%s can be read again", source.name)
                    if not listing and self._listings.get(source) != []:
                        _log.warning("%s lists no engine; any that still answer stay", source.name)
                    self._listings[source], complaint = listing[:MAX_ENGINES], ""
            except SourceError as error:
                if str(error) != complaint:
                    complaint = str(error)
                    _log.warning("cannot read %s, so its engines stay: %s", source.name, error)
            await asyncio.sleep(_RETRY_S)

    def _follow_listings(self, tasks: asyncio.TaskGroup, now: float) -> None:
        listed: dict[str, FoundEngine] = {}
        for source in reversed(self.sources):  # so that the first to list an id wins
            for found in self._listings.get(source, ()):
                listed[found.node], self._source_of[found.node] = found, source
        for node, engine in list(self.engines.items()):
            known, latest = engine.found, listed.get(node)
            is_replaced = latest and (latest.url, latest.identity) != (known.url, known.identity)
            if latest and not is_replaced:
                engine.listed(latest)
            # An empty source has more likely gone wrong than lost engines that are still there.
            elif self._listings[self._source_of[node]] or not (engine.answers and known.is_ready):
                engine.unlisted(now)
            if is_replaced or engine.has_left(now):
                _log.info("the engine %s at %s has left", node, known.url)
                self.engines.pop(node).end()
                if not latest:
                    del self._source_of[node]
        for node in listed.keys() - self.engines.keys():
            _log.info("found the engine %s at %s", node, listed[node].url)
            self.engines[node] = DiscoveredEngine(listed[node], self._supervise, self._host, tasks)

    def _follow_duties(self, now: float) -> None:
        """While no server is heard, each engine stays as it is."""
        if duties := self._host.duties():
            reported, followed = set(duties.report), {*duties.report, *duties.stand_by}
            for node, engine in self.engines.items():
                if node in followed:
                    engine.follow(report=node in reported, now=now)
                elif node in duties.leave:
                    engine.hand_over()
        candidacies = Candidacies(agent_id=self._host.directory.agent_id)
        for node, engine in self.engines.items():
            if (candidacy := engine.candidacy()) is not None:
                candidacies.engines[node].CopyFrom(candidacy)
        self._host.stand_for(candidacies)
