"""No priority that a pool hands out stays ahead of the later ones."""

import sys
import time

from benchmarks.harness.feeder import Feeder
from kvatlas import Client, KvatlasError
from tests.support.processes import accepts_connections, free_address, wait_until

YEAR_MS = 365 * 86_400_000
WRONG_CLOCK = "import time; real = time.time; time.time = lambda: real() + {} / 1000\n"
MAIN = "from kvatlas_cli.main import main; main()"


def start(processes, address, ahead_ms):
    flags = "--listen", address, "--http", "off", "--data-dir", processes.folder / "data"
    code = WRONG_CLOCK.format(ahead_ms) + MAIN
    server = processes.program(sys.executable, "-c", code, "server", *flags)
    wait_until(lambda: accepts_connections(address))
    feeder = processes.closing(Feeder(address, "m"))
    feeder.add(
        "sglang",
        engine={"kind": "sglang", "eviction": "EVICTION_PRIORITY", "local_rank": 2},
        dp_rank=2,
    )
    feeder.add("vllm", engine={"kind": "vllm"})
    feeder.settle()
    return server


def test_the_clock_outlives_a_server_whose_time_was_wrong_and_a_client_continues_it(processes):
    address = free_address()
    server = start(processes, address, YEAR_MS)
    client = processes.closing(Client(address, timeout_s=30))

    def place(node="sglang"):
        with client.place("m", [1, 2, 3], nodes=[node], lora="sql") as placement:
            return placement

    first = place()
    assert first.headers == {"X-data-parallel-rank": "2"}
    assert first.fields == {"model": "m:sql", "priority": first.fields["priority"]}
    assert place("vllm").fields == {"model": "sql"}
    wait_until(lambda: "m" in client._directory.view.registry.pools)  # the clock is stored
    client.nodes("m")

    server.kill()
    blind = place()
    assert blind.degraded
    assert first.fields["priority"] <= blind.fields["priority"]
    assert blind.fields["priority"] < time.time() * 1000 + YEAR_MS + 1_000

    start(processes, address, 0)
    with Client(address, timeout_s=30) as fresh:
        later = wait_until(lambda: fresh.place("m", [1], nodes=["sglang"]), retry_on=KvatlasError)
    assert later.fields["priority"] > time.time() * 1000 + 0.99 * YEAR_MS
