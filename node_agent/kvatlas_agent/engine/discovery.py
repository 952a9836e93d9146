"""Finds an engine's model, ranks and event sockets. Explicit flags come first."""

import asyncio
import logging
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import urlsplit

from kvatlas import SetupError
from kvatlas.transport.channels import is_loopback
from kvatlas_agent.config import AgentConfig, EngineConfig, is_this_host
from kvatlas_agent.engine import connectors, sglang, vllm
from kvatlas_agent.engine.http import EngineHttp, EngineRefusalError
from kvatlas_agent.events.tiers import USUALLY_SHARED, Tiers
from kvatlas_proto.v1.types_pb2 import Engine

_WILDCARDS = ("*", "0.0.0.0", "::", "[::]")
_SLOW_S = 3.0

_log = logging.getLogger(__name__)


class Side(Enum):
    """Our end of the event socket."""

    CONNECT = auto()
    BIND = auto()
    # vLLM names a plain address both when it connects there and when it bound a free port.
    BIND_IF_FREE = auto()
    NONE = auto()  # the engine has no socket that we know of


class Source(NamedTuple):
    events: str
    side: Side
    replay: str | None
    rank: int | None = None  # None if the batches tell


class Layout(NamedTuple):
    model: str
    role: str
    sources: tuple[Source, ...]
    engine: Engine
    tiers: Tiers
    ranks: tuple[int, ...] = ()  # behind the engine's URL, in the order that its header counts
    no_events: str = ""  # why there are none, and the flag to set


def given_layout(config: AgentConfig, engine: EngineConfig) -> Layout:
    """Of an engine without a URL."""
    sources = (_given_source(engine, engine.replay),)
    return Layout(
        config.model or "", config.role or "both", sources, Engine(), _with_flags(Tiers(), config)
    )


async def discover(http: EngineHttp, config: AgentConfig, engine: EngineConfig) -> Layout:
    """Raises EngineError while the engine is not up, and SetupError if it is not set up for us."""
    await http.check_health()
    models = await http.models()
    sources = await http.read(vllm.SOURCES_ROUTE, dict[int, vllm.Publisher])
    info = None
    if sources is None:
        info = await http.read(sglang.INFO_ROUTE, sglang.ServerInfo)
        info = info or await http.read(sglang.OLD_INFO_ROUTE, sglang.ServerInfo)
    described = Engine(served_names=models.names, context_tokens=models.context_tokens)
    if models.owner in (vllm.KIND, sglang.KIND):
        described.kind = models.owner
    if info and described.kind != vllm.KIND:
        sglang.describe(info, described)
    else:
        described.release = await _vllm_release(http)
    model = config.model or next(iter(described.served_names), None)
    if not model:
        raise SetupError(f"{http.url}/v1/models names no model: check the URL, or give --model")
    publishers = sglang.publishers(info) if info else vllm.publishers(sources or {})
    mode = info.disaggregation_mode if info else None
    role = config.role or (mode if mode in ("prefill", "decode") else None) or "both"

    host = urlsplit(http.url).hostname or ""
    is_sglang = info and described.kind == sglang.KIND
    tiers = sglang.tiers(info, host) if info and is_sglang else await _vllm_tiers(http, host)
    tiers = _with_flags(tiers, config)
    hosts = config.rank_hosts or (host,)
    if len(publishers) % len(hosts):
        raise SetupError(
            f"{len(hosts)} hosts cannot share {len(publishers)} ranks: see --rank-host"
        )
    found = [
        _source(publisher, hosts[number * len(hosts) // len(publishers)], rank)
        for number, (rank, publisher) in enumerate(publishers.items())
    ]
    endpoints = [at for each in publishers.values() for at in (each.endpoint, each.replay_endpoint)]
    described.open_event_sockets = _open_without_need(
        [*endpoints, engine.events, engine.replay], hosts
    )
    if engine.events:
        replay = engine.replay or (found[0].replay if len(found) == 1 else None)
        return Layout(
            model, role, (_given_source(engine, replay),), described, tiers, tuple(publishers)
        )
    if not found:
        flag = sglang.EVENTS_FLAG if info else vllm.EVENTS_FLAG
        flag += " (with other ports for each engine on a host)"
        advice = f"the engine at {http.url} publishes no KV events: start it with {flag}"
        if sources is None and info is None:
            advice = (
                f"the engine at {http.url} does not say where it publishes KV events: start it "
                f"with {flag}, and give the agent --events and --replay"
            )
        if not config.allow_no_events:
            raise SetupError(advice)
        described.no_events = True
        return Layout(model, role, (Source("", Side.NONE, None),), described, tiers, (), advice)
    if engine.replay and len(found) > 1:
        raise SetupError(f"--replay names one socket, but {http.url} has {len(found)} ranks")
    if engine.bind:
        found = [source._replace(side=Side.BIND) for source in found]
    if engine.replay:
        found = [found[0]._replace(replay=engine.replay)]
    return Layout(model, role, tuple(found), described, tiers, tuple(publishers))


def _open_without_need(endpoints: list[str | None], hosts: tuple[str, ...]) -> bool:
    """Whether a socket is beyond loopback, although all the ranks' `hosts` are this one."""
    addresses = [
        endpoint.removeprefix("tcp://").rpartition(":")[0].strip("[]")
        for endpoint in endpoints
        if endpoint and endpoint.startswith("tcp://")
    ]
    return not all(map(is_loopback, addresses)) and all(map(is_this_host, (*hosts, *addresses)))


async def _vllm_release(http: EngineHttp) -> str:
    try:
        release = await http.read(vllm.RELEASE_ROUTE, vllm.Release)
    except (EngineRefusalError, SetupError):  # a proxy in front may forbid the route
        return ""
    return release.version if release else ""


async def _vllm_tiers(http: EngineHttp, host: str) -> Tiers:
    notice = "waiting for the engine at %s to answer %s, which may take a minute the first time"
    telling = asyncio.get_running_loop().call_later(
        _SLOW_S, _log.info, notice, http.url, connectors.INFO_ROUTE
    )
    try:
        info = await http.read(connectors.INFO_ROUTE, connectors.ServerInfo)
    except EngineRefusalError:
        info = None
    finally:
        telling.cancel()
    return connectors.tiers(info, host) if info else Tiers()


def _with_flags(tiers: Tiers, config: AgentConfig) -> Tiers:
    if config.shared_store:
        media = frozenset(config.shared_media) or tiers.shared_media or USUALLY_SHARED
        tiers = replace(tiers, shared_store=config.shared_store, shared_media=media)
    return replace(tiers, ttl_s=config.tier_ttl_s)


def _given_source(engine: EngineConfig, replay: str | None) -> Source:
    return Source(engine.events or "", Side.BIND if engine.bind else Side.CONNECT, replay)


def _source(publisher: vllm.Publisher, host: str, rank: int) -> Source:
    events = publisher.endpoint
    replay = _reachable(publisher.replay_endpoint, host) if publisher.replay_endpoint else None
    wildcard = "*" in events or "::" in events or events.startswith("ipc://")
    if publisher.bind or (wildcard and publisher.bind is None):
        return Source(_reachable(events, host), Side.CONNECT, replay, rank)
    return Source(events, Side.BIND_IF_FREE, replay, rank)


def _reachable(endpoint: str, host: str) -> str:
    """A bound endpoint with the engine's host in place of a wildcard."""
    address, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not endpoint.startswith("tcp://") or address not in _WILDCARDS:
        return endpoint
    # With IPv6 on, ZeroMQ would take "localhost" for ::1, where `*` does not listen.
    host = "127.0.0.1" if host == "localhost" else host
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
