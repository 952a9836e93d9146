"""Compares `kvatlas_needed_nodes` with the nodes that a load really needs, on timed vLLM engines.

The load first meets two engines, which are too few. What they serve gives one engine's capacity,
and so the real need. Then all four take it. The gauge is read throughout both windows.
"""

import argparse
import asyncio
from statistics import median

import uvloop

from benchmarks.harness.tables import print_table
from benchmarks.routers.engines import ENGINES, our_router, timed_engines
from benchmarks.routers.traffic import measure
from benchmarks.routers.workloads import Workload, unique_prompts
from tests.engine.engines import MODEL
from tests.support.processes import run_kvatlas

TOO_FEW = 2
# The prompt's tokens, the reply's tokens, requests a second, and the seconds of warm-up.
LOADS = {
    "prefill": (4_000, 10, 6.0, 10),
    "decoding": (5_000, 200, 3.0, 30),
    "slots": (300, 100, 22.0, 10),
}
WINDOW_S = 20
HEADING = [
    *("Bound by", "Really needed", f"Gauge on {TOO_FEW} nodes", f"On {ENGINES} nodes"),
    f"Served on {ENGINES} nodes",
]


async def served_and_gauge(url, server, trace, warm_up_s):
    async def read_gauge():
        await asyncio.sleep(warm_up_s)
        readings = []
        for _ in range(WINDOW_S - 1):
            readings.append(await asyncio.to_thread(server.metric, "kvatlas_needed_nodes"))
            await asyncio.sleep(1)
        return median(readings)

    figures, gauge = await asyncio.gather(
        measure(url, trace, 0, 1.0, warm_up_s, WINDOW_S), read_gauge()
    )
    return figures.requests_per_s, gauge


def run(engines, load, seed):
    *sizes, per_s, warm_up_s = load
    workload, results = Workload(unique_prompts(*sizes, per_s)), []
    with our_router(engines) as (url, fleet):
        spare = [fleet.status_of(engine).node for engine in engines[TOO_FEW:]]
        for step, action in enumerate(("drain", "undrain")):
            for node in spare:
                flags = ["--model", MODEL, "--server", fleet.server.address]
                assert run_kvatlas("node", action, node, *flags).returncode == 0
            trace = workload.trace(2 * seed + step, requests=1_000)
            results.append(uvloop.run(served_and_gauge(url, fleet.server, trace, warm_up_s)))
    (short_per_s, short_gauge), (enough_per_s, enough_gauge) = results
    return per_s / short_per_s * TOO_FEW, short_gauge, enough_gauge, enough_per_s / per_s


def rows(engines, flags):
    for name in flags.loads:
        runs = [run(engines, LOADS[name], seed) for seed in flags.seeds]
        *nodes, served = map(median, zip(*runs, strict=True))
        yield [name, *(f"{count:.1f}" for count in nodes), f"{served:.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    flags = parser.parse_args()
    with timed_engines() as engines:
        print_table(HEADING, rows(engines, flags))


if __name__ == "__main__":
    main()
