"""One engine's life: wait for it, attach to its ranks, and attach anew if it comes back changed."""

import asyncio
import contextlib
import logging
import re
import time

import aiohttp

from kvatlas import SetupError
from kvatlas_agent.config import AgentConfig, EngineConfig
from kvatlas_agent.engine.drain import Drain, Drains
from kvatlas_agent.engine.http import EngineHttp
from kvatlas_agent.engine.layout import Layout, Side, Source, discover, given_layout
from kvatlas_agent.engine.poller import Poller
from kvatlas_agent.engine.ranks import Ranks
from kvatlas_agent.engine.subscriber import REPLAY_TIMEOUT_S, Context, Subscriber, nodes_of
from kvatlas_agent.host import Host
from kvatlas_agent.node import AgentNode, NodeSpec
from kvatlas_agent.pace import next_tick
from kvatlas_core.keys import stable_hash
from kvatlas_engines.discovery import EngineError, EngineRefusalError, EngineSlowError
from kvatlas_proto.v1.types_pb2 import ROLE_BOTH, ROLE_DECODE, ROLE_PREFILL

_ROLES = {"both": ROLE_BOTH, "prefill": ROLE_PREFILL, "decode": ROLE_DECODE}
_TICK_S = 0.2
_RETRY_S = 0.25
_CONNECT_S = 2.0  # how long an event socket may take to connect before that is a fault
_CONNECT_POLL_S = 0.01
# For an engine without a URL, ZeroMQ's pings are the only health check, so the timeout is short.
# With a URL, they only clean up a connection whose other end has vanished.
_PING_TIMEOUT_S, _LONG_PING_TIMEOUT_S = 2.0, 20.0

_log = logging.getLogger(__name__)


