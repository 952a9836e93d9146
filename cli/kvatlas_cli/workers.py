"""`kvatlas gateway --workers N`: whole gateways that accept from one socket, and their parent.

The parent serves no request. It replaces a worker that ends, and adds up the metrics.
"""

import asyncio
import contextlib
import logging
import socket
from dataclasses import replace
from functools import partial
from multiprocessing.process import BaseProcess

from kvatlas import SetupError
from kvatlas_cli.children import how_it_ended, start_child, until_ended
from kvatlas_cli.daemon import Format, Level
from kvatlas_gateway.config import GatewayConfig
from kvatlas_gateway.proxy.gateway import Inheritance, Listeners, listen, run
from kvatlas_gateway.proxy.lines import Line
from kvatlas_gateway.proxy.totals import Figures, Totals

_REFRESH_S = 1.0  # a killed worker takes with it at most this much of its counts
_RESTART_S = 1.0
_STOP_S = 10.0  # beyond the time that a worker gives its requests

log = logging.getLogger("kvatlas.gateway")


class Workers:
    def __init__(self, config: GatewayConfig, count: int, level: Level, form: Format) -> None:
        self._config = replace(config, prestage_tokens_per_s=config.prestage_tokens_per_s / count)
        self._count = count
        self._start = partial(start_child, "worker", level=level, form=form)
        self._totals = Totals()
        self._listeners: Listeners = Listeners([], [])
        self._running: set[BaseProcess] = set()
        self._serving: set[BaseProcess] = set()
        self._first_serves = asyncio.Event()
        self._failure: str | None = None

    async def run(self, stop: asyncio.Event) -> None:
        """Until `stop` is set, or a worker cannot start while no other serves."""
        self._listeners = await listen(self._config)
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
        if self._failure:
            raise SetupError(self._failure)

    async def _keep_one(self, number: int, stop: asyncio.Event) -> None:
        if number:  # so that a bad setting is told once, and a tokenizer downloaded once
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
        """A worker that has ended, and whether it ever served."""
        (asking, asked), (answering, answered) = socket.socketpair(), socket.socketpair()
        with asked, answered:
            inheritance = Inheritance(self._listeners, figures=asked, pages=answered)
            process = self._start(partial(run, self._config, inheritance=inheritance))
        self._running.add(process)
        async with Line[Figures](asking) as figures, Line[bytes](answering) as pages:
            if first := await figures.ask():
                log.info("worker %d is serving", process.pid)
                self._totals.add(figures, first)
                self._serving.add(process)
                self._first_serves.set()
            chores = asyncio.gather(pages.answer(self._totals.page), self._follow(figures))
            await until_ended(process)
            self._serving.discard(process)
            self._totals.retire(figures)
            chores.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await chores
        await asyncio.to_thread(process.join)
        self._running.remove(process)
        return process, bool(first)

    async def _follow(self, figures: Line[Figures]) -> None:
        while True:
            await asyncio.sleep(_REFRESH_S)
            await self._totals.refresh(figures)
