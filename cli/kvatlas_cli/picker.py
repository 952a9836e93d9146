"""`kvatlas picker`"""

import re
from dataclasses import replace
from typing import Annotated

from typer import Option

from kvatlas import SetupError
from kvatlas_cli.daemon import Format, Level, LogFormat, LogLevel, run_daemon
from kvatlas_cli.options import new_app
from kvatlas_cli.routing import with_routing
from kvatlas_gateway.config import RoutingConfig
from kvatlas_gateway.ext_proc.config import PickerConfig

app = new_app()


@app.command()
@with_routing
def picker(
    routing: RoutingConfig,
    *,
    listen: Annotated[
        str, Option(metavar="ADDR", help="Where to serve ext_proc and gRPC health checks.")
    ] = PickerConfig.listen,
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback without --listen-client-ca.")
    ] = False,
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Pick only in this pool. Repeat it for several."),
    ] = None,
    fallback_list: Annotated[
        bool, Option("--fallback-list", help="Name further endpoints for the proxy's retries.")
    ] = False,
    rank_ports: Annotated[
        bool,
        Option("--rank-ports", help="Reach rank N at its engine's port plus N, not by a header."),
    ] = False,
    trust_fairness_id: Annotated[
        bool,
        Option("--trust-fairness-id", help="Share the queue by llm-d's fairness id header."),
    ] = False,
    objective: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=PRIORITY",
            help="The priority of an objective in llm-d's header; lower goes first. Repeatable.",
        ),
    ] = None,
    log_level: LogLevel = Level.INFO,
    log_format: LogFormat = Format.TEXT,
) -> None:
    """Tell Envoy or a Kubernetes inference gateway which engine should take each request."""
    config = PickerConfig(
        **vars(replace(routing, models=tuple(model or ()))),
        listen=listen,
        insecure=insecure,
        fallback_list=fallback_list,
        rank_ports=rank_ports,
        trust_fairness_id=trust_fairness_id,
        objectives=dict(map(_parse_objective, objective or ())),
    )
    from kvatlas_gateway.ext_proc.server import run

    run_daemon(lambda stop: run(config, stop), log_level, log_format)


def _parse_objective(flag: str) -> tuple[str, int]:
    if not (parts := re.fullmatch(r"([^=\s]+)=([+-]?[0-9]{1,9})", flag)):
        raise SetupError(f"--objective must be NAME=PRIORITY with a whole number, not {flag!r}")
    return parts[1], int(parts[2])
