"""A simulated router, which places each request on a node, queues it or rejects it."""

import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from kvatlas import SetupError
from kvatlas.policy import Node, Policy
from kvatlas_core.admission.modes import MODES
from kvatlas_core.admission.queue import QueueRejectedError
from kvatlas_core.fleet.request import MAX_WAIT_S, USUAL_WAIT_S, Request
from kvatlas_core.placement.offers import PlacementResult
from kvatlas_core.pool import Pool
from kvatlas_sim.baselines import Pins
from kvatlas_sim.scheduler import Run
from kvatlas_sim.setup import Setup

Decision = tuple[Run, Node | None]  # None if it is refused

_CLOCK_MS = 1e12  # start like a server's wall clock, so that no priority is negative


class SimulatedRouter:
    """The product's own pool and queue, under any policy."""

    def __init__(self, block_size: int, setup: Setup, policy: Policy) -> None:
        self.pool = Pool(block_size, policy)
        self.pool.placer.settings, self.pool.placer.on_fault = setup.settings, _blame_policy
        self.pool.clock.hear(_CLOCK_MS, 0.0)
        self.queued: dict[str, Run] = {}  # by booking id
        refuses = MODES[setup.settings.admission].refuses
        self._wait_s = setup.wait_s or (MAX_WAIT_S if refuses else USUAL_WAIT_S)

    def arrive(self, run: Run, now: float) -> Iterator[Decision]:
        request = _request(run, self._wait_s)
        rematch = partial(self.pool.fleet.match, request)
        try:
            outcome = self.pool.admit(request, rematch(), rematch, now)
        except QueueRejectedError:
            yield run, None
            return
        if isinstance(outcome, PlacementResult):
            yield _decision(run, outcome)
        else:
            self.queued[request.booking_id] = run

    def release(self, now: float) -> Iterator[Decision]:
        """Release queued requests. Call it when load falls, and many times a second."""
        for queued, result in self.pool.queue.release(now, most=len(self.queued)):
            run = self.queued.pop(queued.request.booking_id)
            yield _decision(run, result) if isinstance(result, PlacementResult) else (run, None)

    def finish(self, run: Run, node: Node, now: float) -> None:
        self.pool.finish(str(run.number), now, output_tokens=run.job.output_tokens)


class BaselineRouter(SimulatedRouter):
    """Places every request at once, without retention priorities, and counts pinned blocks."""

    def __init__(self, block_size: int, policy: Policy, pins: Pins) -> None:
        super().__init__(block_size, Setup(), policy)
        self.pins = pins

    def arrive(self, run: Run, now: float) -> Iterator[Decision]:
        yield self.place(run, now)

    def place(self, run: Run, now: float, only: Node | None = None) -> Decision:
        request, self.pins.path = _request(run), run.job.path
        request.nodes = frozenset([only.id] if only else [])
        node = self.pool.place(request, self.pool.fleet.match(request), now).chosen.node
        self.pins.add(node, run.job.path)
        return run, node

    def finish(self, run: Run, node: Node, now: float) -> None:
        super().finish(run, node, now)
        self.pins.remove(node, run.job.path)


def _request(run: Run, wait_s: float = 0.0) -> Request:
    request = Request(run.job.keys, run.job.tokens, booking_id=str(run.number))
    request.wait_s, request.stream = wait_s, run.streamed
    return request


def _decision(run: Run, placement: PlacementResult) -> Decision:
    run.retention = placement.retention or 0
    return run, placement.chosen.node


def _blame_policy(error: Exception) -> None:
    where = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{type(error).__name__}: {error} ({Path(where.filename).name}, line {where.lineno})"
    raise SetupError(f"the policy failed: {cause}") from error
