"""`kvatlas gateway`"""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from kvatlas import SetupError
from kvatlas_cli.daemon import Format, Level, LogFormat, LogLevel, Serve, run_daemon
from kvatlas_cli.options import Discover, new_app
from kvatlas_cli.routing import with_routing
from kvatlas_gateway.config import GatewayConfig, PeerConfig, RoutingConfig, SemanticConfig

app = new_app()


@app.command()
@with_routing
def gateway(
    routing: RoutingConfig,
    context: Context,
    *,
    engine_url: Annotated[
        list[str] | None,
        Option(
            metavar="URL",
            help="Also run an agent for this engine and, without --server, a server. Repeatable.",
        ),
    ] = None,
    discover: Discover = None,
    peer: Annotated[
        list[str] | None,
        Option(metavar="NAME=URL", help="Another kvatlas's gateway, to overflow to. Repeatable."),
    ] = None,
    peer_key_file: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="Our API key at that peer. Repeatable.")
    ] = None,
    peer_ca: Annotated[
        Path | None, Option(help="The authority of peers' certificates, if it is a private one.")
    ] = None,
    listen: Annotated[
        str, Option(metavar="ADDR", help="Where to serve the API.")
    ] = GatewayConfig.listen,
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback without API keys.")
    ] = False,
    allowed_origins: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN", help="Let web pages from here call the API; * for any. Repeatable."
        ),
    ] = None,
    workers: Annotated[
        int, Option(min=1, max=256, metavar="N", help="How many processes serve that address.")
    ] = 1,
    engine_timeout_s: Annotated[
        float, Option(help="How long an engine may send nothing.")
    ] = GatewayConfig.engine_timeout_s,
    caller_timeout_s: Annotated[
        float, Option(help="How long a caller may take to send its request, or read nothing.")
    ] = GatewayConfig.caller_timeout_s,
    exact_cache: Annotated[
        bool, Option("--exact-cache", help="Answer repeated requests from memory.")
    ] = False,
    semantic_cache: Annotated[
        bool, Option("--semantic-cache", help="Answer similar questions from memory.")
    ] = False,
    cache_mib: Annotated[
        float, Option(help="The size of each response cache.")
    ] = GatewayConfig.cache_mib,
    cache_ttl_s: Annotated[
        float, Option(help="How long a stored response is served.")
    ] = GatewayConfig.cache_ttl_s,
    cache_sampled: Annotated[
        bool, Option("--cache-sampled", help="Cache requests that are not deterministic too.")
    ] = False,
    semantic_threshold: Annotated[
        float, Option(help="The cosine similarity from which a stored question is checked.")
    ] = SemanticConfig.threshold,
    semantic_check_share: Annotated[
        float, Option(help="The share of semantic hits to run again, to count false ones.")
    ] = SemanticConfig.check_share,
    embeddings_url: Annotated[
        str | None, Option(metavar="URL", help="An OpenAI-compatible API, ending in /v1.")
    ] = None,
    embeddings_model: Annotated[
        str | None, Option(metavar="NAME", help="The embedding model to ask it for.")
    ] = None,
    embeddings_api_key_file: Annotated[
        Path | None, Option(help="Its API key; or set KVATLAS_EMBEDDINGS_API_KEY.")
    ] = None,
    entailment_url: Annotated[
        str | None, Option(metavar="URL", help="A /predict API that confirms each semantic hit.")
    ] = None,
    entailment_threshold: Annotated[
        float, Option(help="How surely each of two questions must entail the other.")
    ] = SemanticConfig.entailment_threshold,
    entailment_api_key_file: Annotated[Path | None, Option(help="That API's key.")] = None,
    log_level: LogLevel = Level.INFO,
    log_format: LogFormat = Format.TEXT,
) -> None:
    """Serve the engines' APIs, and send each request to the node that suits it best."""
    semantic = None
    if semantic_cache:
        if not (embeddings_url and embeddings_model and entailment_url):
            raise SetupError(
                "--semantic-cache needs --embeddings-url, --embeddings-model and --entailment-url. "
                "Embeddings alone take many different questions for the same "
                "(docs/guides/response-cache.md)"
            )
        semantic = SemanticConfig(
            url=embeddings_url,
            model=embeddings_model,
            threshold=semantic_threshold,
            entailment_url=entailment_url,
            entailment_threshold=entailment_threshold,
            entailment_key_file=entailment_api_key_file,
            check_share=semantic_check_share,
            api_key=os.environ.get("KVATLAS_EMBEDDINGS_API_KEY"),
            api_key_file=embeddings_api_key_file,
        )
    elif (
        any((embeddings_url, embeddings_model, embeddings_api_key_file))
        or any((entailment_url, entailment_api_key_file))
        or semantic_threshold != SemanticConfig.threshold
        or entailment_threshold != SemanticConfig.entailment_threshold
        or semantic_check_share != SemanticConfig.check_share
    ):
        raise SetupError(
            "the --embeddings-*, --entailment-* and --semantic-* flags need --semantic-cache"
        )
    config = GatewayConfig(
        **vars(routing),
        listen=listen,
        peers=_peers(peer or [], peer_key_file or []),
        peer_ca=peer_ca,
        insecure=insecure,
        allowed_origins=tuple(origin.rstrip("/") for origin in allowed_origins or ()),
        engine_timeout_s=engine_timeout_s,
        caller_timeout_s=caller_timeout_s,
        exact_cache=exact_cache,
        semantic=semantic,
        cache_mib=cache_mib,
        cache_ttl_s=cache_ttl_s,
        cache_sampled=cache_sampled,
    )
    if engine_url or discover:
        from kvatlas_cli.companions import Companions

        source = context.get_parameter_source("server")
        own_server = not source or source.name == "DEFAULT"
        companions = Companions(config, engine_url or [], discover or [], own_server)
        alone = _serving(companions.config, workers, log_level, log_format)
        serve: Serve = partial(companions.run, alone, log_level, log_format)
    else:
        serve = _serving(config, workers, log_level, log_format)
    run_daemon(serve, log_level, log_format)


def _peers(peers: list[str], key_files: list[str]) -> list[PeerConfig]:
    files = {name: Path(file) for name, _, file in (each.partition("=") for each in key_files)}
    named = [each.partition("=") for each in peers]
    if unknown := files.keys() - {name for name, _, _ in named}:
        raise SetupError(f"--peer-key-file takes NAME=FILE, and no --peer is {min(unknown)!r}")
    return [PeerConfig(name, url, files.get(name)) for name, _, url in named]


def _serving(config: GatewayConfig, workers: int, level: Level, form: Format) -> Serve:
    from kvatlas_cli.workers import Workers
    from kvatlas_gateway.http.server import run

    return Workers(config, workers, level, form).run if workers > 1 else partial(run, config)
