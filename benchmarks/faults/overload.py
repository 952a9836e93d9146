"""A real server that pauses, and one that is asked ten times what it can decide.

One machine cannot ask a server at full speed ten times too much, so in that part each decision
burns 2 ms more CPU.
"""

import asyncio
import logging
import random
import statistics
import time
from collections import deque
from typing import NamedTuple

from benchmarks.harness.feeder import Feeder
from benchmarks.harness.meters import cpu_s
from benchmarks.harness.processes import running
from benchmarks.harness.tables import print_table
from kvatlas import AsyncClient
from kvatlas.policy import DefaultPolicy
from tests.support.processes import KVATLAS, accepts_connections, free_address, wait_until

MODEL, NODES, OPEN = "m", 1_000, 4_000
FLOODS, FLOOD_S = 3, 8
PROMPTS = [random.Random(seed).choices(range(50_000), k=1_024) for seed in range(512)]


class SlowPolicy(DefaultPolicy):
    def choose(self, arrival):
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
        return super().choose(arrival)


class Call(NamedTuple):
    began: float
    ended: float
    degraded: bool


async def call(client, calls, running=None):
    """With `running`, the placement stays open and the oldest one there ends."""
    began = time.monotonic()
    placement = await client.place(MODEL, random.choice(PROMPTS))
    calls.append(Call(began, time.monotonic(), placement.degraded))
    placement.first_token()
    if running is not None:
        running.append(placement)
        placement = running.popleft() if len(running) > OPEN else None
    if placement:
        placement.finish()


async def closed_loop(client, count, running=None, callers=64):
    async def caller():
        for _ in range(count // callers):
            await call(client, calls, running)

    calls = []
    await asyncio.gather(*(caller() for _ in range(callers)))
    return calls


async def open_loop(client, per_s, seconds, running=None):
    calls, began = [], time.monotonic()
    async with asyncio.TaskGroup() as callers:
        for number in range(int(per_s * seconds)):
            if (early_s := began + number / per_s - time.monotonic()) > 0:
                await asyncio.sleep(early_s)
            callers.create_task(call(client, calls, running))
    return calls


async def cpu_us(client, running, degraded):
    began = time.process_time()
    calls = await closed_loop(client, 6_400, running)
    assert {each.degraded for each in calls} == {degraded}
    return (time.process_time() - began) / len(calls) * 1e6


def normal_again_s(calls, since):
    return max([0, *(each.ended - since for each in calls if each.degraded)])


def feed(processes, address, nodes):
    feeder = processes.closing(Feeder(address, MODEL))
    for number in range(nodes):
        feeder.add(f"n{number}", endpoint=f"http://n{number}:8000")
    feeder.settle()


async def pause(processes):
    server, running = processes.server(), deque()
    feed(processes, server.address, NODES)
    async with AsyncClient(server.address) as client:
        await client.nodes(MODEL)
        await closed_loop(client, OPEN + 64, running)
        normal_us = await cpu_us(client, running, degraded=False)
        traffic = asyncio.create_task(open_loop(client, 400, 7, running))
        await asyncio.sleep(1)
        server.freeze()
        await asyncio.sleep(2)
        server.thaw()
        thawed_at = time.monotonic()
        back_s = normal_again_s(await traffic, thawed_at)
        server.freeze()
        await closed_loop(client, 128, running)
        degraded_us = await cpu_us(client, running, degraded=True)
    return [
        [f"Client CPU for a placement, {NODES:,} nodes, {OPEN:,} open", f"{normal_us:.0f} µs"],
        ["The same when degraded", f"{degraded_us:.0f} µs ({degraded_us / normal_us:.2f}x)"],
        ["The last degraded one after a pause of 2 s, at 400 a second", f"{back_s:.2f} s"],
    ]


async def flood_once(address, server):
    """Each client is new, and so knows nothing of the server's rate."""
    async with AsyncClient(address) as client:
        await client.nodes(MODEL)
        calls = await closed_loop(client, 1_024)
        peak = len(calls) / (calls[-1].ended - calls[0].began)
    async with AsyncClient(address) as client:
        await client.nodes(MODEL)
        began, used_s = time.monotonic(), cpu_s(server)
        flood = asyncio.create_task(open_loop(client, 10 * peak, FLOOD_S))
        await asyncio.sleep(FLOOD_S)
        ended, used_s = time.monotonic(), cpu_s(server) - used_s
        back_s = normal_again_s(await open_loop(client, peak / 2, 2), ended)
        calls = [each for each in await flood if each.ended <= ended]
    useful = sum(not each.degraded for each in calls) / (ended - began)
    at_once = statistics.fmean(each.ended - each.began < 0.005 for each in calls if each.degraded)
    return {
        "A slowed server's peak, a second": f"{peak:,.0f}",
        "Placements in a flood, a second": f"{len(calls) / (ended - began):,.0f}",
        "Useful answers, of the peak": f"{useful / peak:.0%}",
        "The server's share of a core meanwhile": f"{used_s / (ended - began):.0%}",
        "Degraded ones that took under 5 ms": f"{at_once:.0%}",
        "The last degraded one after the flood": f"{back_s:.2f} s",
    }


async def overload(processes):
    address = free_address()
    flags = ["--listen", address, "--http", free_address(), "--data-dir", processes.folder / "slow"]
    server = processes.program(
        *KVATLAS, "server", "--policy", f"{__spec__.name}:SlowPolicy", *flags
    )
    wait_until(lambda: accepts_connections(address))
    feed(processes, address, 64)
    runs = [await flood_once(address, server) for _ in range(FLOODS)]
    return [[name, "; ".join(run[name] for run in runs)] for name in runs[0]]


def main():
    logging.getLogger("kvatlas").setLevel(logging.ERROR)
    rows = []
    for part in (pause, overload):
        with running() as processes:
            rows += asyncio.run(part(processes))
    print_table(["", "Measured"], rows)


if __name__ == "__main__":
    main()
