"""Replays a trace on a simulated fleet, through the product's own index, policy and queue."""

from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from heapq import heappop, heappush
from math import ceil, inf
from typing import NamedTuple

from kvatlas.policy import DefaultPolicy, load_policy
from kvatlas_core.fleet.node import EngineInfo, Eviction, Node, NodeInfo
from kvatlas_core.index.planes import Group, Tier
from kvatlas_sim.baselines import BASELINES, Pins
from kvatlas_sim.callers import Callers, is_streamed
from kvatlas_sim.queues import ThunderAgent, Wspt
from kvatlas_sim.router import BaselineRouter, Decision, SimulatedRouter
from kvatlas_sim.scheduler import Run, Scheduler
from kvatlas_sim.setup import Setup
from kvatlas_sim.trace import Trace

OURS = "kvatlas"
POLICIES = (OURS, *BASELINES)
QUEUES = {"wspt": Wspt, "thunderagent": ThunderAgent}

_SCRAPE_INTERVAL_S = 1.0
_PROGRESS_STEP = 256


class Result(NamedTuple):
    """Time in the queue counts towards TTFT. Rejected requests count only in `refused_share`."""

    hit_rate: float
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    ttft_max_s: float
    itl_mean_s: float  # between the tokens of a reply
    busiest_node_share: float  # of the requests
    requests_per_hour: float  # finished; in a closed loop, while every client had work
    refused_share: float


def replay(
    trace: Trace,
    setup: Setup,
    policy: str,
    speedup: float = 1.0,
    progress: Callable[[int], None] = lambda requests: None,
) -> Result:
    """Every job must fit. `speedup` divides the arrival times, and leaves the engines alone."""
    router = new_router(policy, trace.block_size, setup)
    return Simulation(trace, setup, router, speedup).run(progress)


def new_router(policy: str, block_size: int, setup: Setup) -> SimulatedRouter:
    """`policy` is one of POLICIES or QUEUES, or `module:Class`."""
    if policy in QUEUES:
        return QUEUES[policy](block_size, setup.seed)
    if policy in BASELINES:
        pins = Pins()
        return BaselineRouter(block_size, BASELINES[policy](setup.seed, pins), pins)
    return SimulatedRouter(
        block_size, setup, DefaultPolicy() if policy == OURS else load_policy(policy)()
    )


