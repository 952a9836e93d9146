"""`python -m kvatlas_sim.engine`: one simulated engine, until SIGTERM or Ctrl-C."""

import argparse
import asyncio
import dataclasses
import signal
import sys

import uvloop

from kvatlas import SetupError
from kvatlas_sim.engine import Engine, EngineSettings


def parse_settings() -> EngineSettings:
    """A flag for each setting."""
    parser = argparse.ArgumentParser(
        prog="python -m kvatlas_sim.engine", description="Run a simulated engine."
    )
    for setting in dataclasses.fields(EngineSettings):
        flag, default = "--" + setting.name.replace("_", "-"), setting.default
        if isinstance(default, tuple):
            parser.add_argument(flag, nargs="*", default=default, metavar="NAME")
        elif isinstance(default, bool):
            parser.add_argument(flag, action="store_true")
        else:
            kind = str if default is None else type(default)
            parser.add_argument(flag, type=kind, default=default, help="default: %(default)r")
    return EngineSettings(**vars(parser.parse_args()))


async def serve(settings: EngineSettings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with Engine(settings) as engine:
        print(f"Simulating {settings.model} at {engine.url}", flush=True)
        await stop.wait()


if __name__ == "__main__":
    try:
        uvloop.run(serve(parse_settings()))
    except SetupError as error:
        sys.exit(f"Error: {error}")
