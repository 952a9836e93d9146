"""Runs an audit: attach to the engines, wait for their earlier events, listen, and report."""

import asyncio
import contextlib
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import aiohttp

from kvatlas import UnavailableError
from kvatlas_agent import agent
from kvatlas_agent.audit.listener import Listener
from kvatlas_agent.audit.report import AuditReport, Prices, pool_report
from kvatlas_agent.audit.totals import EngineTotals
from kvatlas_agent.config import AgentConfig
from kvatlas_agent.engine.http import EngineHttp
from kvatlas_agent.storage.directory import DataDirectory
from kvatlas_core.naming import some_of
from kvatlas_engines import adapter_for

_TICK_S = 0.2
_ATTACH_S = 15.0  # after this long, the audit begins without the engines that are not ready
_READ_TOTALS_S = 1.0  # what an engine does in this time before it stops is not counted
_LAST_REPLAY_S = 1.5  # an engine that is followed by its replay socket is asked each second

# Is told the seconds listened so far, from the moment that the audit begins.
OnProgress = Callable[[float], None]


async def audit(
    config: AgentConfig,
    duration_s: float,
    prices: Prices,
    stop: asyncio.Event,
    on_progress: OnProgress,
) -> AuditReport:
    """Setting `stop` ends it early. Raises UnavailableError if it reaches no engine."""
    started: asyncio.Future[Listener] = asyncio.get_running_loop().create_future()

    def new_host(config: AgentConfig, data: DataDirectory, tasks: asyncio.TaskGroup) -> Listener:
        started.set_result(listener := Listener(config, data, tasks))
        return listener

    async def listen() -> AuditReport:
        connector = aiohttp.TCPConnector(ssl=config.engine_tls.context())
        async with aiohttp.ClientSession(connector=connector) as session:
            run = _Run(config, await started, session)
            await run.attach(stop)
            return run.report(await run.listen(duration_s, stop, on_progress), prices)

    with tempfile.TemporaryDirectory(prefix="kvatlas-") as folder:  # for the agent's own id
        config = replace(config, is_audit=True, allow_no_events=True, data_dir=Path(folder))
        done, listening = asyncio.Event(), asyncio.create_task(listen())
        listening.add_done_callback(lambda _: done.set())
        try:
            await agent.run(config, done, new_host)
        finally:
            listening.cancel()
        return listening.result()


class _Run:
    def __init__(self, config: AgentConfig, host: Listener, session: aiohttp.ClientSession) -> None:
        self._config, self._host, self._session = config, host, session
        self._engines: dict[tuple[str, str], EngineTotals] = {}  # by model and URL

    async def attach(self, stop: asyncio.Event) -> None:
        def is_ready() -> bool:
            audited = self._host.audited.values()
            caught_up = all(each.has_caught_up for each in audited)
            return bool(audited) and caught_up and not self._unreached()

        deadline = time.monotonic() + _ATTACH_S
        while not (is_ready() or stop.is_set()) and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_S)
        if not self._host.audited:
            raise UnavailableError("no engine that prefills could be reached")

    async def listen(
        self, duration_s: float, stop: asyncio.Event, on_progress: OnProgress
    ) -> float:
        """Returns how long it listened."""
        await self._follow_nodes()
        began = read_at = time.monotonic()
        while (listened_s := time.monotonic() - began) < duration_s and not stop.is_set():
            on_progress(listened_s)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), min(_TICK_S, duration_s - listened_s))
            await self._follow_nodes()
            if time.monotonic() - read_at > _READ_TOTALS_S:
                read_at = time.monotonic()
                await self._read_totals()
        await self._read_totals()
        if any(node.unheard_reason for node in self._host.nodes):
            await asyncio.sleep(_LAST_REPLAY_S)
        self._host.flush()
        return max(listened_s, _TICK_S)

    def report(self, duration_s: float, prices: Prices) -> AuditReport:
        pools = []
        for model in sorted({node.spec.model for node in self._host.audited}):
            nodes = [node for node in self._host.audited if node.spec.model == model]
            engines = [totals for (of, _), totals in self._engines.items() if of == model]
            pools.append(pool_report(self._host.ledgers[model], nodes, engines, duration_s, prices))
        unreached = self._unreached()
        notes = [f"These engines were not reached: {some_of(unreached)}."] if unreached else []
        return AuditReport(datetime.now(UTC), duration_s, prices.node_price_per_hour, pools, notes)

    def _unreached(self) -> list[str]:
        """An engine's first node has the engine's own id."""
        reached = {node.name for node in (*self._host.nodes, *self._host.audited)}
        named = [engine.node_id for engine in self._config.engines] + self._host.listed
        return [name for name in named if name not in reached]

    async def _follow_nodes(self) -> None:
        """Begin to count the nodes that have caught up, and their engines' totals with them."""
        new: list[EngineTotals] = []
        capacities: Counter[str] = Counter()
        for node in filter(self._host.audited.__contains__, self._host.nodes):
            spec, audited = node.spec, self._host.audited[node]
            capacities[spec.model] += node.load.capacity_tokens if node.load else 0
            audited.is_counted = audited.is_counted or audited.has_caught_up
            if audited.is_counted and (spec.model, spec.endpoint) not in self._engines:
                http = EngineHttp(self._session, spec.endpoint, self._config.engine_headers)
                new.append(EngineTotals(http, adapter_for(spec.engine.kind)))
                self._engines[spec.model, spec.endpoint] = new[-1]
        for model, tokens in capacities.items():
            ledger = self._host.ledgers[model]
            ledger.capacity_tokens = max(tokens, ledger.capacity_tokens)
        await asyncio.gather(*(totals.read() for totals in new))

    async def _read_totals(self) -> None:
        """Not of an engine that has left, whose address may be another's by now."""
        attached = {(node.spec.model, node.spec.endpoint) for node in self._host.nodes}
        await asyncio.gather(*(self._engines[at].read() for at in attached & self._engines.keys()))
