"""Replays the parts of a trace under many settings, on several cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple, Self

from kvatlas_core.placement.settings import Settings
from kvatlas_sim.replay import OURS, Result, replay
from kvatlas_sim.setup import Setup
from kvatlas_sim.tuning.parts import Parts

_MOST_WORKERS = 8


class TuningRun(NamedTuple):
    settings: Settings
    held_out: bool = False
    repeat: int = 0  # each repeat uses another seed, and so breaks ties differently


class Bench:
    def __init__(self, parts: Parts, setup: Setup, speedup: float) -> None:
        self.workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        # Forked, since a trace's tree is too deep to pickle.
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(
            self.workers, context, _start_worker, (parts, setup, speedup)
        )

    def results(self, runs: Iterable[TuningRun]) -> list[Result]:
        return list(self._pool.map(_replay, runs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)


_given: tuple[Parts, Setup, float]  # set in each worker process


def _start_worker(parts: Parts, setup: Setup, speedup: float) -> None:
    global _given
    _given = parts, setup, speedup
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, and quietly
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _replay(run: TuningRun) -> Result:
    parts, setup, speedup = _given
    setup = replace(setup, settings=run.settings, seed=setup.seed + run.repeat)
    return replay(parts.held_out if run.held_out else parts.search, setup, OURS, speedup)