class EngineSupervisor:
    def __init__(
        self,
        config: AgentConfig,
        engine: EngineConfig,
        host: Host,
        context: Context,
        session: aiohttp.ClientSession,
        drains: Drains,
    ) -> None:
        self.node_id = engine.node_id
        self._config, self._engine, self._host, self._context = config, engine, host, context
        # An engine may generate a token to answer /health.
        health_route = "/v1/models" if config.is_audit else "/health"
        self._http: EngineHttp | None = None
        if engine.url:
            self._http = EngineHttp(session, engine.url, config.engine_headers, health_route)
        endpoint = engine.advertise_url or (self._http.url if self._http else "")
        self._endpoint = endpoint.rstrip("/")
        self._subscribers: list[Subscriber] = []
        self._poller: Poller | None = None
        self._version: str | None = None
        self._adapters: tuple[str, ...] | None = None
        self._serving = False
        self._unchecked = ""  # why the engine now at the URL may not be the one that was attached
        self._drains = drains
        self._is_wanted = True  # by the source that listed it, if any
        self._is_absent = False  # nothing answers at the URL, while we wait to attach
        self._seen_ends = 0
        self.attached = asyncio.Event()

    @property
    def nodes(self) -> list[AgentNode]:
        return nodes_of(self._subscribers) if self._serving else []

    def drain(self) -> None:
        """Have the servers send this engine no new requests, until a new process replaces it."""
        self._follow_drain()  # so that earlier disconnections cannot end this drain
        if not self._drains.get(self.node_id):
            _log.info("node %s is drained for a shutdown", self.node_id)
            self._drains.set(self.node_id, Drain())
            self._follow_drain()

    def undrain(self) -> None:
        self._drains.set(self.node_id, None)
        self._follow_drain()

    def set_wanted(self, is_wanted: bool) -> None:
        """An engine that its source does not want is drained."""
        if is_wanted != self._is_wanted:
            self._is_wanted = is_wanted
            self._follow_drain()

    def waiting_for(self) -> str:
        """What a drain is still waiting for, or an empty string once the engine may stop.

        The engine's own count is checked too, since it includes requests that bypassed kvatlas.
        """
        if self._is_absent or not self._drains.get(self.node_id):
            return ""
        if not self._serving:
            return "the agent has yet to attach to the engine"
        left = 0
        for node in self.nodes:
            if (bookings := self._host.bookings(node)) is None:
                return "a server has yet to confirm the drain"
            load = None if node.down_reason else node.load
            left += max(bookings, load.running + load.waiting if load else 0)
        return f"requests left: {left}" if left else ""

    async def run(self) -> None:
        while True:
            layout = await self._wait_for_engine()
            async with asyncio.TaskGroup() as group:
                tasks = await self._attach(layout, group)
                await self._supervise(layout)
                for task in tasks:
                    task.cancel()
            url = self._engine.url
            _log.info("the engine at %s came back changed, so it is attached anew", url)
            self._host.dismiss(self.nodes)
            self._serving, self._unchecked = False, ""

    async def _wait_for_engine(self) -> Layout:
        if self._http is None:
            return given_layout(self._config, self._engine)
        told = False
        while True:
            try:
                layout = await discover(self._http, self._config, self._engine)
                self._version, _ = await self._http.adapter.live_settings(self._http)
                self._adapters = (await self._http.models()).adapters
                self._is_absent = False
                return layout
            except EngineError as error:
                self._is_absent = not isinstance(error, EngineRefusalError | EngineSlowError)
                self._follow_drain()
                if not told:
                    _log.warning("waiting for the engine at %s: %s", self._http.url, error)
                    told = True
            await asyncio.sleep(_RETRY_S)

    async def _attach(self, layout: Layout, group: asyncio.TaskGroup) -> list[asyncio.Task[None]]:
        self._subscribers = [self._subscribe(layout, source) for source in layout.sources]
        if layout.engine.open_event_sockets:
            _log.warning(
                "other hosts can read the prompts of node %s from its event sockets: put both "
                "endpoints of its --kv-events-config on tcp://127.0.0.1",
                self.node_id,
            )
        for warning in layout.warnings:
            _log.warning("the engine of node %s: %s", self.node_id, warning)
        connect_by = time.monotonic() + _CONNECT_S
        tasks = [group.create_task(subscriber.run()) for subscriber in self._subscribers]
        if self._http:
            self._poller = poller = Poller(self._http, self._subscribers)
            await poller.poll_once()
            tasks.append(group.create_task(poller.run(flush=self._config.flush_on_change)))
        # Wait for a replay to confirm a saved mirror, so that the servers never see the node empty.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REPLAY_TIMEOUT_S):
                for subscriber in self._subscribers:
                    if subscriber.source.replay and subscriber.ranks.first.mirror.groups:
                        await subscriber.caught_up.wait()
        # Also give the sockets time to connect, so that a healthy node is first seen as ready.
        while time.monotonic() < connect_by and not all(s.is_connected for s in self._subscribers):
            await asyncio.sleep(_CONNECT_POLL_S)
        self._serving = True
        self._report_health("", overdue=False)
        self._follow_drain()
        self._host.serve(self.nodes)
        self.attached.set()
        return tasks

    def _subscribe(self, layout: Layout, source: Source) -> Subscriber:
        parallel = len(layout.sources) > 1
        node = self._open(layout, source, source.rank if parallel and source.rank else None)
        if source.rank is None:
            ranks = Ranks(node, lambda rank: self._open(layout, source, rank))
            for name in self._host.directory.saved_nodes():
                if found := re.fullmatch(re.escape(self._engine.node_id) + r"-dp(\d+)", name):
                    ranks.reopen(int(found[1]))
        else:
            node.set_rank(source.rank if parallel else None)
            ranks = Ranks(node)
        _log.info("node %s of %s follows %s", node.name, layout.model, source.events or "no events")
        if layout.no_events and self._config.is_audit:
            _log.warning("%s", layout.no_events)
        elif layout.no_events:
            _log.warning("routing to %s is approximate, since %s", node.name, layout.no_events)
        elif not (source.replay or self._config.is_audit):
            _log.warning(
                "node %s has no replay socket, so a lost batch or a restart of the agent costs its "
                'claims: set "replay_endpoint" in the engine\'s --kv-events-config%s',
                node.name,
                ", and give --replay" if self._engine.events else "",
            )
        silence_s = _LONG_PING_TIMEOUT_S if self._http else _PING_TIMEOUT_S
        return Subscriber(self._context, source, ranks, self._host, silence_s)

    def _open(self, layout: Layout, source: Source, rank: int | None) -> AgentNode:
        """`rank` is None for the engine's first node, which has the plain id."""
        config, directory, identity = self._config, self._host.directory, self._engine.identity
        spec = NodeSpec(
            name=self._engine.node_id + ("" if rank is None else f"-dp{rank}"),
            model=layout.model,
            agent_id=stable_hash(identity) if identity else directory.agent_id,
            is_discovered=bool(identity),
            address=self._engine.address,
            epoch=directory.next_epoch(),
            has_replay=source.replay is not None,
            endpoint=self._endpoint,
            role=_ROLES[layout.role],
            zone=config.zone,
            configured_version=config.model_version,
            reported_version=self._version,
            secret=config.secret,
            engine=layout.engine,
            ranks=layout.ranks,
            tiers=layout.tiers,
            guesses_parents=config.is_audit,
        )
        saved = directory.take(spec.name)
        node = AgentNode(
            spec, None if layout.no_events else saved, self._host.save_soon, self._ask_version
        )
        node.list_models((), self._adapters, {})
        node.set_stopping(self._drains.get(self.node_id) is not None or not self._is_wanted)
        if rank is not None:
            node.set_rank(rank)
        if self._serving:
            self._host.serve([node])
        return node

    def _ask_version(self) -> None:
        if self._poller:
            self._poller.ask_version_now()

    async def _supervise(self, layout: Layout) -> None:
        """Keep the nodes' health up to date. Returns when the engine's layout has changed."""
        attached_at = ticked_at = time.monotonic()
        reason, warned, was_down = "", False, False
        check: asyncio.Task[bool] | None = None
        seen_breaks = 0
        try:
            while True:
                await next_tick(_TICK_S)
                now = time.monotonic()
                if self._poller and now - ticked_at > 1:
                    self._poller.excuse_silence()
                ticked_at, overdue = now, now - attached_at > _CONNECT_S
                if self._poller and self._poller.is_unreachable:
                    self._unchecked = "is back, and is being checked for changes"
                reason = self._report_health(reason, overdue)
                self._follow_drain()
                # An audit must not take the port of an agent that restarts.
                for subscriber in () if self._config.is_audit else self._subscribers:
                    subscriber.bind_if_freed()
                if overdue and not (warned or layout.no_events or self._config.is_audit):
                    self._warn_if_unconnected()
                    warned = True
                # An engine may restart with another model or other ports, or switch its role.
                breaks = sum(subscriber.disconnections for subscriber in self._subscribers)
                if check and check.done() and check.result():
                    return
                is_down = bool(self._poller and self._poller.down_reason)
                came_back, was_down = breaks != seen_breaks or (was_down and not is_down), is_down
                role = self._config.role or (self._poller and self._poller.role) or layout.role
                came_back |= role != layout.role and (not check or check.done())
                # Without a socket a quick restart goes unnoticed, so the check runs all along.
                if self._http and (came_back or (layout.no_events and not check)):
                    if check:
                        check.cancel()
                    check = asyncio.create_task(self._differs(self._http, layout))
                    seen_breaks = breaks
        finally:
            if check:
                check.cancel()

    async def _differs(self, http: EngineHttp, layout: Layout) -> bool:
        while True:
            await asyncio.sleep(_RETRY_S)
            try:
                found = await discover(http, self._config, self._engine)
            except EngineError:
                continue
            except SetupError as error:
                # It may serve another model now, and some engines answer under any name.
                self._unchecked = f"cannot be used as it is now: {error}"
            else:
                if found != layout:
                    return True
                self._unchecked = ""
                if all(each.is_connected for each in self._subscribers):
                    return False
            await asyncio.sleep(_CONNECT_S)

    def _follow_drain(self) -> None:
        """End a drain whose engine has been replaced, and tell the nodes."""
        poller, nodes = self._poller if self._serving else None, self.nodes
        ends = sum(subscriber.disconnections for subscriber in self._subscribers)
        ends += sum(node.counts["restarts"] for node in nodes)
        left = ends > self._seen_ends or self._is_absent or bool(poller and poller.is_unreachable)
        self._seen_ends = ends
        if drain := self._drains.get(self.node_id):
            heard = any(s.is_connected or s.source.side is Side.NONE for s in self._subscribers)
            up = self._serving and heard and not (poller and poller.down_reason)
            drain = drain.after(process=poller.process if poller else None, left=left, up=up)
            self._drains.set(self.node_id, drain)
            if drain is None:
                _log.info("node %s has a new engine, so its drain is over", self.node_id)
        for node in nodes:
            node.set_stopping(drain is not None or not self._is_wanted)

    def _report_health(self, before: str, overdue: bool) -> str:
        first = self._subscribers[0]
        if self._poller:
            unchecked = self._unchecked and f"the engine at {self._engine.url} {self._unchecked}"
            reason = self._poller.down_reason or unchecked
        elif first.is_connected or not (overdue or first.has_connected):
            reason = ""
        else:
            reason = f"the engine is not connected at {first.source.events}"
        if reason and not before and first.has_connected:
            _log.warning("%s", reason)
        for subscriber in self._subscribers:
            unheard = "" if subscriber.is_connected else _unheard(subscriber.source, overdue)
            for node in subscriber.ranks.nodes.values():
                node.set_health(reason, unheard)
        return reason

    def _warn_if_unconnected(self) -> None:
        for subscriber in self._subscribers:
            if not subscriber.has_connected:
                _log.warning(
                    "no engine is connected at %s. If it is running, check that this agent is on "
                    "its host. With --events, one end must bind: an engine connects to "
                    "tcp://127.0.0.1:PORT, which the agent then takes with --bind",
                    subscriber.source.events,
                )


def _unheard(source: Source, overdue: bool) -> str:
    if source.side is Side.NONE:
        return (
            "approximate: no KV events are known of its engine, so its cache is guessed from "
            "earlier placements; set the engine's --kv-events-config"
        )
    if not overdue:
        return f"its event socket {source.events} has yet to connect"
    return (
        f"its event socket {source.events} is not heard. Check the port, and that this runs on the "
        "engine's host. For a rank on another host, run `kvatlas agent` with --rank-host"
    )
