"""Processes that the gateway starts, and that end when it does."""

import asyncio
import multiprocessing
import os
import sys
import threading
from multiprocessing.process import BaseProcess

from kvatlas import KvatlasError
from kvatlas_cli.daemon import Format, Level, Serve, run_daemon


def start_child(name: str, serve: Serve, level: Level, form: Format) -> BaseProcess:
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_child, args=(serve, level, form), name=name)
    process.start()
    return process


async def until_ended(process: BaseProcess) -> None:
    await until_readable(process.sentinel)


async def until_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


def how_it_ended(process: BaseProcess) -> str:
    status = process.exitcode or 0
    return f"signal {-status}" if status < 0 else f"status {status}"


def _child(serve: Serve, level: Level, form: Format) -> None:
    # Leave the process group, so that Ctrl-C reaches only the gateway, which drains its requests
    # first.
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        run_daemon(serve, level, form)
    except KvatlasError as error:
        sys.exit(f"Error: {error}")


def _end_with_parent() -> None:
    """Exit as soon as the parent does, to free the ports and data directory for the next gateway.

    The data directory survives such an abrupt exit.
    """
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
