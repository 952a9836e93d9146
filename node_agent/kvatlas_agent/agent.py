"""Starts the parts of an agent, and stops them."""

import asyncio
import contextlib
import gc
from collections.abc import Callable, Coroutine
from functools import partial

import aiohttp
import zmq

from kvatlas import KvatlasError, NotFoundError
from kvatlas.transport.credentials import call_metadata, channel_credentials
from kvatlas_agent.config import AgentConfig, EngineConfig
from kvatlas_agent.discovery.base import FoundEngine
from kvatlas_agent.discovery.roster import Roster
from kvatlas_agent.discovery.sources import open_source
from kvatlas_agent.engine.drain import Drains
from kvatlas_agent.engine.drain_socket import Answer, DrainCommand, listening
from kvatlas_agent.engine.lifecycle import EngineSupervisor
from kvatlas_agent.host import Host
from kvatlas_agent.storage.directory import DataDirectory

_MAX_SOCKETS = 32_768  # of ZeroMQ's, which takes four for each rank
_REDISCOVERY_S = 120.0  # how long the saved mirror of a discovered engine waits to be claimed


async def run(
    config: AgentConfig,
    stop: asyncio.Event,
    new_host: Callable[[AgentConfig, DataDirectory, asyncio.TaskGroup], Host] = Host,
) -> None:
    """Serve until `stop` is set. Raises a KvatlasError if the agent cannot go on."""
    # Links tolerate unreadable credential files, as during a rotation. At start-up an unreadable
    # file is a mistake, so fail now.
    call_metadata(config.credentials)
    channel_credentials(config.credentials)
    try:
        with contextlib.closing(DataDirectory(config.data_path)) as directory:
            async with asyncio.TaskGroup() as group:
                await _serve(config, new_host(config, directory, group), group, stop)
    except ExceptionGroup as failures:
        first: Exception = failures
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        if isinstance(first, KvatlasError):
            raise first from None
        raise


async def _serve(
    config: AgentConfig, host: Host, group: asyncio.TaskGroup, stop: asyncio.Event
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        stack.callback(context.destroy, linger=0)
        connector = aiohttp.TCPConnector(limit=0, ssl=config.engine_tls.context())
        session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        await stack.enter_async_context(session)
        named = [engine.node_id for engine in config.engines]
        drains = Drains(config.data_path, None if config.discover else named)

        def supervise(engine: EngineConfig) -> EngineSupervisor:
            return EngineSupervisor(config, engine, host, context, session, drains)

        engines, roster = (
            [supervise(each) for each in config.engines],
            _roster(config, host, supervise),
        )
        await stack.enter_async_context(
            listening(config.data_path, partial(_handle_command, engines, roster))
        )
        if config.http:
            from kvatlas_agent.monitoring import agent_app
            from kvatlas_serving.ports import bind, serve_http

            def has_engines() -> bool:
                return roster.has_heard_all and all(each.attached.is_set() for each in engines)

            app, listeners = agent_app(host, has_engines), await bind("--http", config.http)
            await stack.enter_async_context(serve_http(app, listeners, config.http_tls))
        parts = [host.run(), _prune(config, host, engines), *(engine.run() for engine in engines)]
        parts += _discovering(config, host, roster)
        # Objects made at start-up live for ever, so the garbage collector need not scan them.
        gc.freeze()
        tasks = [group.create_task(part) for part in parts]
        try:
            await stop.wait()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await host.stop()


def _roster(
    config: AgentConfig, host: Host, supervise: Callable[[EngineConfig], EngineSupervisor]
) -> Roster:
    def supervise_found(found: FoundEngine) -> EngineSupervisor:
        engine = EngineConfig(
            url=found.url,
            node=found.node,
            identity=found.identity,
            address=found.address,
            events=config.discovered_events,
            replay=config.discovered_replay,
        )
        config.check_endpoint(engine)
        return supervise(engine)

    scheme = "https" if config.engine_tls.ca else "http"
    return Roster([open_source(text, scheme) for text in config.discover], supervise_found, host)


def _discovering(
    config: AgentConfig, host: Host, roster: Roster
) -> list[Coroutine[None, None, None]]:
    parts = [roster.run()] if config.discover else []
    if config.pod_deletion_cost:
        from kvatlas_agent.discovery.pod_costs import PodCosts

        parts.append(PodCosts(roster, host, config.credentials).run())
    return parts


def _handle_command(given: list[EngineSupervisor], roster: Roster, command: DrainCommand) -> Answer:
    engines = given + [each.supervisor for each in roster.engines.values() if each.supervisor]
    named = [engine for engine in engines if command.node in (None, engine.node_id)]
    if len(named) != 1:
        ids = ", ".join(engine.node_id for engine in engines)
        raise NotFoundError(f"name one of this agent's engines: {ids}")
    (engine,) = named
    if command.action == "drain":
        engine.drain()
    elif command.action == "undrain":
        engine.undrain()
    return Answer([node.name for node in engine.nodes] or [engine.node_id], engine.waiting_for())


async def _prune(config: AgentConfig, host: Host, engines: list[EngineSupervisor]) -> None:
    for engine in engines:
        await engine.attached.wait()
    await asyncio.sleep(_REDISCOVERY_S if config.discover else 0)
    host.directory.drop_unclaimed()
