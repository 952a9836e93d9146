"""Finds an engine's model, ranks and event sockets. Explicit flags come first."""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from kvatlas import SetupError
from kvatlas.transport.channels import is_loopback
from kvatlas_agent.config import AgentConfig, EngineConfig, is_this_host
from kvatlas_agent.engine.http import EngineHttp
from kvatlas_agent.events.tiers import USUALLY_SHARED, Tiers
from kvatlas_engines import ADAPTERS, UNKNOWN, recognize
from kvatlas_engines.discovery import Description, Offloading, Publisher
from kvatlas_proto.v1.types_pb2 import Engine

_WILDCARDS = ("*", "0.0.0.0", "::", "[::]")
_LONGEST_PATH = 1024  # that a server takes


class Side(Enum):
    """Our end of the event socket."""

    CONNECT = auto()
    BIND = auto()
    # An engine reports a plain address both when it connects there and when it has bound it. So the
    # agent tries to bind, and connects if the port is taken.
    BIND_IF_FREE = auto()
    NONE = auto()  # the engine has no socket that we know of


class Source(NamedTuple):
    events: str
    side: Side
    replay: str | None
    rank: int | None = None  # None if each batch names its rank


class Layout(NamedTuple):
    model: str
    role: str
    sources: tuple[Source, ...]
    engine: Engine
    tiers: Tiers
    # The data-parallel ranks at the engine's URL, in the order that its rank header counts them.
    ranks: tuple[int, ...] = ()
    no_events: str = ""  # if there are no KV events: why, and which flag enables them
    warnings: tuple[str, ...] = ()  # about the engine's settings


def given_layout(config: AgentConfig, engine: EngineConfig) -> Layout:
    """The layout of an engine that has no URL, from the agent's flags alone."""
    return Layout(
        model=config.model or "",
        role=config.role or "both",
        sources=(_given_source(engine, engine.replay),),
        engine=Engine(kind=config.engine_kind),
        tiers=_tiers(Offloading(), config),
    )


async def discover(http: EngineHttp, config: AgentConfig, engine: EngineConfig) -> Layout:
    """Raises EngineError while the engine is not up, and SetupError if it is not set up for us."""
    await http.check_health()
    models = await http.models()
    adapter = ADAPTERS[config.engine_kind] if config.engine_kind else recognize(models.owner)
    http.meet(adapter)
    listed = Description(models.names, models.context_tokens, tokenizer=models.base_path)
    found = await adapter.describe(http, listed)
    if not (model := config.model or next(iter(found.served_names), None)):
        raise SetupError(f"{http.url}/v1/models names no model: check the URL, or give --model")

    publishers, hosts = found.publishers or {}, config.rank_hosts or (http.host,)
    sources, no_events = _sources(publishers, hosts, engine), ""
    if config.is_audit:
        sources = tuple(map(_leaving_the_port_free, sources))
    if not sources:
        no_events = _advice_on_events(http, found, models.owner)
    elif engine.identity and not is_this_host(http.host) and any(map(_is_private, sources)):
        sources, no_events = (), _advice_on_private_events(http)
    if no_events and not config.allow_no_events:
        raise SetupError(no_events)
    endpoints = [at for each in publishers.values() for at in (each.endpoint, each.replay_endpoint)]
    may_get_ids = found.takes_prompt_ids and adapter is not UNKNOWN and not config.is_audit
    described = Engine(
        rendering=await http.rendering((*found.served_names, model)[0]) if may_get_ids else 0,
        kind=adapter.kind,
        release=found.release,
        tokenizer=found.tokenizer if len(found.tokenizer) <= _LONGEST_PATH else "",
        served_names=found.served_names,
        context_tokens=found.context_tokens,
        eviction=f"EVICTION_{found.eviction.name}",
        bootstrap_port=found.bootstrap_port,
        no_events=bool(no_events),
        open_event_sockets=not engine.identity
        and _open_without_need([*endpoints, engine.events, engine.replay], hosts),
    )
    return Layout(
        model=model,
        role=config.role or found.role,
        sources=sources or (Source("", Side.NONE, None),),
        engine=described,
        tiers=_tiers(found.offloading, config),
        ranks=tuple(publishers),
        no_events=no_events,
        warnings=(_unknown_kind(models.owner),) if adapter is UNKNOWN else found.warnings,
    )


