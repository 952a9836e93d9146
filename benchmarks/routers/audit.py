"""What `kvatlas audit` promises behind round-robin, and what kvatlas then gets, on timed vLLM."""

import argparse
import json
from pathlib import Path

import uvloop

from benchmarks.gateway.routing import running_cleanly
from benchmarks.harness.tables import print_table
from benchmarks.routers.__main__ import router_before
from benchmarks.routers.engines import timed_engines
from benchmarks.routers.traffic import measure
from benchmarks.routers.workloads import WORKLOADS
from tests.support.processes import wait_until

HEADING = [
    "Traffic",
    "Router",
    "Hits",
    "Could reach",
    "Held elsewhere",
    "Evicted",
    "Tokens a second",
]


def row(engines, name, router, flags):
    """The audit covers the whole run, from empty caches."""
    workload = WORKLOADS[name]
    urls = [word for engine in engines for word in ("--engine-url", engine.url)]
    with router_before(engines, router, flags.peers) as url, running_cleanly() as processes:
        audit = processes.kvatlas("audit", *urls, "--json", "--duration-s", flags.seconds)
        wait_until(lambda: "Listening" in audit.log, 60)
        uvloop.run(measure(url, workload.trace(flags.seed), workload.clients, 1, 0, flags.seconds))
        assert audit.popen.wait(30) == 0, audit.log
        (pool,) = json.loads(audit.log[audit.log.index("{\n") :])["pools"]
    wasted = (pool[f"{kind}_tokens"] for kind in ("cached_elsewhere", "evicted"))
    shares = [pool["hit_rate"], pool["reachable_hit_rate"]]
    shares += [tokens / pool["prompt_tokens"] for tokens in wasted]
    return [name, router, *(f"{s:.1%}" for s in shares), f"{pool['prefill_tokens_per_s']:,.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder with vllm-router")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["documents", "chat"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=101)
    flags = parser.parse_args()
    with timed_engines() as engines:
        runs = [(name, router) for name in flags.workloads for router in ("round-robin", "auto")]
        print_table(HEADING, (row(engines, *run, flags) for run in runs))


if __name__ == "__main__":
    main()
