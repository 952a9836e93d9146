"""`auto` and retention, on the traffic of `make bench-routers` and the simulator's engines."""

from dataclasses import replace
from functools import cache
from itertools import groupby, islice, product
from random import Random

import pytest

from benchmarks.routers.demand import LOADS
from benchmarks.routers.engines import HARDWARE
from benchmarks.routers.workloads import WORKLOADS, Workload, unique_prompts
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_sim.replay import OURS, Simulation, new_router, replay
from kvatlas_sim.setup import Setup
from kvatlas_sim.trace import build_trace
from kvatlas_sim.workloads import BLOCK_SIZE, new_row, new_text


@cache
def run(name, mode, streamed_share=1.0):
    workload, settings = WORKLOADS[name], Settings(admission=mode)
    setup = Setup(4, HARDWARE, settings=settings, wait_s=60, clients=workload.clients)
    trace = workload.trace(seed=7, requests=2_000 if name == "agents" else 600)
    return replay(trace, replace(setup, streamed_share=streamed_share), OURS)


@pytest.mark.parametrize("streamed_share", [1.0, 2 / 3, 0.0])
def test_auto_finds_thrashing_and_bounds_the_wait(streamed_share):
    auto, off = run("agents", Admission.AUTO, streamed_share), run("agents", Admission.OFF)
    assert auto.requests_per_hour > 1.7 * off.requests_per_hour
    assert auto.ttft_max_s < 2.5 * off.ttft_max_s and not auto.refused_share


@pytest.mark.parametrize("name", ["documents", "chat", "decodes", "batch"])
def test_auto_costs_other_traffic_nothing(name):
    auto, off = run(name, Admission.AUTO, 2 / 3), run(name, Admission.OFF, 2 / 3)
    assert auto.requests_per_hour > 0.97 * off.requests_per_hour
    assert auto.ttft_mean_s < 1.05 * off.ttft_mean_s and not auto.refused_share


@pytest.mark.parametrize("clients", [48, 72])
def test_pacing_does_not_flap(clients):
    trace, setup = (
        WORKLOADS["agents"].trace(seed=7, requests=2_000),
        Setup(4, HARDWARE, clients=clients),
    )
    router, states = new_router(OURS, BLOCK_SIZE, setup), []
    finish = router.finish
    router.finish = lambda *run: (states.append(router.pool.queue.throttle.is_on), finish(*run))
    Simulation(trace, setup, router).run(until_s=300)
    assert [state for state, _ in groupby(states)] == [False, True]


# An engine shows its slots only once it has been full, which four nodes never are.
@pytest.mark.parametrize(
    ("load", "nodes"), [*product(LOADS, [1, 2]), ("prefill", 4), ("decoding", 4)]
)
def test_the_gauge_says_how_many_nodes_hold_the_load(load, nodes):
    *sizes, per_s, _ = LOADS[load]
    trace = Workload(unique_prompts(*sizes, per_s)).trace(seed=7, requests=round(90 * per_s))
    setup = Setup(nodes, HARDWARE)
    router = new_router(OURS, BLOCK_SIZE, setup)
    Simulation(trace, setup, router).run(until_s=80)
    alone = Simulation(trace, Setup(1, HARDWARE), new_router(OURS, BLOCK_SIZE, Setup()))
    alone.run(until_s=160)
    lately_per_s = sum(50 < job.time_s < 80 for job in trace.jobs) / 30
    needed = lately_per_s / (sum(run.ended_s > 60 for run in alone.finished) / 100)
    assert sum(router.pool.queue.needed_nodes(80).values()) == pytest.approx(needed, rel=0.25)


def documents_and_then_chats(rng):
    documents = [new_text(rng, 2_000) for _ in range(20)]
    for _ in range(800):
        yield rng.choice(documents) if rng.random() < 0.5 else new_text(rng, 2_000)
    chats = [b""] * 12
    while True:
        number = rng.randrange(len(chats))
        history = chats[number] if rng.random() < 0.6 else b""
        chats[number] = history + new_text(rng, 500 if history else 2_000)
        yield chats[number]


def test_retention_wins_among_scans_and_is_as_good_as_lru_soon_after_the_traffic_changes():
    def hit_rates(eviction):
        rng, hardware = Random(1), replace(HARDWARE, cache_tokens=60_000, eviction=eviction)
        prompts = islice(documents_and_then_chats(rng), 1_700)
        trace = build_trace(BLOCK_SIZE, (new_row(rng, n, p, 1) for n, p in enumerate(prompts)))
        setup = Setup(1, hardware)
        simulation = Simulation(trace, setup, new_router(OURS, BLOCK_SIZE, setup))
        simulation.run()
        runs = simulation.finished
        parts = runs[200:800], runs[1_000:]  # 200 chats turn the cache over about four times
        return [sum(r.cached_tokens for r in p) / sum(r.job.tokens for r in p) for p in parts]

    (among_scans, chats), (lru_among_scans, lru_chats) = hit_rates("priority"), hit_rates("lru")
    assert among_scans > lru_among_scans + 0.05 and chats > lru_chats - 0.02
