"""What many routers and many adapters add to the cost of a placement."""

import asyncio
import random
import time
from statistics import median

from benchmarks.gateway.routing import start_gateway
from benchmarks.growth.pools import MODEL, fill, make_prompts
from benchmarks.harness.meters import cpu_s
from benchmarks.harness.processes import running
from benchmarks.harness.traffic import route

PLACEMENTS, RUNS, IDLE_S = 6_000, 5, 10
NODES, NODE_BLOCKS, ROUTERS = 1_024, 4_000, 16


def cpu_us(server, prompts, loras=(None,)):
    """Of the server, for a placement and its reports."""
    before = cpu_s(server)
    asyncio.run(route(server.address, MODEL, prompts, 64, PLACEMENTS, loras))
    return (cpu_s(server) - before) / PLACEMENTS * 1e6


def measure_routers(stack, _):
    processes, rng = stack.enter_context(running()), random.Random(0)
    server, prompts = processes.server(), make_prompts(rng)
    fill(stack, server, NODES, prompts, rng, NODE_BLOCKS)
    for routers in (0, ROUTERS):
        for _ in range(routers):
            start_gateway(processes, server)
        before = cpu_s(server)
        time.sleep(IDLE_S)
        idle = (cpu_s(server) - before) / IDLE_S
        per_s = 1e6 / median(cpu_us(server, prompts) for _ in range(RUNS))
        yield (
            f"{NODES:,} nodes and {routers} gateways",
            f"{per_s:,.0f} placements a CPU-second; {idle:.1%} of a core when idle",
        )


def measure_adapters(stack, _):
    """Every node has every adapter, and requests go round them."""
    processes, rng = stack.enter_context(running()), random.Random(0)
    prompts, pools = make_prompts(rng), []
    for count in (200, 1_000):
        server, adapters = processes.server(), [f"adapter-{number}" for number in range(count)]
        fill(stack, server, 256, prompts, rng, NODE_BLOCKS, adapters=adapters, adapters_known=True)
        pools.append((server, prompts, adapters))
    runs = [[cpu_us(*pool) for pool in pools] for _ in range(RUNS)]
    few, many = map(median, zip(*runs, strict=True))
    ratios = [b / a for a, b in runs]
    yield (
        "Server CPU per placement on 256 nodes, with 200 and 1,000 adapters",
        f"{few:.0f} and {many:.0f} µs: {median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
    )
