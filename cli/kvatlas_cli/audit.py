"""`kvatlas audit`"""

import asyncio
import math
import os
import sys
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Option

from kvatlas import SetupError
from kvatlas_agent.audit.report import Prices
from kvatlas_agent.audit.run import audit as run_audit
from kvatlas_agent.config import AgentConfig, EngineConfig
from kvatlas_cli.audit_report import as_html, print_report
from kvatlas_cli.daemon import Format, Level, LogLevel, run_daemon
from kvatlas_cli.options import (
    Discover,
    EngineApiKeyFile,
    EngineCa,
    EngineCert,
    EngineKey,
    EngineUrls,
    Events,
    Json,
    Replay,
    new_app,
    nth,
)
from kvatlas_cli.progress import progress_bar
from kvatlas_serving.tls import EngineTls

app = new_app()


@app.command()
def audit(
    *,
    engine_url: EngineUrls = None,
    discover: Discover = None,
    duration_s: Annotated[
        float, Option(help="How long to listen. Ctrl-C reports on the time so far.")
    ] = 600,
    node_price_per_hour: Annotated[
        float | None, Option(help="What the GPUs of one engine or data-parallel rank cost.")
    ] = None,
    prefill_tokens_per_s: Annotated[
        float | None, Option(help="One node's prefill speed. [default: by the engines' timers]")
    ] = None,
    as_json: Json = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the report as one web page.")
    ] = None,
    events: Events = None,
    replay: Replay = None,
    engine_api_key_file: EngineApiKeyFile = None,
    engine_ca: EngineCa = None,
    engine_cert: EngineCert = None,
    engine_key: EngineKey = None,
    log_level: LogLevel = Level.WARNING,
) -> None:
    """Listen to engines under any router, and report the prefill that need not have been done.

    It needs no server, changes nothing on the engines, and keeps no tokens.
    """
    if bool(engine_url) == bool(discover):
        raise SetupError("give either --engine-url or --discover")
    _require_positive("--duration-s", duration_s)
    _require_positive("--node-price-per-hour", node_price_per_hour)
    _require_positive("--prefill-tokens-per-s", prefill_tokens_per_s)
    if html and (html.is_dir() or not os.access(html if html.exists() else html.parent, os.W_OK)):
        raise SetupError(f"--html cannot be written to {html}")
    urls = engine_url or []
    config = AgentConfig(
        servers=[],
        engines=[
            EngineConfig(
                url=url,
                events=nth("--events", events, position, len(urls)),
                replay=nth("--replay", replay, position, len(urls)),
            )
            for position, url in enumerate(urls)
        ],
        discover=tuple(discover or ()),
        discovered_events=nth("--events", events, 0, 1) if discover else None,
        discovered_replay=nth("--replay", replay, 0, 1) if discover else None,
        engine_api_key=os.environ.get("KVATLAS_ENGINE_API_KEY"),
        engine_api_key_file=engine_api_key_file,
        engine_tls=EngineTls(ca=engine_ca, cert=engine_cert, key=engine_key),
    )

    async def listen(stop: asyncio.Event) -> None:
        with progress_bar() as bar:
            task = bar.add_task("Attaching to the engines", total=None)

            def show(listened_s: float) -> None:
                if not bar.tasks[0].total:
                    print(f"Listening for {duration_s:g} s.", file=sys.stderr, flush=True)
                bar.update(task, description="Listening", total=duration_s, completed=listened_s)

            prices = Prices(node_price_per_hour, prefill_tokens_per_s)
            report = await run_audit(config, duration_s, prices, stop, show)
        if as_json:
            print(msgspec.json.format(msgspec.json.encode(report)).decode())
        else:
            print_report(report)
        if html:
            html.write_text(as_html(report), encoding="utf-8")

    run_daemon(listen, log_level, Format.TEXT)


def _require_positive(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise SetupError(f"{flag} must be a positive number")
