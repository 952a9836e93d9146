"""Two real vLLM engines, their agents and a server, shared by every test in this folder."""

import json
import os
import tempfile

import pytest
import zmq

import kvatlas
from tests.support.engines import fetch, free_endpoint
from tests.support.processes import Processes, free_port, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Without cached bytecode, a start takes minutes.
}


class RealEngine:
    block_size = 32
    blocks = 80  # Few, so that the tests cause evictions.

    def __init__(self, processes, python, events):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.events, self.replay = events, free_endpoint()
        publisher = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": self.events,
            "replay_endpoint": self.replay,
        }
        flags = f"""
            --model {MODEL} --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager
            --max-model-len 2048 --block-size {self.block_size} --kv-cache-memory-bytes {1 << 29}
            --num-gpu-blocks-override {self.blocks} --enable-prefix-caching
            --enable-prompt-tokens-details --kv-events-config
        """
        command = [python, "-m", "vllm.entrypoints.openai.api_server", *flags.split()]
        self.process = processes.program(*command, json.dumps(publisher), env=ENVIRONMENT)

    def is_up(self):
        assert self.process.popen.poll() is None, self.process.log[-4000:]
        return fetch(f"{self.url}/health")[0] == 200

    def post(self, path, body=b""):
        status, text = fetch(self.url + path, body)
        assert status == 200, text
        return json.loads(text)

    def tokenize(self, messages):
        return self.post("/tokenize", {"messages": messages})["tokens"]

    def last_sequence(self):
        """The number of the last batch published, or None."""
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.rcvtimeo = 0, 20_000
            dealer.connect(self.replay)
            dealer.send_multipart([b"", bytes(8)])
            sequences = iter(lambda: dealer.recv_multipart()[-2], b"\xff" * 8)
            return max(map(int.from_bytes, sequences), default=None)


class RealFleet:
    model = MODEL

    def __init__(self, processes, python, socket_folder):
        # vLLM binds the first of these and connects to the second; the agents must tell.
        endpoints = [f"ipc://{socket_folder}/events", free_endpoint()]
        self.engines = [RealEngine(processes, python, events) for events in endpoints]
        self.server = processes.server()
        # As sidecars do, the agents start long before their engines answer.
        self.agents = [
            processes.kvatlas(
                *("agent", "--server", self.server.address, "--engine-url", engine.url),
                env={"KVATLAS_DATA_DIR": str(processes.folder / f"agent-{number}")},
            )
            for number, engine in enumerate(self.engines)
        ]
        for engine in self.engines:
            wait_until(engine.is_up, timeout=600, retry_on=OSError)
        self.client = kvatlas.Client(self.server.address)
        self.settle()

    def status_of(self, engine):
        return next((s for s in self.client.nodes(MODEL) if s.endpoint == engine.url), None)

    def settle(self):
        """Wait until the server's answers reflect all that the engines have published."""
        published = {engine: engine.last_sequence() for engine in self.engines}

        def reflected(engine):
            status = self.status_of(engine)
            return status and status.state == "ready" and caught_up(status, published[engine])

        def caught_up(status, sequence):
            return sequence is None or sequence <= (status.engine_sequence or 0)

        wait_until(lambda: all(map(reflected, self.engines)), 60, kvatlas.KvatlasError)


@pytest.fixture(scope="session")
def real_fleet(tmp_path_factory):
    """The caches are shared too: for a cold start, use a cache salt of your own."""
    python = os.environ.get("VLLM_PYTHON")
    if not python:
        pytest.fail("run `make test-engine`, or set VLLM_PYTHON to a Python that has vLLM", False)
    # The path of a Unix socket must be short, which pytest's folders are not.
    with (
        tempfile.TemporaryDirectory() as socket_folder,
        Processes(tmp_path_factory.mktemp("real")) as processes,
    ):
        fleet = RealFleet(processes, python, socket_folder)
        try:
            yield fleet
        finally:
            fleet.client.close()
            for engine in fleet.engines:
                engine.process.stop()  # Unlike a kill, this ends the engine's own children.
        assert not processes.tracebacks()
