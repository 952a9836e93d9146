"""Real vLLM engines whose GPU step is timed, and the text that they are sent."""

import contextlib
import dataclasses
import json
import re
import shutil
from functools import cache, lru_cache
from pathlib import Path
from random import Random

from benchmarks.gateway.routing import running_cleanly, start_gateway
from kvatlas_core.keys import KEY_BYTES
from kvatlas_sim.scheduler import Hardware
from kvatlas_sim.workloads import BLOCK_SIZE
from tests.engine.conftest import RealFleet
from tests.engine.engines import MODEL, Vllm, model_folder
from tests.support.engines import fetch
from tests.support.processes import wait_until

# Slower than a real GPU, so that two cores can drive four engines. The simulator gets the same.
HARDWARE = Hardware(
    cache_tokens=131_072,
    prefill_tokens_per_s=10_000,
    step_s=0.03,
    context_s_per_token=1.5e-7,
    chunk_tokens=2_048,
    max_running=32,
)
CONTEXT_TOKENS = 32_768
ENGINES = 4


class TimedVllm(Vllm):
    def __init__(self, processes, *more_flags):
        flags = f"""
            --model {_tiny_model(processes.folder / "model")} --served-model-name {MODEL}
            --load-format dummy --worker-cls timed_worker.TimedWorker --no-async-scheduling
            --max-model-len {CONTEXT_TOKENS} --max-num-batched-tokens {HARDWARE.chunk_tokens}
            --max-num-seqs {HARDWARE.max_running} --kv-cache-memory-bytes {1 << 27}
            --num-gpu-blocks-override {HARDWARE.cache_tokens // self.block_size}
            --disable-uvicorn-access-log
        """
        env = {
            "PYTHONPATH": str(Path(__file__).parent),
            "TIMED_HARDWARE": json.dumps(dataclasses.asdict(HARDWARE)),
        }
        super().__init__(processes, *flags.split(), *more_flags, env=env)

    def last_sequence(self):
        """Not asked for: a replay of a full buffer may never end, and each run starts empty."""
        return

    def empty(self):
        """An engine refuses until its requests have ended, and tells of it with the next one."""

        def reset():
            assert fetch(f"{self.url}/reset_prefix_cache", b"")[0] == 200
            busy = r"^vllm:num_requests_(?:running|waiting)\{.*\} [1-9]"
            return not re.search(busy, fetch(f"{self.url}/metrics")[1], re.MULTILINE)

        wait_until(reset, 120)
        reset()
        self.prefill([1, 2, 3])


@contextlib.contextmanager
def timed_engines(count=ENGINES):
    with running_cleanly() as processes, contextlib.ExitStack() as stack:
        engines = [stack.enter_context(TimedVllm(processes)) for _ in range(count)]
        yield [engine.wait() for engine in engines]


@contextlib.contextmanager
def our_router(engines):
    """The URL of a new gateway before these engines, with their caches emptied, and its fleet."""
    with running_cleanly() as processes:
        for engine in engines:
            engine.empty()
        fleet = RealFleet(processes, engines, states=("ready", "incomplete"))
        for engine in engines:
            engine.empty()  # now that its agent listens
        yield answering(start_gateway(processes, fleet.server)), fleet


def answering(url):
    greeting = {"model": MODEL, "prompt": "Hello", "max_tokens": 1}
    wait_until(lambda: fetch(f"{url}/v1/completions", greeting)[0] == 200, 120, OSError)
    return url


@cache
def _tiny_model(folder):
    """The tokenizer is real. The weights are never used, so they are as few as can be."""
    shutil.copytree(model_folder(), folder, ignore=lambda *_: ["model.safetensors"])
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config |= {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 1 << 17}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def prompt_of(job):
    """A text of the job's length, in which equal blocks have equal words."""
    keys = job.keys
    blocks = [_words(keys[at : at + KEY_BYTES]) for at in range(0, len(keys), KEY_BYTES)]
    return "".join(blocks) + text_of(Random(f"{job.time_s} {job.tokens}"), job.tokens % BLOCK_SIZE)


def text_of(chance, tokens):
    return "".join(chance.choices(_vocabulary(), k=tokens))


@lru_cache(100_000)
def _words(key):
    return text_of(Random(key), BLOCK_SIZE)


@cache
def _vocabulary():
    """Words that are one token each."""
    tokens = json.loads((Path(model_folder()) / "tokenizer.json").read_text())["model"]["vocab"]
    return [f" {token[1:]}" for token in list(tokens)[:8_000] if re.fullmatch("Ġ[a-z]{3,6}", token)]
