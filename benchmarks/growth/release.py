"""A pool of 1,024 nodes and a busy agent, beside the last release."""

import asyncio
import random
import time
from statistics import median

from benchmarks.growth.agent import agent_use
from benchmarks.growth.pools import MODEL, fill, make_prompts
from benchmarks.harness.meters import cpu_s
from benchmarks.harness.processes import running
from benchmarks.harness.traffic import route
from tests.released.builds import TODAY, kept_release

NODES, NODE_BLOCKS = 1_024, 4_000
PLACEMENTS, RUNS, IDLE_S = 2_000, 5, 15


def measure_release(stack, folder):
    builds, processes = (TODAY, kept_release()), stack.enter_context(running())
    prompts, servers = make_prompts(random.Random(0)), []
    for build in builds:
        servers.append(build.server(processes))
        fill(stack, servers[-1], NODES, prompts, random.Random(1), NODE_BLOCKS)

    def per_cpu_s(server):
        before = cpu_s(server)
        asyncio.run(route(server.address, MODEL, prompts, 64, PLACEMENTS))
        return PLACEMENTS / (cpu_s(server) - before)

    before = [cpu_s(server) for server in servers]
    time.sleep(IDLE_S)
    idle = [(cpu_s(server) - was) / IDLE_S for server, was in zip(servers, before, strict=True)]
    runs = [[per_cpu_s(server) for server in servers] for _ in range(RUNS)]
    rates = [median(column) for column in zip(*runs, strict=True)]
    yield "Placements a CPU-second at 1,024 nodes, today and released", _beside(rates, ",.0f")
    yield "Idle CPU at 1,024 nodes, today and released", _beside(idle, ".1%")


def measure_agents(stack, folder):
    shares, megabytes = agent_use(stack, (TODAY, kept_release()))
    yield "CPU of an agent for 8 busy engines, today and released", _beside(shares, ".1%")
    yield "Its peak memory in MB", _beside(megabytes, ".0f")


def _beside(figures, form):
    today, released = figures
    return f"{today:{form}} and {released:{form}}: {today / released:.2f}x"
