"""`kvatlas agent`"""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from kvatlas import SetupError
from kvatlas.transport.credentials import key_secret
from kvatlas_agent.config import TIER_TTL_S, AgentConfig, EngineConfig
from kvatlas_cli.daemon import Format, Level, LogFormat, LogLevel, run_daemon
from kvatlas_cli.options import (
    Connection,
    Discover,
    EngineApiKeyFile,
    EngineCa,
    EngineCert,
    EngineKey,
    EngineUrls,
    Events,
    HttpCert,
    HttpKey,
    KeySecretFile,
    Replay,
    new_app,
    nth,
    with_connection,
)
from kvatlas_engines import ADAPTERS
from kvatlas_serving.tls import EngineTls, tls_files

app = new_app()


class EngineRole(StrEnum):
    BOTH = "both"
    PREFILL = "prefill"
    DECODE = "decode"


@app.command()
@with_connection
def agent(
    connection: Connection,
    *,
    engine_url: EngineUrls = None,
    discover: Discover = None,
    pod_deletion_cost: Annotated[
        bool,
        Option("--pod-deletion-cost", help="Tell Kubernetes which discovered pods are warm."),
    ] = False,
    advertise_url: Annotated[
        list[str] | None,
        Option(metavar="URL", help="The engine's URL for routers, if it differs."),
    ] = None,
    node: Annotated[
        list[str] | None,
        Option(metavar="ID", help="The node's id. [default: the engine's HOST:PORT]"),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The model, which names the pool.")
    ] = None,
    events: Events = None,
    bind: Annotated[
        bool, Option("--bind", help="Bind the event socket, for an engine that connects.")
    ] = False,
    replay: Replay = None,
    rank_host: Annotated[
        list[str] | None,
        Option(metavar="HOST", help="Each host of an engine's data-parallel ranks, in order."),
    ] = None,
    shared_store: Annotated[
        str | None,
        Option(metavar="NAME", help="Name the store that the engine shares with others."),
    ] = None,
    shared_medium: Annotated[
        list[str] | None,
        Option(metavar="WORD", help="That store's medium in events. [default: cpu, DISK, STORAGE]"),
    ] = None,
    tier_ttl_s: Annotated[
        float, Option(help="How long to credit a tier that announces no removals.")
    ] = TIER_TTL_S,
    data_dir: Annotated[
        Path | None,
        Option(help="Where to keep the mirror. [default: $XDG_STATE_HOME/kvatlas/agent/ID]"),
    ] = None,
    model_version: Annotated[
        str | None, Option(metavar="V", help="The version of the engine's weights.")
    ] = None,
    role: Annotated[EngineRole | None, Option(help="The phases that the engine runs.")] = None,
    zone: Annotated[str, Option(help="The zone or cluster that the engine is in.")] = "",
    engine_api_key_file: EngineApiKeyFile = None,
    engine_admin_key_file: Annotated[
        Path | None,
        Option(help="Its key for admin routes, if it has one; or set KVATLAS_ENGINE_ADMIN_KEY."),
    ] = None,
    engine_kind: Annotated[
        str | None,
        Option(
            metavar="|".join(ADAPTERS), help="The kind of engine, where it cannot be discovered."
        ),
    ] = None,
    engine_ca: EngineCa = None,
    engine_cert: EngineCert = None,
    engine_key: EngineKey = None,
    allow_no_events: Annotated[
        bool,
        Option("--allow-no-events", help="Serve an engine without KV events, approximately."),
    ] = False,
    flush_on_change: Annotated[
        bool,
        Option("--flush-on-change", help="Flush the engine's cache when its weights change."),
    ] = False,
    http: Annotated[
        str | None, Option(metavar="ADDR", help="Serve /healthz, /readyz and /metrics here.")
    ] = None,
    http_cert: HttpCert = None,
    http_key: HttpKey = None,
    key_secret_file: KeySecretFile = None,
    log_level: LogLevel = Level.INFO,
    log_format: LogFormat = Format.TEXT,
) -> None:
    """Mirror the caches of engines to the servers.

    --engine-url is enough: the engine tells the rest, and a flag that is given comes first. With
    several engines, give --advertise-url, --node, --events or --replay once for each, in order.

    With --discover, engines join and leave while the agent runs, and replicas of it share them.
    """
    if discover and (engine_url or advertise_url or node or bind):
        raise SetupError(
            "--discover cannot go with --engine-url, --advertise-url, --node or --bind"
        )
    count = 0 if discover else len(engine_url or events or ())
    engines = [
        EngineConfig(
            url=nth("--engine-url", engine_url, i, count),
            advertise_url=nth("--advertise-url", advertise_url, i, count),
            node=nth("--node", node, i, count),
            events=nth("--events", events, i, count),
            replay=nth("--replay", replay, i, count),
            bind=bind,
        )
        for i in range(count)
    ]
    config = AgentConfig(
        servers=connection.addresses,
        credentials=connection.credentials,
        engines=engines,
        discover=tuple(discover or ()),
        discovered_events=nth("--events", events, 0, 1) if discover else None,
        discovered_replay=nth("--replay", replay, 0, 1) if discover else None,
        pod_deletion_cost=pod_deletion_cost,
        model=model,
        model_version=model_version,
        role=role and role.value,
        zone=zone,
        data_dir=data_dir,
        secret=key_secret(key_secret_file),
        engine_api_key=os.environ.get("KVATLAS_ENGINE_API_KEY"),
        engine_api_key_file=engine_api_key_file,
        engine_admin_key=os.environ.get("KVATLAS_ENGINE_ADMIN_KEY"),
        engine_admin_key_file=engine_admin_key_file,
        engine_kind=engine_kind,
        engine_tls=EngineTls(ca=engine_ca, cert=engine_cert, key=engine_key),
        flush_on_change=flush_on_change,
        allow_no_events=allow_no_events,
        http=http,
        http_tls=tls_files("--http", http_cert, http_key),
        shared_store=shared_store,
        shared_media=tuple(shared_medium or ()),
        tier_ttl_s=tier_ttl_s,
        rank_hosts=tuple(rank_host or ()),
    )
    from kvatlas_agent.agent import run

    run_daemon(lambda stop: run(config, stop), log_level, log_format)
