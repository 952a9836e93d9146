"""One agent that follows many simulated engines from a file: its CPU and memory."""

import argparse
import asyncio
import contextlib
import resource
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.harness.meters import cpu_s, resident_bytes
from benchmarks.harness.tables import print_table
from kvatlas import AsyncClient
from kvatlas_sim.engine import Engine, EngineSettings
from kvatlas_sim.engine.blocks import Sequence
from tests.support.listed_engines import bound_events
from tests.support.processes import Processes, free_port

PROMPT_TOKENS, CACHE_BLOCKS = 2_000, 2_048


async def prefill_each_second(engines, seconds, first_token):
    for second in range(seconds):
        began = time.monotonic()
        for engine in engines:
            start = first_token + second * PROMPT_TOKENS
            prompt = Sequence(list(range(start, start + PROMPT_TOKENS)), None, None)
            async for _ in engine.ranks[0].generate(prompt, [1]):
                pass
        await asyncio.sleep(1 - (time.monotonic() - began))


async def measure(processes, count, seconds):
    server, listing = processes.server(), processes.folder / "engines.txt"
    async with contextlib.AsyncExitStack() as opened:
        engines = [
            await opened.enter_async_context(
                Engine(EngineSettings(port=free_port(), blocks=CACHE_BLOCKS, **bound_events()))
            )
            for _ in range(count)
        ]
        listing.write_text("\n".join(engine.url for engine in engines))
        client = await opened.enter_async_context(AsyncClient(server.address))
        flags = ["--server", server.address, "--data-dir", processes.folder / "agent"]
        began, agent = (
            time.monotonic(),
            processes.kvatlas("agent", *flags, f"--discover=file:{listing}"),
        )

        async def count_ready():
            return sum(node.state == "ready" for node in await client.nodes("sim"))

        async with asyncio.timeout(120):
            while await count_ready() < count:
                await asyncio.sleep(0.2)
        print(
            f"{count} nodes were ready {time.monotonic() - began:.1f} s after the agent's launch."
        )
        rows = []
        for name, traffic in (
            ("Idle", asyncio.sleep(seconds)),
            (f"{PROMPT_TOKENS:,} new tokens a second", prefill_each_second(engines, seconds, 100)),
        ):
            began, used_s = time.monotonic(), cpu_s(agent)
            await traffic
            share = (cpu_s(agent) - used_s) / (time.monotonic() - began)
            megabytes = resident_bytes(agent, peak=True) / 1e6
            rows.append([name, f"{share:.0%}", f"{megabytes:.0f} MB", await count_ready()])
        print_table(["Each engine", "Agent's CPU", "Peak memory", "Ready nodes"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, default=200)
    parser.add_argument("--seconds", type=int, default=30)
    flags = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder), quiet=True) as processes:
        uvloop.run(measure(processes, flags.engines, flags.seconds))


if __name__ == "__main__":
    main()
