"""How kvatlas behaves as a fleet grows: cost per placement, memory, stalls, agent and start-up."""

import argparse
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.growth.agent import measure_agent
from benchmarks.growth.pools import NODE_BLOCKS, fill, make_prompts
from benchmarks.growth.stalls import measure_stalls
from benchmarks.growth.upkeep import RUNS, cpu_us, measure_adapters, measure_routers
from benchmarks.harness.meters import cpu_s, resident_bytes
from benchmarks.harness.processes import scratch_folder
from tests.support.processes import Server

IDLE_S = 15


def measure_scale(stack, folder):
    rng = random.Random(0)
    prompts, servers, memory = make_prompts(rng), {}, {}
    for nodes in (64, 640):
        server = servers[nodes] = Server(folder)
        stack.callback(server.kill)
        empty = resident_bytes(server)
        fill(stack, server, nodes, prompts, rng)
        memory[nodes] = (resident_bytes(server) - empty) / (nodes * NODE_BLOCKS)

    before = cpu_s(servers[640])
    time.sleep(IDLE_S)
    yield "Idle server CPU at 640 nodes", f"{(cpu_s(servers[640]) - before) / IDLE_S:.1%}"

    runs = [(cpu_us(servers[64], prompts), cpu_us(servers[640], prompts)) for _ in range(RUNS)]
    small, large = map(median, zip(*runs, strict=True))
    ratios = [b / a for a, b in runs]
    yield (
        "Server CPU per 12k placement and its reports, 64 and 640 nodes",
        f"{small:.0f} and {large:.0f} µs: "
        f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
    )
    yield (
        "Server memory per block, 64 and 640 nodes",
        f"{memory[64]:.1f} and {memory[640]:.1f} B",
    )


def measure_start(*_):
    def milliseconds(command):
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return (time.perf_counter() - started) * 1000

    commands = {
        "import grpc": [sys.executable, "-c", "import grpc"],
        "import kvatlas": [sys.executable, "-c", "import kvatlas"],
        "kvatlas --help": [Path(sys.executable).with_name("kvatlas"), "--help"],
    }
    runs = [[milliseconds(command) for command in commands.values()] for _ in range(9)]
    for name, times in zip(commands, zip(*runs, strict=True), strict=True):
        yield f"`{name}`", f"{median(times):.0f} ms"


PARTS = {
    "scale": measure_scale,
    "routers": measure_routers,
    "adapters": measure_adapters,
    "stalls": measure_stalls,
    "agent": measure_agent,
    "start": measure_start,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parts = parser.parse_args().only or PARTS
    print("| Measure | Measured |\n|---|---|")
    for name in parts:
        with ExitStack() as stack:
            folder = scratch_folder(stack)
            for title, figure in PARTS[name](stack, folder):
                print(f"| {title} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
