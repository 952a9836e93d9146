"""The server and the agent that `kvatlas gateway` runs for --engine-url or --discover.

They are processes, so that they do not share the gateway's core, and they end when it does.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import tempfile
from dataclasses import replace
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from kvatlas import Credentials, SetupError
from kvatlas.transport.channels import split_address
from kvatlas.transport.credentials import key_secret
from kvatlas_agent.config import AgentConfig, EngineConfig
from kvatlas_agent.config import default_data_dir as agent_data_dir
from kvatlas_cli.children import how_it_ended, start_child
from kvatlas_cli.daemon import Format, Level, Serve
from kvatlas_cli.server import HTTP, LISTEN, default_data_dir, own_secret_path
from kvatlas_gateway.config import GatewayConfig
from kvatlas_server.config import ServerConfig

_STOP_S = 5.0

log = logging.getLogger("kvatlas.gateway")


class Companions:
    """Without `own_server`, the agent joins the servers that the gateway was given."""

    def __init__(
        self, config: GatewayConfig, engine_urls: list[str], sources: list[str], own_server: bool
    ) -> None:
        self._server = _server_config(config) if own_server else None
        self._made_secret = own_server and bool(config.api_keys_file) and not config.secret
        if self._server:
            config = replace(config, servers=[self._server.listen], secret=self._server.secret)
        self.config = config
        self._agent = AgentConfig(
            servers=self.config.servers,
            credentials=config.credentials or Credentials(),
            engines=[EngineConfig(url=url) for url in engine_urls],
            discover=tuple(sources),
            # Gateways on one host may share a source, and each one's agent needs a directory.
            data_dir=None if engine_urls else agent_data_dir(f"gateway-{config.listen}"),
            zone=config.zone or "",
            secret=config.secret,
            engine_api_key=config.engine_api_key,
            engine_api_key_file=config.engine_api_key_file,
            engine_tls=config.engine_tls,
            allow_no_events=True,
        )

    async def run(self, gateway: Serve, level: Level, form: Format, stop: asyncio.Event) -> None:
        """Run the gateway, agent and server until `stop` is set or any of them ends."""
        if self._server:
            _tell_addresses(self._server)
        if self._made_secret:
            log.info("other programs of this fleet need --key-secret-file %s", own_secret_path())
        loop = asyncio.get_running_loop()
        processes: list[BaseProcess] = []
        ended: list[BaseProcess] = []

        def notice_end(process: BaseProcess) -> None:
            loop.remove_reader(process.sentinel)
            if not stop.is_set():
                ended.append(process)
                stop.set()

        def start(name: str, serve: Serve) -> None:
            processes.append(process := start_child(name, serve, level, form))
            loop.add_reader(process.sentinel, notice_end, process)

        try:
            if self._server:
                start("server", partial(_run_server, self._server))
                await _until_listening(self._server.listen, stop)
            if not stop.is_set():
                start("agent", partial(_run_agent, self._agent))
                await gateway(stop)
        finally:
            for each in reversed(processes):
                loop.remove_reader(each.sentinel)
                each.terminate()
                each.join(_STOP_S)
                each.kill()
                each.join()
        if ended:
            how = how_it_ended(ended[0])
            raise SetupError(f"the gateway's own {ended[0].name} ended with {how}")


async def _until_listening(address: str, stop: asyncio.Event) -> None:
    """So that neither the agent nor the gateway begins by warning of a server that is not there."""
    while not stop.is_set():
        with contextlib.suppress(OSError), socket.create_connection(split_address(address), 1):
            return
        await asyncio.sleep(0.05)


def _server_config(gateway: GatewayConfig) -> ServerConfig:
    """The same defaults as `kvatlas server`, so that a standalone server can later take over."""
    given = gateway.credentials
    if given and (given.tls or given.tls_ca or given.tls_cert or given.token_file):
        raise SetupError("the --tls* and --token-file flags need --server; its own has neither")
    taken = [gateway.listen, *filter(None, [gateway.http])]
    listen, http = _if_free(LISTEN, taken), _if_free(HTTP, taken)
    data_dir = default_data_dir(LISTEN if listen == LISTEN else gateway.listen)
    secret = gateway.secret or (_own_secret(own_secret_path()) if gateway.api_keys_file else b"")
    return ServerConfig(listen=listen, http=http, data_dir=data_dir, secret=secret)


def _own_secret(path: Path) -> bytes:
    """Create or read a fleet secret, which tenants need. Here the gateway runs the whole fleet."""
    folder = path.parent
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            # Written under another name, so that no crash or second gateway leaves half a secret.
            with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
                print(secrets.token_hex(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
    except OSError as error:
        raise SetupError(f"cannot keep a fleet secret in {path}: {error.strerror}") from None
    return key_secret(path)


def _if_free(address: str, taken: list[str]) -> str:
    """`address` if its port is free, or else the same host with another port."""
    host, port = split_address(address)
    try:
        is_ours = any(port == split_address(each)[1] for each in taken)
        probe = socket.create_server((host, 0 if is_ours else port))
    except OSError:
        probe = socket.create_server((host, 0))
    with probe:
        return f"{host}:{probe.getsockname()[1]}"


def _tell_addresses(server: ServerConfig) -> None:
    log.info("the status page is at http://%s", server.http)
    if server.listen != LISTEN:
        log.warning("%s is taken, so other commands need --server %s", LISTEN, server.listen)


async def _run_server(config: ServerConfig, stop: asyncio.Event) -> None:
    from kvatlas_server.serve import serve

    await serve(config, stop)


async def _run_agent(config: AgentConfig, stop: asyncio.Event) -> None:
    from kvatlas_agent.agent import run

    await run(config, stop)
