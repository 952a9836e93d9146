"""Real vLLM and SGLang engines on the CPU.

    with Vllm(processes, "--served-model-name", "a", "b") as engine:
        engine.wait()

Extra flags come last, so they override ours. `publisher` adds to --kv-events-config.
"""

import contextlib
import json
import os
import subprocess
from functools import cache

import pytest
import zmq

from tests.support.engines import fetch, free_endpoint
from tests.support.processes import accepts_connections, free_port, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SGLang changes its weights only for a caller with such a key.
ADMIN_FLAGS, ADMIN = ("--admin-api-key", "test"), {"Authorization": "Bearer test"}


def python_of(variable):
    if not os.environ.get(variable):
        pytest.fail(f"run `make test-engine`, or set {variable} to that engine's Python", False)
    return os.environ[variable]


@cache
def model_folder():
    download = (
        "import sys, huggingface_hub as hub; "
        "print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    )
    command = [python_of("VLLM_PYTHON"), "-c", download, MODEL, "*.json", "*.txt", "*.safetensors"]
    return subprocess.check_output(command, text=True).strip()


class RealEngine:
    """It starts at once, and `wait` returns when it answers."""

    def __init__(self, processes, *flags, events=None, replay=None, publisher=None, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.events, self.replay = events or free_endpoint(), replay or free_endpoint()
        sockets = {"publisher": "zmq", "endpoint": self.events, "replay_endpoint": self.replay}
        command, own_env = self.launch(sockets | (publisher or {}))
        shared_env = {
            "DO_NOT_TRACK": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Without cached bytecode, a start takes minutes.
        }
        self.process = processes.program(*command, *flags, env=shared_env | own_env | (env or {}))

    def wait(self):
        def is_up():
            assert self.process.popen.poll() is None, self.process.log[-4000:]
            return fetch(f"{self.url}/health")[0] == 200

        wait_until(is_up, timeout=600, retry_on=OSError)
        return self

    def post(self, path, body=b""):
        status, text = fetch(self.url + path, body)
        assert status == 200, text
        return json.loads(text)

    def tokenize(self, messages):
        return self.post("/tokenize", {"messages": messages})["tokens"]

    def prefill(self, tokens, salt=None, **fields):
        """Run a prompt for one token of output, and return its cached tokens."""
        body = {"model": MODEL, "prompt": tokens, "max_tokens": 1, "cache_salt": salt} | fields
        details = self.post("/v1/completions", body)["usage"]["prompt_tokens_details"]
        return details["cached_tokens"] if details else 0  # SGLang leaves out a count of 0.

    def replayed(self, start=0):
        """The frames of each batch that the replay socket has."""
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.rcvtimeo = 0, 20_000
            dealer.connect(self.replay)
            dealer.send_multipart([b"", start.to_bytes(8)])
            batches = []
            while (frames := dealer.recv_multipart()[1:])[-2] != b"\xff" * 8:
                batches.append(frames)
            return batches

    def last_sequence(self):
        """The number of the last batch published, or None."""
        return max((int.from_bytes(frames[-2]) for frames in self.replayed()), default=None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Unlike a kill, this ends the engine's own children. `Processes` kills one that hangs.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.stop()


class Vllm(RealEngine):
    block_size = 32
    blocks = 80  # Few, so that the tests cause evictions.

    def launch(self, publisher):
        flags = f"""
            -m vllm.entrypoints.openai.api_server
            --model {MODEL} --host 127.0.0.1 --port {self.port} --dtype float32 --enforce-eager
            --max-model-len 2048 --block-size {self.block_size} --kv-cache-memory-bytes {1 << 29}
            --num-gpu-blocks-override {self.blocks} --enable-prefix-caching
            --enable-prompt-tokens-details --kv-events-config
        """
        events = json.dumps({"enable_kv_cache_events": True} | publisher)
        return [python_of("VLLM_PYTHON"), *flags.split(), events], {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_LOOPBACK_IP": "127.0.0.1",
            "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }


class Sglang(RealEngine):
    def launch(self, publisher):
        flags = f"""
            -m sglang.launch_server --served-model-name {MODEL}
            --host 127.0.0.1 --port {self.port} --nccl-port {free_port()} --device cpu
            --attention-backend torch_native --sampling-backend pytorch --grammar-backend none
            --dtype float32 --disable-overlap-schedule --skip-server-warmup
            --max-total-tokens 2560 --context-length 1024 --enable-metrics --enable-cache-report
        """
        # Given the hub's name for the model, SGLang keeps asking for files that it lacks.
        given = "--model-path", model_folder(), "--kv-events-config", json.dumps(publisher)
        return [python_of("SGLANG_PYTHON"), *flags.split(), *given], {
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "false",
            "TORCHDYNAMO_DISABLE": "1",
        }


class VllmWithLmcache(Vllm):
    """It offloads to the LMCache server at `port`, in chunks of two blocks."""

    def __init__(self, processes, port, *flags, **options):
        connector = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "lmcache.mp.host": "tcp://127.0.0.1",
                "lmcache.mp.port": port,
            },
        }
        super().__init__(
            processes, "--kv-transfer-config", json.dumps(connector), *flags, **options
        )

    def launch(self, publisher):
        (_, *command), env = super().launch(publisher)
        return [python_of("LMCACHE_PYTHON"), *command], env


class VllmWithNixl(Vllm):
    """Half of a prefill and decode pair. `kv_role` is "kv_producer" or "kv_consumer"."""

    def __init__(self, processes, kv_role, **options):
        connector = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
        env = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            "UCX_TLS": "tcp",
            "UCX_NET_DEVICES": "lo",
        }
        super().__init__(
            processes, "--kv-transfer-config", json.dumps(connector), env=env, **options
        )


def start_lmcache(processes):
    """Returns the server's port. On a CPU its own log of events reaches no engine, so it is off."""
    port = free_port()
    flags = f"""
        -m lmcache.v1.multiprocess.server --host 127.0.0.1 --port {port} --chunk-size 64
        --l1-size-gb 0.25 --no-l1-use-lazy --eviction-policy LRU --disable-metrics
        --supported-transfer-mode auto --kv-event-log-size 0
    """
    env = {"DO_NOT_TRACK": "1", "PYTHONDONTWRITEBYTECODE": ""}
    server = processes.program(python_of("LMCACHE_PYTHON"), *flags.split(), env=env)
    wait_until(lambda: accepts_connections(f"127.0.0.1:{port}") or server.popen.poll(), 300)
    assert server.popen.poll() is None, server.log[-4000:]
    return port
