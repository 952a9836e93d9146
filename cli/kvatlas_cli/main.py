"""The entry point. Only the module of the subcommand that runs is imported."""

import importlib
import os
import sys
from typing import Any

import typer
from typer.core import TyperGroup, TyperOption

# Each name is a module here with a Typer called `app`.
SUBCOMMANDS = {
    "server": "Run a metadata server.",
    "agent": "Mirror an engine's cache to the servers.",
    "gateway": "Run an OpenAI-compatible router.",
    "picker": "Pick endpoints for Envoy or a Kubernetes gateway.",
    "status": "Show pools, nodes, hit rates and warnings.",
    "requests": "List recent requests, or explain one.",
    "explain": "Show where one prompt would go, and why.",
    "version": "List, move and invalidate model versions.",
    "node": "Drain, undrain and remove nodes.",
    "pool": "Show and change a pool's settings, and rank its prefixes.",
    "tenant": "Set tenants' limits, shares and models.",
    "config": "Export and apply the settings of pools and tenants as a file.",
    "audit": "Listen to engines, and report the prefill that routing would save.",
    "simulate": "Replay a trace against several placement policies.",
    "tune": "Find the pool settings that suit a trace.",
    "plan": "Size a fleet's caches and cost.",
    "demo": "Route traffic over simulated engines on this machine.",
}


def load_command(name: str) -> Any:
    """A subcommand, with every flag also reading `KVATLAS_<FLAG>`."""
    app = importlib.import_module(f"kvatlas_cli.{name}").app
    command = typer.main.get_command(app)
    for leaf in command.commands.values() if isinstance(command, TyperGroup) else [command]:
        for option in leaf.params:
            if isinstance(option, TyperOption):
                flag = max(option.opts, key=len).lstrip("-")
                option.envvar = "KVATLAS_" + flag.upper().replace("-", "_")
                option.show_envvar = False
    return command


def usage() -> str:
    commands = "".join(f"  {name:<10}{summary}\n" for name, summary in SUBCOMMANDS.items())
    return (
        "Usage: kvatlas COMMAND [OPTIONS]\n\n"
        "  Knows which KV-cache blocks every engine holds, and where each request should go.\n\n"
        f"Commands:\n{commands}\n"
        "`kvatlas COMMAND --help` lists a command's flags. Each also reads KVATLAS_<FLAG>."
    )


def main() -> None:
    # gRPC's own log lines would repeat, less clearly, the errors that we report.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    name, *arguments = sys.argv[1:] or ["--help"]
    if garbled := next((word for word in arguments if not _is_text(word)), None):
        sys.exit(f"Error: the argument {os.fsencode(garbled)!r} is not valid UTF-8")
    if name in ("--help", "-h"):
        typer.echo(usage())
    elif name == "--version":
        from importlib.metadata import version

        print("kvatlas", version("kvatlas"))
    elif name in SUBCOMMANDS:
        _run(name, arguments)
    else:
        print(f"Error: no such command {name!r}.\n\n{usage()}", file=sys.stderr)
        sys.exit(2)


def _is_text(word: str) -> bool:
    """Python keeps undecodable bytes as surrogates, which no message can carry."""
    return not any("\ud800" <= character <= "\udfff" for character in word)


def _run(name: str, arguments: list[str]) -> None:
    try:
        load_command(name).main(arguments, prog_name=f"kvatlas {name}")
    except Exception as error:
        from kvatlas import KvatlasError

        if not isinstance(error, KvatlasError):
            raise
        sys.exit(f"Error: {error}")
