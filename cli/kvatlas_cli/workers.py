"""`kvatlas gateway --workers N`: several gateway processes on one socket, and their parent.

The parent serves no request. It replaces a worker that ends. Workers keep their metrics in a folder
that they share, so that any of them can serve the sum.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import tempfile
from dataclasses import replace
from functools import partial
from multiprocessing.process import BaseProcess

from prometheus_client.multiprocess import mark_process_dead

from kvatlas import SetupError
from kvatlas_cli.children import how_it_ended, start_child, until_ended, until_readable
from kvatlas_cli.daemon import Format, Level
from kvatlas_gateway.config import GatewayConfig
from kvatlas_gateway.http.server import Listeners, listen, run
from kvatlas_gateway.metrics import SHARED_FOLDER

_RESTART_S = 1.0
_STOP_S = 10.0  # extra time for a worker to stop, beyond its shutdown timeout

log = logging.getLogger("kvatlas.gateway")


class Workers:
    def __init__(self, config: GatewayConfig, count: int, level: Level, form: Format) -> None:
        self._config = replace(config, prestage_tokens_per_s=config.prestage_tokens_per_s / count)
        self._count = count
        self._start = partial(start_child, "worker", level=level, form=form)
        self._listeners: Listeners = Listeners([], [])
        self._running: set[BaseProcess] = set()
        self._serving: set[BaseProcess] = set()
        self._first_serves = asyncio.Event()
        self._failure: str | None = None

    async def run(self, stop: asyncio.Event) -> None:
        """Run the workers until `stop` is set, or one cannot start while no other serves."""
        self._listeners = await listen(self._config)
        with tempfile.TemporaryDirectory(prefix="kvatlas-metrics-") as folder:
            os.environ[SHARED_FOLDER] = folder  # workers inherit it
            await self._supervise(stop)
        if self._failure:
            raise SetupError(self._failure)

    async def _supervise(self, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            places = [group.create_task(self._keep_one(n, stop)) for n in range(self._count)]
            await stop.wait()
            self._first_serves.set()
            for listener in (*self._listeners.api, *self._listeners.monitoring):
                listener.close()
            for process in self._running:
                process.terminate()
            await asyncio.wait(places, timeout=self._config.shutdown_timeout_s + _STOP_S)
            for process in self._running:
                process.kill()

    async def _keep_one(self, number: int, stop: asyncio.Event) -> None:
        # The other workers wait for the first, so that a bad setting is reported once, and a
        # tokenizer is downloaded once.
        if number:
            await self._first_serves.wait()
        while not stop.is_set():
            process, served = await self._run_one()
            if stop.is_set():
                return
            if not (served or self._serving):
                self._failure = f"a worker could not start, and ended with {how_it_ended(process)}"
                stop.set()
                return
            log.warning("worker %d ended with %s", process.pid, how_it_ended(process))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _RESTART_S)

    async def _run_one(self) -> tuple[BaseProcess, bool]:
        """Run one worker until it ends. Returns its process, and whether it ever served."""
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            say_serving = partial(theirs.send_bytes, b"serving")
            process = self._start(
                partial(run, self._config, listeners=self._listeners, on_serving=say_serving)
            )
        self._running.add(process)
        with ours, contextlib.suppress(EOFError):  # the worker ended before it served
            await until_readable(ours.fileno())
            ours.recv_bytes()
            log.info("worker %d is serving", process.pid)
            self._serving.add(process)
            self._first_serves.set()
        await until_ended(process)
        served = process in self._serving
        self._serving.discard(process)
        mark_process_dead(process.pid)  # type: ignore[no-untyped-call]
        await asyncio.to_thread(process.join)
        self._running.remove(process)
        return process, served
