"""The longest that bulk work holds the server's event loop.

Run as a program, this is the real server with a 1 ms timer beside it. The timer reads the CPU clock
of the loop's thread, so it sees all the steps between two polls as one, and no other process.
"""

import asyncio
import random
import signal
import sys
import time
from pathlib import Path

from benchmarks.feeder import Feeder
from kvatlas_cli.daemon import Format, Level, run_daemon
from kvatlas_core.keys import KEY_BYTES
from kvatlas_server.config import ServerConfig
from kvatlas_server.serve import serve
from tests.support.processes import Process, accepts_connections, free_address, wait_until

MODEL = "stalls"
AGENTS = 64
NODE_BLOCKS = 30_000
LARGE_BLOCKS = 8_000_000
DELTA_BLOCKS = 16_000
GOAL_MS = 10
_TICK_S = 0.001


def measure_stalls(stack, folder):
    address, report = free_address(), folder / "longest"
    server = Process([sys.executable, "-m", __name__, address, report], folder / "log")
    stack.callback(server.kill)
    wait_until(lambda: accepts_connections(address))
    rng = random.Random(0)

    def longest_ms():
        """Since this was last called."""
        server.popen.send_signal(signal.SIGUSR1)
        text = wait_until(report.read_text, retry_on=FileNotFoundError)
        report.unlink()
        return float(text) * 1000

    def row(title):
        ms = longest_ms()
        return f"Longest hold of the loop {title}", f"{ms:.1f} ms", f"{GOAL_MS} ms", ms <= GOAL_MS

    feeders = [stack.enter_context(Feeder(address, MODEL)) for _ in range(AGENTS)]
    for number, feeder in enumerate(feeders):
        feeder.add(f"n{number}")
        feeder.settle()
    snapshots = [rng.randbytes(NODE_BLOCKS * KEY_BYTES) for _ in feeders]
    longest_ms()
    # While the server is stopped the snapshots pile up, so it meets them all at once.
    server.freeze()
    for number, feeder in enumerate(feeders):
        feeder.add(f"n{number}", snapshots[number])
    time.sleep(0.3)
    server.thaw()
    for feeder in feeders:
        feeder.settle()
    yield row(f"while {AGENTS} agents send snapshots at once")

    for _ in range(LARGE_BLOCKS // DELTA_BLOCKS):
        feeders[0].change("n0", added=rng.randbytes(DELTA_BLOCKS * KEY_BYTES))
    feeders[0].settle()
    yield row(f"while a table grows by {LARGE_BLOCKS:,} keys")

    feeders[0].drop("n0")
    time.sleep(3)  # the sweep takes under a second
    yield row("while the node with those keys is dropped")


async def _serve_timed(address, report, stop):
    loop = asyncio.get_running_loop()
    longest = 0.0

    def tick(before):
        nonlocal longest
        now = time.thread_time()
        longest = max(longest, now - before)
        loop.call_later(_TICK_S, tick, now)

    def tell():
        nonlocal longest
        report.write_text(str(longest))
        longest = 0.0

    loop.add_signal_handler(signal.SIGUSR1, tell)
    tick(time.thread_time())
    await serve(ServerConfig(listen=address, http=None, data_dir=report.with_name("data")), stop)


if __name__ == "__main__":
    address, report = sys.argv[1], Path(sys.argv[2])
    run_daemon(lambda stop: _serve_timed(address, report, stop), Level.INFO, Format.TEXT)
