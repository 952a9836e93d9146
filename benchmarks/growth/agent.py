"""What one agent costs a host of 8 busy engines."""

import random
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.harness.meters import cpu_s, resident_bytes
from benchmarks.harness.processes import running
from kvatlas import Client
from tests.node_agent import captures
from tests.support.processes import wait_until
from tests.support.publisher import Publisher, payload, removed, stored

MODEL = "agent"
ENGINES = 8
NODE_BLOCKS = 30_000
STEPS_PER_S = 50
STEP_BLOCKS = 25  # 20,000 tokens a second
WARM_UP_S = 5
MEASURED_S = 20


class _Engine(BaseHTTPRequestHandler):
    """Serves pages recorded from vLLM."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        self.server.scrapes += self.path == "/metrics"
        page = self.server.pages.get(self.path)
        self.send_response(404 if page is None else 200)
        self.send_header("Content-Length", len(page or b""))
        self.end_headers()
        self.wfile.write(page or b"")

    def log_message(self, *_):
        pass


def _start_http(stack):
    http = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Engine))
    http.handle_error = lambda *_: None  # the agent is killed with its connections open
    http.scrapes = 0
    http.pages = {
        "/health": b"",
        "/metrics": captures.read("vllm-0.32.0-metrics.txt"),
        "/v1/models": captures.read("vllm-0.32.0-models.json"),
    }
    threading.Thread(target=http.serve_forever, daemon=True).start()
    stack.callback(http.shutdown)
    return http


def _batches(sizes):
    """Each stores a new prompt and, as vLLM does, has an event for each block that it evicts."""
    rng, held = random.Random(0), deque()
    for blocks in sizes:
        hashes = [rng.getrandbits(64) for _ in range(blocks)]
        held.extend(reversed(hashes))
        evictions = [removed([held.popleft()]) for _ in range(len(held) - NODE_BLOCKS)]
        yield payload(*evictions, stored(hashes, rng.choices(range(128_000), k=blocks * 16)))


def measure_agent(stack, _):
    publishers = [stack.enter_context(Publisher()) for _ in range(ENGINES)]
    https = [_start_http(stack) for _ in publishers]
    engines = []
    for publisher, http in zip(publishers, https, strict=True):
        engines += ["--engine-url", f"http://127.0.0.1:{http.server_port}", *publisher.flags]
    processes = stack.enter_context(running())
    address = processes.server().address
    flags = ["--server", address, "--model", MODEL, "--data-dir", processes.folder / "agent"]
    agent = processes.kvatlas("agent", *flags, *engines)
    client = stack.enter_context(Client(address))
    for publisher in publishers:
        publisher.wait_for_subscriber()

    def play(batches):
        """The engines step out of phase."""
        due = time.monotonic()
        for batch in batches:
            for publisher in publishers:
                due += 1 / (STEPS_PER_S * ENGINES)
                time.sleep(max(due - time.monotonic(), 0))
                publisher.send_payload(batch)

    def caught_up():
        held = [(node.blocks, node.engine_sequence) for node in client.nodes(MODEL)]
        return held == [(NODE_BLOCKS, publishers[0].sequence)] * ENGINES

    sizes = [1000] * (NODE_BLOCKS // 1000) + [STEP_BLOCKS] * STEPS_PER_S * (WARM_UP_S + MEASURED_S)
    batches = list(_batches(sizes))
    play(batches[: -STEPS_PER_S * MEASURED_S])
    scrapes = sum(http.scrapes for http in https)
    before, started = cpu_s(agent), time.monotonic()
    play(batches[-STEPS_PER_S * MEASURED_S :])
    share = (cpu_s(agent) - before) / (time.monotonic() - started)
    assert sum(http.scrapes for http in https) - scrapes >= ENGINES * (MEASURED_S - 1)
    wait_until(caught_up)
    yield "CPU of an agent for 8 busy engines", f"{share:.1%}"
    yield "Its peak memory", f"{resident_bytes(agent, peak=True) / 1e6:.0f} MB"
