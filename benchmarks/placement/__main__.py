"""Compares kvatlas's placement with published policies.

It runs in simulated time, so the result is the same on any machine. Load is a share of the best
baseline's capacity, and on a mixed fleet of that times the fleet's mean speed. That capacity is
searched for among the two baselines with the lowest p90 near it.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from statistics import fmean, geometric_mean

from benchmarks.harness.tables import print_table
from benchmarks.harness.workloads import cases, load, parser
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_sim.baselines import BASELINES
from kvatlas_sim.capacity import highest_speedup
from kvatlas_sim.eviction import EVICTIONS
from kvatlas_sim.replay import OURS, Simulation, new_router
from kvatlas_sim.scheduler import Hardware
from kvatlas_sim.setup import Setup

MIXED_SPEEDS = [(1.0, 0.4), (1.0, 0.25)]
MIXED_LOAD = 0.7
PLACEMENT_ALONE = Settings(admission=Admission.OFF)  # the baselines have no queue either


def measure(case, seed):
    trace = load(case.source, seed, case.cache_tokens)

    @cache
    def run(policy, speedup, speeds=(1.0,), eviction="lru"):
        hardware = Hardware(case.cache_tokens, eviction=eviction)
        setup = Setup(case.nodes, hardware, speeds, seed=seed, settings=PLACEMENT_ALONE)
        router = new_router(policy, trace.block_size, setup)
        return Simulation(trace, setup, router, speedup).run()

    def capacity(policies, start):
        """Of the best of them."""
        return highest_speedup(
            lambda x: any(run(policy, x).ttft_p90_s <= case.p90_s for policy in policies), start
        )

    def against_best(speedup, speeds=(1.0,)):
        best = min(run(policy, speedup, speeds).ttft_mean_s for policy in BASELINES)
        return run(OURS, speedup, speeds).ttft_mean_s / best

    leaders = sorted(BASELINES, key=lambda policy: run(policy, case.start).ttft_p90_s)[:2]
    full = capacity(leaders, case.start)
    assert full, f"{case.title}: even an idle fleet has a p90 over {case.p90_s} s"
    ratios = {
        "Capacity": capacity([OURS], full) / full,
        "Mean time at 90% load": against_best(0.9 * full),
    }
    for speeds in MIXED_SPEEDS:
        ratios[f"At speeds 1 and {speeds[1]}"] = against_best(
            MIXED_LOAD * full * fmean(speeds), speeds
        )
    hits = {name: run(OURS, full / 2, eviction=name).hit_rate for name in EVICTIONS}
    print(f"{case.title}, seed {seed}: {ratios} {hits}", file=sys.stderr)
    return ratios, hits


def main():
    flags = parser(__doc__).parse_args()
    with ProcessPoolExecutor(flags.workers) as workers:
        found = {
            c: [workers.submit(measure, c, seed) for seed in flags.seeds] for c in cases(flags)
        }
        ratios = {case.title: [run.result()[0] for run in runs] for case, runs in found.items()}
        hits = {case.title: [run.result()[1] for run in runs] for case, runs in found.items()}
    ratios["Geometric mean"] = [run for runs in ratios.values() for run in runs]
    for results, heading, mean, form in [
        (ratios, "Nodes x tokens", geometric_mean, ".3f"),
        (hits, "Hits at 50% load", fmean, ".1%"),
    ]:
        columns = list(next(iter(results.values()))[0])
        rows = (
            [title, *(format(mean(run[column] for run in runs), form) for column in columns)]
            for title, runs in results.items()
        )
        print_table([heading, *columns], rows)
        print()


if __name__ == "__main__":
    main()
