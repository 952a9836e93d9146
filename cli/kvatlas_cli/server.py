"""`kvatlas server`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from kvatlas import SetupError
from kvatlas.policy import DefaultPolicy, load_policy
from kvatlas.transport.channels import split_address
from kvatlas.transport.credentials import key_secret
from kvatlas_cli.daemon import Format, Level, LogFormat, LogLevel, run_daemon
from kvatlas_cli.options import HttpCert, HttpKey, KeySecretFile, new_app
from kvatlas_server.config import Etcd, Limits, ServerConfig, Tls
from kvatlas_serving.tls import tls_files

app = new_app()

LISTEN, HTTP = "127.0.0.1:7400", "127.0.0.1:7401"


@app.command()
def server(
    *,
    listen: Annotated[str, Option(metavar="ADDR", help="The gRPC port.")] = LISTEN,
    http: Annotated[
        str, Option(metavar="ADDR", help="Status page, metrics and health; 'off' for none.")
    ] = HTTP,
    http_cert: HttpCert = None,
    http_key: HttpKey = None,
    data_dir: Annotated[
        Path | None,
        Option(
            help="Where a lone server keeps its registry; by default under ~/.local/state. "
            "With --etcd, a registry found there moves to etcd."
        ),
    ] = None,
    etcd: Annotated[
        str | None, Option(metavar="URL,...", help="Join the cluster kept in this etcd.")
    ] = None,
    advertise: Annotated[
        str | None, Option(metavar="ADDR", help="How others reach this server, if not --listen.")
    ] = None,
    etcd_prefix: Annotated[str, Option(help="Tells clusters in one etcd apart.")] = Etcd.prefix,
    etcd_ca: Annotated[Path | None, Option(help="The authority of etcd's certificate.")] = None,
    etcd_cert: Annotated[Path | None, Option(help="Our certificate for etcd.")] = None,
    etcd_key: Annotated[Path | None, Option(help="The key of --etcd-cert.")] = None,
    agent_token_file: Annotated[
        Path | None, Option(help="Agents' tokens, one a line; or set KVATLAS_AGENT_TOKEN.")
    ] = None,
    router_token_file: Annotated[
        Path | None, Option(help="Routers' tokens, one a line; or set KVATLAS_ROUTER_TOKEN.")
    ] = None,
    viewer_token_file: Annotated[
        Path | None, Option(help="Read-only tokens, one a line; or set KVATLAS_VIEWER_TOKEN.")
    ] = None,
    admin_token_file: Annotated[
        Path | None, Option(help="Operators' tokens, one a line; or set KVATLAS_ADMIN_TOKEN.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(help="Serve TLS with this certificate.")] = None,
    tls_key: Annotated[Path | None, Option(help="The key of --tls-cert.")] = None,
    tls_client_ca: Annotated[
        Path | None, Option(help="Demand a certificate from this authority of every caller.")
    ] = None,
    tls_ca: Annotated[
        Path | None, Option(help="The authority of other servers; by default --tls-client-ca.")
    ] = None,
    tls_server_name: Annotated[
        str | None, Option(help="The name to expect in other servers' certificates.")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Allow listening beyond loopback without tokens or TLS.")
    ] = False,
    key_secret_file: KeySecretFile = None,
    max_nodes: Annotated[int, Option(min=1, help="On this server.")] = Limits.nodes,
    max_bookings: Annotated[
        int, Option(min=4, help="In a pool; one router may hold a quarter.")
    ] = Limits.bookings,
    max_held: Annotated[
        int, Option(min=4, help="Requests in a pool's queue; one tenant may have a quarter.")
    ] = Limits.queued,
    max_index_mib: Annotated[
        int, Option(min=1, help="Past it, the largest node is refused.")
    ] = Limits.index_bytes >> 20,
    forget_after_s: Annotated[
        float, Option(min=4, help="Forget a node whose agent is silent for this long.")
    ] = Limits.forget_after_s,
    policy: Annotated[
        str | None, Option(metavar="MODULE:CLASS", help="Place by a policy of your own.")
    ] = None,
    log_level: LogLevel = Level.INFO,
    log_format: LogFormat = Format.TEXT,
) -> None:
    """Run a metadata server. It needs no other service; with --etcd it joins a cluster."""
    tls = None
    if tls_cert and tls_key:
        tls = Tls(
            cert=tls_cert,
            key=tls_key,
            client_ca=tls_client_ca,
            ca=tls_ca,
            server_name=tls_server_name,
        )
    elif tls_cert or tls_key or tls_client_ca or tls_ca:
        raise SetupError("TLS needs both --tls-cert and --tls-key")
    cluster = None
    if etcd is not None:
        urls = [url.strip() for url in etcd.split(",") if url.strip()]
        if not urls:
            raise SetupError("--etcd names no endpoint")
        cluster = Etcd(urls=urls, prefix=etcd_prefix, ca=etcd_ca, cert=etcd_cert, key=etcd_key)
    elif etcd_ca or etcd_cert or etcd_key or etcd_prefix != Etcd.prefix:
        raise SetupError("the --etcd-* flags need --etcd; without it this server would run alone")
    http_tls = tls_files("--http", http_cert, http_key)
    if http_tls and http in ("", "off"):
        raise SetupError("--http-cert has no port to serve, since --http is off")
    files = {
        "agent": agent_token_file,
        "router": router_token_file,
        "viewer": viewer_token_file,
        "admin": admin_token_file,
    }
    config = ServerConfig(
        listen=listen,
        http=None if http in ("", "off") else http,
        data_dir=data_dir or default_data_dir(listen),
        advertise=advertise,
        etcd=cluster,
        tls=tls,
        http_tls=http_tls,
        tokens={
            role: source
            for role, file in files.items()
            if (source := file or os.environ.get(f"KVATLAS_{role.upper()}_TOKEN"))
        },
        secret=key_secret(key_secret_file),
        insecure=insecure,
        policy=load_policy(policy) if policy else DefaultPolicy,
        limits=Limits(
            nodes=max_nodes,
            bookings=max_bookings,
            queued=max_held,
            index_bytes=max_index_mib << 20,
            forget_after_s=forget_after_s,
        ),
    )

    from kvatlas_server.serve import serve

    run_daemon(lambda stop: serve(config, stop), log_level, log_format)


def default_data_dir(listen: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "kvatlas" / f"server-{split_address(listen)[1]}"


def own_secret_path() -> Path:
    """Where a gateway with API keys keeps the fleet secret of the server that it runs."""
    return default_data_dir(LISTEN).parent / "key-secret"