class Simulation:
    def __init__(
        self, trace: Trace, setup: Setup, router: SimulatedRouter, speedup: float = 1.0
    ) -> None:
        assert all(map(setup.fits, trace.jobs))
        self.ttfts: list[float] = []
        self.refused_after_s: list[float] = []
        self.finished: list[Run] = []  # in the order of their ends
        self._router, self._pool = router, router.pool
        self._callers = Callers(trace, setup.clients, speedup)
        self._event_delay_s = setup.event_delay_s
        self._release_interval_s = setup.release_interval_s
        self._streamed_share = setup.streamed_share
        self._engines: dict[int, Scheduler] = {}
        eviction = Eviction.PRIORITY if setup.hardware.eviction == "priority" else Eviction.LRU
        info = NodeInfo(groups=(Group(),), engine=EngineInfo(eviction=eviction))
        for number in range(setup.nodes):
            slot = self._pool.fleet.add(f"node-{setup.seed}-{number}", info).slot
            speed = setup.speeds[number % len(setup.speeds)]
            publish = partial(self._publish, slot)
            self._engines[slot] = Scheduler(setup.hardware, speed, trace.block_size, publish)
        self._wakeups: list[tuple[float, int]] = []  # a heap of (time, slot), some out of date
        self._events: deque[tuple[float, int, Tier, bytes, bytes]] = deque()
        self._next_scrape = self._next_release = 0.0
        self._decode_s = 0.0
        self._prompt_tokens = self._cached_tokens = self._later_tokens = 0
        self._placed: Counter[Node] = Counter()

    def run(
        self, progress: Callable[[int], None] = lambda requests: None, until_s: float = inf
    ) -> Result:
        callers, router, wakeups, arrivals = self._callers, self._router, self._wakeups, 0
        while True:
            step_at = wakeups[0][0] if wakeups else inf
            now = min(step_at, callers.next_at, self._next_release if router.queued else inf)
            if now >= until_s:
                progress(arrivals % _PROGRESS_STEP)
                return self._result()
            if now == step_at:
                self._step(heappop(wakeups)[1], now)
            elif now == callers.next_at:
                self._inform_pool(now)
                if not router.queued:
                    self._next_release = now + self._release_interval_s
                run = callers.take()
                run.streamed = is_streamed(run, self._streamed_share)
                self._submit(router.arrive(run, now), now)
                if (arrivals := arrivals + 1) % _PROGRESS_STEP == 0:
                    progress(_PROGRESS_STEP)
            else:
                self._inform_pool(now)
                self._next_release = now + self._release_interval_s
                self._submit(router.release(now), now)

    def _submit(self, decisions: Iterable[Decision], now: float) -> None:
        for run, node in decisions:
            if not node:
                self.refused_after_s.append(now - run.arrived_s)
                self._callers.answered(run.job, now)
                continue
            self._placed[node] += 1
            engine = self._engines[node.slot]
            planned = engine.busy_until
            engine.submit(run, now)
            if engine.busy_until != planned:
                heappush(self._wakeups, (engine.busy_until, node.slot))

    def _step(self, slot: int, now: float) -> None:
        engine = self._engines[slot]
        if engine.busy_until != now:
            return
        started, finished = engine.end_steps(now)
        for run in started:
            self._first_token(run, now)
        for run in finished:
            self._finish(slot, run, now)
        engine.start_steps(now)
        if engine.busy_until != inf:
            heappush(self._wakeups, (engine.busy_until, slot))
        if started or finished:
            self._next_release = now

    def _result(self) -> Result:
        ttfts = sorted(self.ttfts)
        p50, p90, p99 = (ttfts[ceil(share * len(ttfts)) - 1] for share in (0.5, 0.9, 0.99))
        finishes = [run.ended_s for run in self.finished]
        end = min(self._callers.all_busy_until, finishes[-1])
        finished = bisect(finishes, end)
        if 2 * finished < len(finishes):  # the trace is too short for so many clients
            finished = ceil(len(finishes) / 2)
            end = finishes[finished - 1]
        later_tokens, refused = self._later_tokens, len(self.refused_after_s)
        return Result(
            hit_rate=self._cached_tokens / max(self._prompt_tokens, 1),
            ttft_mean_s=sum(ttfts) / len(ttfts),
            ttft_p50_s=p50,
            ttft_p90_s=p90,
            ttft_p99_s=p99,
            ttft_max_s=ttfts[-1],
            itl_mean_s=max(self._decode_s, 0.0) / later_tokens if later_tokens else 0.0,
            busiest_node_share=max(self._placed.values()) / len(ttfts),
            requests_per_hour=3600 * finished / end,
            refused_share=refused / (len(ttfts) + refused),
        )

    def _publish(self, slot: int, tier: Tier, stored: bytes, removed: bytes, now: float) -> None:
        if stored or removed:
            self._events.append((now + self._event_delay_s, slot, tier, stored, removed))

    def _inform_pool(self, now: float) -> None:
        """Deliver due events and metrics to the pool.

        Only placements read it, so this runs then.
        """
        fleet, events = self._pool.fleet, self._events
        while events and events[0][0] <= now:
            at, slot, tier, stored, removed = events.popleft()
            fleet.index.remove(slot, tier, 0, removed)
            fleet.index.add(slot, tier, 0, stored)
            self._pool.stored(fleet.by_slot[slot], at)
        if now >= self._next_scrape:
            self._next_scrape = now + _SCRAPE_INTERVAL_S
            for slot, engine in self._engines.items():
                self._pool.scraped(fleet.by_slot[slot], engine.load(), now)
            self._pool.tick(now)

    def _first_token(self, run: Run, now: float) -> None:
        if run.streamed:
            self._pool.first_token(str(run.number), now)
        run.first_token_s = now
        self.ttfts.append(now - run.arrived_s)
        self._prompt_tokens += run.job.tokens
        self._cached_tokens += run.cached_tokens
        self._later_tokens += max(run.job.output_tokens - 1, 0)
        self._decode_s -= now

    def _finish(self, slot: int, run: Run, now: float) -> None:
        self._router.finish(run, self._pool.fleet.by_slot[slot], now)
        self._callers.answered(run.job, now)
        run.ended_s = now
        self.finished.append(run)
        self._decode_s += now