def _sources(
    publishers: Mapping[int, Publisher], hosts: tuple[str, ...], engine: EngineConfig
) -> tuple[Source, ...]:
    """The event sockets to follow. `hosts` share the ranks evenly, in order."""
    if len(publishers) % len(hosts):
        raise SetupError(
            f"{len(hosts)} hosts cannot share {len(publishers)} ranks: see --rank-host"
        )
    found = [
        _source(publisher, hosts[number * len(hosts) // len(publishers)], rank)
        for number, (rank, publisher) in enumerate(publishers.items())
    ]
    if engine.events:
        replay = engine.replay or (found[0].replay if len(found) == 1 else None)
        if engine.identity:  # one value serves all the engines of a source
            events, replay = (
                _reachable(engine.events, hosts[0]),
                replay and _reachable(replay, hosts[0]),
            )
            return (Source(events, Side.CONNECT, replay),)
        return (_given_source(engine, replay),)
    if engine.replay and len(found) > 1:
        raise SetupError(f"--replay names one socket, but {engine.url} has {len(found)} ranks")
    if engine.bind:
        found = [source._replace(side=Side.BIND) for source in found]
    return tuple(source._replace(replay=engine.replay or source.replay) for source in found)


def _advice_on_events(http: EngineHttp, found: Description, owner: str | None) -> str:
    subject = f"the engine at {http.url}"
    if http.adapter is UNKNOWN:
        return f"{subject} needs --events and --replay, since {_unknown_kind(owner)}"
    flag = f"{http.adapter.events_flag} (with other ports for each engine on a host)"
    if found.publishers is None:
        return (
            f"{subject} does not say where it publishes KV events: start it with {flag}, "
            "and name those sockets in the --events and --replay of `kvatlas agent` or `audit`"
        )
    return f"{subject} publishes no KV events: start it with {flag}"


def _leaving_the_port_free(source: Source) -> Source:
    """Only one listener can bind the port that an engine connects to. Replay tells the same."""
    can_leave = source.side is Side.BIND_IF_FREE and source.replay
    return source._replace(side=Side.CONNECT) if can_leave else source


def _is_private(source: Source) -> bool:
    """Whether only the engine's own host can reach its events."""
    address = source.events.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    return source.events.startswith("ipc://") or is_loopback(address)


def _advice_on_private_events(http: EngineHttp) -> str:
    return (
        f"the engine at {http.url} publishes KV events only on its own host: give it an agent "
        "there, or put both endpoints of its --kv-events-config on tcp://*"
    )


def _unknown_kind(owner: str | None) -> str:
    return (
        f"it is of an unknown kind (its models are owned by {owner!r:.100}). If it is "
        f"{' or '.join(ADAPTERS)} behind a proxy, run `kvatlas agent` with --engine-kind"
    )


def _open_without_need(endpoints: list[str | None], hosts: tuple[str, ...]) -> bool:
    """Whether a socket listens beyond loopback although every rank runs on this host."""
    addresses = [
        endpoint.removeprefix("tcp://").rpartition(":")[0].strip("[]")
        for endpoint in endpoints
        if endpoint and endpoint.startswith("tcp://")
    ]
    return not all(map(is_loopback, addresses)) and all(map(is_this_host, (*hosts, *addresses)))


def _tiers(offloading: Offloading, config: AgentConfig) -> Tiers:
    tiers = Tiers(**vars(offloading), ttl_s=config.tier_ttl_s)
    if not config.shared_store:
        return tiers
    media = frozenset(config.shared_media) or tiers.shared_media or USUALLY_SHARED
    return replace(tiers, shared_store=config.shared_store, shared_media=media)


def _given_source(engine: EngineConfig, replay: str | None) -> Source:
    return Source(engine.events or "", Side.BIND if engine.bind else Side.CONNECT, replay)


def _source(publisher: Publisher, host: str, rank: int) -> Source:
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
