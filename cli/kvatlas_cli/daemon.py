"""What the long-running subcommands share: logs, traces, the event loop and stop signals."""

import asyncio
import contextlib
import json
import logging
import resource
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Annotated

import uvloop
from typer import Option

from kvatlas_cli.telemetry import exporting_traces


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Serve = Callable[[asyncio.Event], Awaitable[None]]
LogLevel = Annotated[Level, Option(help="The least severe messages to log.")]
LogFormat = Annotated[Format, Option(help="How to write logs to standard error.")]


class _Formatter(logging.Formatter):
    def __init__(self, log_format: Format) -> None:
        super().__init__()
        self._format = log_format

    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        moment += f".{int(record.msecs):03}Z"
        message = record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._format is Format.JSON:
            level = record.levelname.lower()
            entry = {"time": moment, "level": level, "logger": record.name, "message": message}
            return json.dumps(entry | {"exception": trace} if trace else entry)
        # Names come from agents and engines; they must not start a line or steer a terminal.
        if not message.isprintable():
            message = message.encode("unicode_escape").decode()
        return f"{moment} {record.levelname:<7} {message}\n{trace}".rstrip()


class _NotHttp(logging.Filter):
    """Replaces aiohttp's traceback for each connection that is not HTTP with a single warning."""

    _told = False

    def filter(self, record: logging.LogRecord) -> bool:
        from aiohttp.http_exceptions import HttpProcessingError
        from aiohttp.web import RequestPayloadError

        error = record.exc_info and record.exc_info[1]
        if isinstance(error, RequestPayloadError):  # a broken body that no handler was reading
            return False
        if not isinstance(error, HttpProcessingError):
            return True
        if not self._told:
            self._told = True
            logging.getLogger(__name__).warning(
                "the HTTP port got something that is not plain HTTP; is a gRPC or TLS client "
                "pointed at it?"
            )
        return False


def _raise_file_limit() -> None:
    """A gateway takes sockets for each request and an agent for each engine, far beyond 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def run_daemon(serve: Serve, level: Level, log_format: Format) -> None:
    """Run `serve` until it returns. SIGTERM and SIGINT set the event that it is given."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.getLogger("aiohttp.server").addFilter(_NotHttp())

    _raise_file_limit()

    async def until_signalled() -> None:
        stop = asyncio.Event()

        def on_interrupt() -> None:
            stop.set()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, on_interrupt)
        await serve(stop)

    with exporting_traces("-".join(["kvatlas", *sys.argv[1:2]])):
        uvloop.run(until_signalled())
