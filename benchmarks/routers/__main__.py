"""Real routers before four real vLLM engines, of which only the GPU's step is modelled.

A router is one of our admission modes, `smg` or `vllm-router`, each with its default settings.
Beside ours stands what the simulator predicts for the same trace.
"""

import argparse
import contextlib
import itertools
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.gateway.routing import running_cleanly, start_gateway
from benchmarks.gateway.text import start_peer
from benchmarks.harness.tables import print_table
from benchmarks.routers.engines import HARDWARE, TimedVllm
from benchmarks.routers.traffic import Figures, measure
from benchmarks.routers.workloads import WORKLOADS
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_sim.replay import OURS, replay
from kvatlas_sim.setup import Setup
from tests.engine.conftest import RealFleet
from tests.engine.engines import MODEL
from tests.support.engines import fetch
from tests.support.processes import run_kvatlas, wait_until

ENGINES = 4
PEERS = {"smg": ["smg", "launch", "--disable-tokenizer-autoload"], "vllm-router": ["vllm-router"]}
STREAMED_SHARES = {"streamed": 1.0, "mixed": 2 / 3, "whole": 0.0}
HEADING = [
    *("Traffic", "Replies", "Router", "Requests a second", "Hits", "Wait: mean", "Worst"),
    *("Failures", "Idle CPU", "Simulated: requests a second", "Hits"),
]


@contextlib.contextmanager
def router_before(engines, name, peers):
    """The URL of a new router, before engines with empty caches."""
    with running_cleanly() as processes:
        for engine in engines:
            engine.empty()
        if name in PEERS:
            program, *flags = PEERS[name]
            command = [peers / program, *flags, "--policy", "cache_aware"]
            url = start_peer(processes, command, [engine.url for engine in engines])
        else:
            server = RealFleet(processes, engines, states=("ready", "incomplete")).server
            setting = ["--model", MODEL, "--admission", name, "--server", server.address]
            assert run_kvatlas("pool", "set", *setting).returncode == 0
            for engine in engines:
                engine.empty()  # now that its agent listens
            url = start_gateway(processes, server)
        greeting = {"model": MODEL, "prompt": "Hello", "max_tokens": 1}
        wait_until(lambda: fetch(f"{url}/v1/completions", greeting)[0] == 200, 120, OSError)
        yield url


def simulated(workload, trace, share, router):
    if router in PEERS:
        return ["", ""]
    settings = Settings(admission=Admission(router))
    setup = Setup(
        ENGINES,
        HARDWARE,
        settings=settings,
        wait_s=60,
        clients=workload.clients,
        streamed_share=share,
    )
    result = replay(trace, setup, OURS)
    return [f"{result.requests_per_hour / 3600:.2f}", f"{result.hit_rate:.0%}"]


def rows(engines, flags):
    for name, replies, router in itertools.product(flags.workloads, flags.replies, flags.routers):
        workload, share, runs = WORKLOADS[name], STREAMED_SHARES[replies], []
        for seed in flags.seeds:
            trace, times = workload.trace(seed), (flags.warm_up_s, flags.window_s)
            with router_before(engines, router, flags.peers) as url:
                runs.append(uvloop.run(measure(url, trace, workload.clients, share, *times)))
        per_s, hits, mean_s, worst_s, failures, idle = Figures(
            *map(median, zip(*runs, strict=True))
        )
        cells = [f"{per_s:.2f}", f"{hits:.0%}", f"{mean_s:.2f} s", f"{worst_s:.1f} s"]
        cells += [f"{failures:g}", f"{idle:.0%}", *simulated(workload, trace, share, router)]
        yield [name, replies, router, *cells]


def parser():
    made = argparse.ArgumentParser(description=__doc__)
    made.add_argument("peers", type=Path, help="the folder with smg and vllm-router")
    made.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    made.add_argument("--replies", nargs="+", choices=STREAMED_SHARES, default=STREAMED_SHARES)
    routers = [*Admission, *PEERS]
    made.add_argument("--routers", nargs="+", choices=routers, default=["auto", "off", *PEERS])
    made.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    made.add_argument("--warm-up-s", type=float, default=50)
    made.add_argument("--window-s", type=float, default=70)
    return made


def main():
    flags = parser().parse_args()
    with running_cleanly() as processes, contextlib.ExitStack() as stack:
        engines = [stack.enter_context(TimedVllm(processes)) for _ in range(ENGINES)]
        print_table(HEADING, rows([engine.wait() for engine in engines], flags))


if __name__ == "__main__":
    main()
