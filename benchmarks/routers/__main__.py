"""Real routers before four real vLLM engines, of which only the GPU's step is modelled.

A router is one of our admission modes, `smg` or `vllm-router`, each with its default settings.
Beside ours stands what the simulator predicts for the same trace and window.
"""

import argparse
import contextlib
import itertools
import sys
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.gateway.routing import running_cleanly
from benchmarks.gateway.text import start_peer
from benchmarks.harness.tables import print_table
from benchmarks.routers.engines import ENGINES, HARDWARE, answering, our_router, timed_engines
from benchmarks.routers.traffic import Figures, measure, predict
from benchmarks.routers.workloads import WORKLOADS
from kvatlas_core.fleet.request import USUAL_WAIT_S
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_sim.setup import Setup
from tests.engine.engines import MODEL
from tests.support.processes import run_kvatlas

PEERS = {
    "smg": "smg launch --disable-tokenizer-autoload --policy cache_aware",
    "vllm-router": "vllm-router --policy cache_aware",
    "round-robin": "vllm-router --policy round_robin",
}
STREAMED_SHARES = {"streamed": 1.0, "mixed": 2 / 3, "whole": 0.0}
HEADING = [
    *("Traffic", "Replies", "Router", "Requests a second", "Hits", "Wait: mean", "Worst"),
    *("Failures", "Idle CPU", "Simulated: requests a second", "Hits"),
]


@contextlib.contextmanager
def router_before(engines, name, peers):
    """The URL of a new router, before engines with empty caches."""
    if name in PEERS:
        for engine in engines:
            engine.empty()
        program, *flags = PEERS[name].split()
        command = [peers / program, *flags]
        with running_cleanly() as processes:
            yield answering(start_peer(processes, command, [engine.url for engine in engines]))
        return
    with our_router(engines) as (url, fleet):
        if name != Settings().admission:
            setting = ["--model", MODEL, "--admission", name, "--server", fleet.server.address]
            assert run_kvatlas("pool", "set", *setting).returncode == 0
        yield url


def medians(runs):
    return Figures(*map(median, zip(*runs, strict=True)))


def run(engines, flags, workload, share, router, seed):
    """The measured figures, and for our own modes the simulated ones."""
    times = flags.warm_up_s or workload.warm_up_s, flags.window_s or workload.window_s
    trace = workload.trace(seed)
    with router_before(engines, router, flags.peers) as url:
        measured = uvloop.run(measure(url, trace, workload.clients, share, *times))
    print(f"{router}, seed {seed}: {measured}", file=sys.stderr)
    if router in PEERS:
        return measured, None
    setup = Setup(
        ENGINES,
        HARDWARE,
        settings=Settings(admission=Admission(router)),
        wait_s=USUAL_WAIT_S,
        clients=workload.clients,
        streamed_share=share,
    )
    return measured, predict(trace, setup, *times)


def cells(runs):
    measured, simulated = zip(*runs, strict=True)
    per_s, hits, mean_s, worst_s, failures, idle = medians(measured)
    made = [f"{per_s:.2f}", f"{hits:.0%}", f"{mean_s:.3f} s", f"{worst_s:.1f} s"]
    made += [f"{failures:g}", f"{idle:.0%}"]
    if not all(simulated):
        return [*made, "", ""]
    per_s, hits, *_ = medians(simulated)
    return [*made, f"{per_s:.2f}", f"{hits:.0%}"]


def rows(engines, flags):
    """Routers take turns for each seed, so that a change in the host's speed meets them alike."""
    for name, replies in itertools.product(flags.workloads, flags.replies):
        runs, share = {router: [] for router in flags.routers}, STREAMED_SHARES[replies]
        for seed, router in itertools.product(flags.seeds, flags.routers):
            runs[router].append(run(engines, flags, WORKLOADS[name], share, router, seed))
        for router in flags.routers:
            yield [name, replies, router, *cells(runs[router])]


def parser():
    made = argparse.ArgumentParser(description=__doc__)
    made.add_argument("peers", type=Path, help="the folder with smg and vllm-router")
    made.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    made.add_argument("--replies", nargs="+", choices=STREAMED_SHARES, default=STREAMED_SHARES)
    routers, usual = [*Admission, *PEERS], ["auto", "off", "smg", "vllm-router"]
    made.add_argument("--routers", nargs="+", choices=routers, default=usual)
    made.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    made.add_argument("--warm-up-s", type=float, help="by default the workload's own")
    made.add_argument("--window-s", type=float, help="by default the workload's own")
    return made


def main():
    flags = parser().parse_args()
    with timed_engines() as engines:
        print_table(HEADING, rows(engines, flags))


if __name__ == "__main__":
    main()
