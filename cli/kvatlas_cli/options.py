"""Flags that several subcommands share."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import typer
from typer import Option

from kvatlas import Credentials, SetupError
from kvatlas.transport.channels import parse_addresses

T = TypeVar("T")

Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Model = Annotated[str, Option(help="The pool: the model's name as agents report it.")]
KeySecretFile = Annotated[
    Path | None,
    Option(help="The fleet secret that keys are made under; or set KVATLAS_KEY_SECRET."),
]
HttpCert = Annotated[Path | None, Option(help="Serve --http over TLS with this certificate.")]
HttpKey = Annotated[Path | None, Option(help="The key of --http-cert.")]
Discover = Annotated[
    list[str] | None,
    Option(
        metavar="SOURCE",
        help="Follow the engines of file:PATH, dns:NAME:PORT or k8s:NAMESPACE/SELECTOR:PORT.",
    ),
]
KeepAtHome = Annotated[
    bool | None,
    Option("--keep-at-home/--allow-peers", help="Whether its requests must never go to a peer."),
]
EngineCa = Annotated[
    Path | None, Option(help="The authority of https:// engines; by default the system's.")
]
EngineCert = Annotated[Path | None, Option(help="Our client certificate for those engines.")]
EngineKey = Annotated[Path | None, Option(help="The key of --engine-cert.")]
EngineApiKeyFile = Annotated[
    Path | None, Option(help="The engines' API key; or set KVATLAS_ENGINE_API_KEY.")
]
EngineUrls = Annotated[
    list[str] | None,
    Option(metavar="URL", help="The engine's base URL. Repeat it for each engine."),
]
Events = Annotated[
    list[str] | None, Option(metavar="ZMQ", help="Where the engine publishes KV events.")
]
Replay = Annotated[list[str] | None, Option(metavar="ZMQ", help="The engine's replay socket.")]


def nth(flag: str, values: list[str] | None, position: int, count: int) -> str | None:
    """The value for one engine, of a flag that is given once for each or not at all."""
    if values and len(values) != count:
        raise SetupError(f"give {flag} once for each engine: {count} in all, not {len(values)}")
    return values[position] if values else None


def new_app(summary: str | None = None) -> typer.Typer:
    """The `app` of a subcommand's module. Give a summary if it has commands of its own."""
    return typer.Typer(
        help=summary,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        no_args_is_help=summary is not None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


class Connection(NamedTuple):
    addresses: list[str]
    credentials: Credentials


def _connection(
    *,
    server: Annotated[
        str, Option(metavar="ADDR,...", help="A server, or several of one cluster.")
    ] = "127.0.0.1:7400",
    token_file: Annotated[
        Path | None, Option(help="The bearer token to present; or set KVATLAS_TOKEN.")
    ] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS with the system's authorities.")] = False,
    tls_ca: Annotated[Path | None, Option(help="Use TLS with this authority.")] = None,
    tls_cert: Annotated[Path | None, Option(help="Our certificate, for mutual TLS.")] = None,
    tls_key: Annotated[Path | None, Option(help="The key of --tls-cert.")] = None,
    tls_server_name: Annotated[
        str | None, Option(help="The name to expect in the server's certificate.")
    ] = None,
) -> Connection:
    credentials = Credentials(
        token=os.environ.get("KVATLAS_TOKEN") or None,
        token_file=token_file,
        tls=tls,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_server_name=tls_server_name,
    )
    return Connection(parse_addresses(server), credentials)


def sharing(build: Callable[..., object]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """A decorator that gives a command the flags of `build`, whose result is its first argument."""
    shared = inspect.signature(build).parameters

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        _, *own = inspect.signature(command).parameters.values()

        @functools.wraps(command)
        def built(**flags: Any) -> T:
            return command(build(**{name: flags.pop(name) for name in shared}), **flags)

        parameters = [*own, *shared.values()]
        built.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        built.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return built

    return decorate


# Gives a command `--server` and the credential flags, as a Connection.
with_connection = sharing(_connection)
