"""Overflow between two clusters that are 80 ms apart.

Each has a real server, agents and gateway, and two simulated engines. Conversations begin at random
times, at a multiple of the rate that two engines can prefill.
"""

import argparse
import asyncio
import contextlib
import random
import time
from statistics import fmean
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.harness.processes import running
from benchmarks.harness.tables import print_table
from tests.gateway.rig import Caller
from tests.support.engines import Fleet
from tests.support.processes import free_address, free_port

ONE_WAY_S, WARM_UP_S = 0.04, 20
ENGINE = {"block_size": 128, "blocks": 4_000, "prefill_s_per_token": 2e-4, "reply_tokens": 2}
FIRST_TOKENS, TURN_TOKENS, TURNS, PAUSE_S = 3_000, 500, 8, 1.0
CAPACITY_PER_S = 2 / ENGINE["prefill_s_per_token"] / (FIRST_TOKENS + TURNS * TURN_TOKENS)
# The engines and the load of each cluster, and whether they are peers.
CASES = {
    "Home idle": ([(2, 0.1), (2, 0)], True),
    "Home at 2x, alone": ([(2, 2)], False),
    "Home at 2x, with an idle peer": ([(2, 2), (2, 0)], True),
    "One cluster of both sizes": ([(4, 2)], False),
    "Both at 2x, apart": ([(2, 2), (2, 2)], False),
    "Both at 2x, as peers": ([(2, 2), (2, 2)], True),
}


class FinishedTurn(NamedTuple):
    ended_at: float
    seconds: float
    tokens: int
    cached_tokens: int
    has_left: bool


async def delaying_proxy(port, address):
    async def carry(reader, writer):
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                await asyncio.sleep(0.002)  # so that timers fire in order
                loop.call_later(
                    ONE_WAY_S - 0.002, lambda d=data: writer.is_closing() or writer.write(d)
                )
        loop.call_later(ONE_WAY_S, writer.close)

    async def connect(reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    return await asyncio.start_server(connect, "127.0.0.1", port)


async def converse(http, url, chance, turns):
    history = chance.choices(range(1_000, 30_000), k=FIRST_TOKENS)
    for _ in range(TURNS):
        history += chance.choices(range(1_000, 30_000), k=TURN_TOKENS)
        began = time.monotonic()
        async with http.post(f"{url}/v1/completions", json={"prompt": history}) as reply:
            assert reply.status == 200, await reply.text()
            cached = (await reply.json())["usage"]["prompt_tokens_details"]["cached_tokens"]
        now, has_left = time.monotonic(), "x-kvatlas-peer" in reply.headers
        turns.append(FinishedTurn(now, now - began, len(history), cached, has_left))
        await asyncio.sleep(PAUSE_S)


async def measure(gateways, ports, loads, flags):
    turns = []

    async def begin_conversations(url, load, chance):
        while load:
            await asyncio.sleep(chance.uniform(0.5, 1.5) / (load * CAPACITY_PER_S))
            tasks.create_task(converse(http, url, random.Random(chance.random()), turns))

    proxies = [await delaying_proxy(p, g.address) for p, g in zip(ports, gateways, strict=True)]
    start = time.monotonic() + WARM_UP_S
    with contextlib.suppress(TimeoutError):
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
            asyncio.timeout(WARM_UP_S + flags.window_s),
            asyncio.TaskGroup() as tasks,
        ):
            for number, (gateway, load) in enumerate(zip(gateways, loads, strict=True)):
                chance = random.Random(f"{flags.seed} {number}")
                tasks.create_task(begin_conversations(gateway.url, load, chance))
    for proxy in proxies:
        proxy.close()
    turns = [turn for turn in turns if turn.ended_at > start]
    hit_rate = sum(turn.cached_tokens for turn in turns) / sum(turn.tokens for turn in turns)
    seconds, left = fmean(turn.seconds for turn in turns), fmean(turn.has_left for turn in turns)
    return [
        f"{len(turns) / flags.window_s:.1f}",
        f"{hit_rate:.1%}",
        f"{seconds:.2f} s",
        f"{left:.0%}",
    ]


def row(name, flags):
    clusters, are_peers = CASES[name]
    gateways, ports = [Caller(free_address()) for _ in clusters], [free_port() for _ in clusters]
    with running() as processes, contextlib.ExitStack() as fleets:
        for (engines, _), gateway, other in zip(clusters, gateways, ports[::-1], strict=True):
            fleet = fleets.enter_context(Fleet(processes, engines, secret=gateway.url, **ENGINE))
            own = ["--server", fleet.server.address, "--listen", gateway.address]
            own += ["--peer", f"other=http://127.0.0.1:{other}"] if are_peers else []
            processes.kvatlas("gateway", *own, env=fleet.env)
            gateway.wait_until_ready()
        return [name, *uvloop.run(measure(gateways, ports, [load for _, load in clusters], flags))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=101)
    parser.add_argument("--window-s", type=float, default=30)
    given = parser.parse_args()
    heading = ["Case", "Turns a second", "Hits", "A turn takes", "Served by the peer"]
    print_table(heading, (row(name, given) for name in given.cases))
