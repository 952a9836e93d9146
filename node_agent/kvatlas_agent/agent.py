"""Starts the parts of an agent, and stops them."""

import asyncio
import contextlib
import gc
from functools import partial

import aiohttp
import zmq

from kvatlas import KvatlasError, NotFoundError
from kvatlas.transport.credentials import call_metadata, channel_credentials
from kvatlas_agent.config import AgentConfig
from kvatlas_agent.engine.drain import Drains
from kvatlas_agent.engine.drain_socket import Answer, DrainCommand, listening
from kvatlas_agent.engine.lifecycle import EngineSupervisor
from kvatlas_agent.host import Host
from kvatlas_agent.storage.directory import DataDirectory


async def run(config: AgentConfig, stop: asyncio.Event) -> None:
    """Serve until `stop` is set. Raises a KvatlasError if the agent cannot go on."""
    # Links tolerate unreadable credential files, as during a rotation. At start-up an unreadable
    # file is a mistake, so fail now.
    call_metadata(config.credentials)
    channel_credentials(config.credentials)
    try:
        with contextlib.closing(DataDirectory(config.data_path)) as directory:
            async with asyncio.TaskGroup() as group:
                await _serve(config, Host(config, directory, group), group, stop)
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
        stack.callback(context.destroy, linger=0)
        connector = aiohttp.TCPConnector(limit=0, ssl=config.engine_tls.context())
        session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        await stack.enter_async_context(session)
        drains = Drains(config.data_path, [engine.node_id for engine in config.engines])
        engines = [
            EngineSupervisor(config, each, host, context, session, drains)
            for each in config.engines
        ]
        await stack.enter_async_context(
            listening(config.data_path, partial(_handle_command, engines))
        )
        attached = [engine.attached for engine in engines]
        if config.http:
            from kvatlas_agent.monitoring import agent_app
            from kvatlas_serving.ports import bind, serve_http

            app, listeners = agent_app(host, attached), await bind("--http", config.http)
            await stack.enter_async_context(serve_http(app, listeners, config.http_tls))
        # Objects made at start-up live for ever, so the garbage collector need not scan them.
        gc.freeze()
        parts = (host.run(), _prune(host, attached), *(engine.run() for engine in engines))
        tasks = [group.create_task(part) for part in parts]
        try:
            await stop.wait()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await host.stop()


def _handle_command(engines: list[EngineSupervisor], command: DrainCommand) -> Answer:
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


async def _prune(host: Host, attached: list[asyncio.Event]) -> None:
    for engine in attached:
        await engine.wait()
    host.directory.drop_unclaimed()
