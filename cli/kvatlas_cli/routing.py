"""The flags that `kvatlas gateway` shares with `kvatlas picker`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from kvatlas.transport.credentials import key_secret
from kvatlas_cli.options import (
    Connection,
    EngineApiKeyFile,
    EngineCa,
    EngineCert,
    EngineKey,
    HttpCert,
    HttpKey,
    KeySecretFile,
    sharing,
    with_connection,
)
from kvatlas_gateway.config import RoutingConfig
from kvatlas_serving.tls import EngineTls, tls_files


@with_connection
def _routing(
    connection: Connection,
    *,
    listen_cert: Annotated[
        Path | None, Option(help="Serve --listen over TLS with this certificate.")
    ] = None,
    listen_key: Annotated[Path | None, Option(help="The key of --listen-cert.")] = None,
    listen_client_ca: Annotated[
        Path | None, Option(help="Admit only callers with a certificate from this authority.")
    ] = None,
    http: Annotated[
        str | None, Option(metavar="ADDR", help="Where to serve /healthz, /readyz and /metrics.")
    ] = None,
    http_cert: HttpCert = None,
    http_key: HttpKey = None,
    shutdown_timeout_s: Annotated[
        float, Option(help="How long open requests may go on after SIGTERM.")
    ] = RoutingConfig.shutdown_timeout_s,
    api_keys_file: Annotated[
        Path | None, Option(help="Callers' API keys, as lines of TENANT KEY [priority=N].")
    ] = None,
    tokenizer: Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]HUB_ID_OR_DIR",
            help="Tokenize with this, if the engines' own is not on this host. Repeat it for "
            "several models.",
        ),
    ] = None,
    send_own_ids: Annotated[
        bool,
        Option(
            "--send-own-ids",
            help="Hand engines the token ids made here, so that they skip their tokenizing.",
        ),
    ] = False,
    max_wait_s: Annotated[
        float, Option(help="How long a request may wait in its pool's queue; 0 for not at all.")
    ] = RoutingConfig.max_wait_s,
    max_body_mib: Annotated[
        float, Option(help="The largest request body.")
    ] = RoutingConfig.max_body_mib,
    zone: Annotated[str | None, Option(help="The zone or cluster that this runs in.")] = None,
    engine_api_key_file: EngineApiKeyFile = None,
    engine_ca: EngineCa = None,
    engine_cert: EngineCert = None,
    engine_key: EngineKey = None,
    prestage_tokens_per_s: Annotated[
        float, Option(help="The budget for warming other nodes; 0 turns that off.")
    ] = RoutingConfig.prestage_tokens_per_s,
    access_log: Annotated[
        Path | None,
        Option(metavar="FILE", help="Add a line of JSON for each request; - is standard output."),
    ] = None,
    record: Annotated[
        Path | None,
        Option(metavar="FILE", help="Add each request to this trace, without its text or tokens."),
    ] = None,
    record_mib: Annotated[
        float, Option(help="The size at which recording stops.")
    ] = RoutingConfig.record_mib,
    key_secret_file: KeySecretFile = None,
) -> RoutingConfig:
    return RoutingConfig(
        servers=connection.addresses,
        credentials=connection.credentials,
        secret=key_secret(key_secret_file),
        zone=zone,
        tls=tls_files("--listen", listen_cert, listen_key, listen_client_ca),
        http=http,
        http_tls=tls_files("--http", http_cert, http_key),
        shutdown_timeout_s=shutdown_timeout_s,
        engine_tls=EngineTls(ca=engine_ca, cert=engine_cert, key=engine_key),
        api_keys_file=api_keys_file,
        max_body_mib=max_body_mib,
        max_wait_s=max_wait_s,
        tokenizers=tuple(tokenizer or ()),
        send_own_ids=send_own_ids,
        engine_api_key=os.environ.get("KVATLAS_ENGINE_API_KEY"),
        engine_api_key_file=engine_api_key_file,
        prestage_tokens_per_s=prestage_tokens_per_s,
        access_log=access_log,
        record=record,
        record_mib=record_mib,
    )


# Gives a command those flags, as its first argument, a RoutingConfig.
with_routing = sharing(_routing)
