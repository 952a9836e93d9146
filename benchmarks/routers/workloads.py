"""Traffic for four timed engines, as traces that the simulator can replay too."""

from collections.abc import Callable
from itertools import accumulate, count, islice
from math import log
from random import Random
from typing import NamedTuple

from benchmarks.routers.engines import CONTEXT_TOKENS
from kvatlas_core.keys import KEY_BYTES
from kvatlas_sim.trace import build_trace
from kvatlas_sim.workloads import BLOCK_SIZE, new_row, new_text, poisson_times, spread_length


def _tokens(keys):
    return len(keys) // KEY_BYTES * BLOCK_SIZE


def _agents(rng):
    """Conversations grow to 24k tokens, with a few seconds of tool calls between turns."""
    tools = new_text(rng, 2_000)
    for number in count():
        history = tools + new_text(rng, rng.randint(2_000, 12_000))
        limit = rng.randint(16_000, 24_000)
        if number < 72:  # the first of each client is under way already, as in a steady state
            history += new_text(rng, rng.uniform(0, limit - 1_000 - _tokens(history)))
        while _tokens(history) < limit:
            reply_tokens, think_s = spread_length(rng, 50), rng.lognormvariate(log(2), 0.8)
            row = new_row(rng, number + len(history) / CONTEXT_TOKENS, history, reply_tokens)
            yield row._replace(conversation=number, think_s=think_s)
            history += new_text(rng, reply_tokens + spread_length(rng, 450))


def _documents(rng):
    """Eight questions a second on 150 documents, some far more popular than others."""
    documents = [new_text(rng, rng.randint(2_000, 10_000)) for _ in range(150)]
    popularity = list(accumulate(rank**-0.8 for rank in range(1, len(documents) + 1)))
    for time_s in poisson_times(rng, per_s=8):
        (document,) = rng.choices(documents, cum_weights=popularity)
        yield new_row(rng, time_s, document + new_text(rng, 64), spread_length(rng, 30))


def _chat(rng):
    """Short conversations under four system prompts, well below what the engines can do."""
    system_prompts = [new_text(rng, tokens) for tokens in (500, 1_000, 1_500, 2_000)]
    for number, time_s in enumerate(poisson_times(rng, per_s=2)):
        history = rng.choice(system_prompts)
        for _ in range(rng.randint(1, 7)):
            history += new_text(rng, spread_length(rng, 300))
            yield new_row(rng, time_s, history, spread_length(rng, 60))._replace(
                conversation=number
            )
            time_s += 5 + rng.expovariate(1 / 5)


def _decodes(rng):
    """Short prompts and long replies, from more callers than the engines have slots for."""
    system_prompt = new_text(rng, 500)
    for number in count():
        yield new_row(rng, number, system_prompt + new_text(rng, 300), rng.randint(100, 400))


def _batch(rng):
    """Eight questions on each of 400 documents, shuffled."""
    documents = [new_text(rng, rng.randint(2_000, 8_000)) for _ in range(400)] * 8
    rng.shuffle(documents)
    for number, document in enumerate(documents):
        yield new_row(rng, number, document + new_text(rng, 64), spread_length(rng, 10))


def unique_prompts(prompt_tokens, output_tokens, per_s):
    """Requests that share nothing, and arrive at a steady rate whatever the engines do."""

    def rows(rng):
        for time_s in poisson_times(rng, per_s=per_s):
            prompt = new_text(rng, prompt_tokens * rng.uniform(0.7, 1.3))
            yield new_row(rng, time_s, prompt, round(output_tokens * rng.uniform(0.7, 1.3)))

    return rows


class Workload(NamedTuple):
    rows: Callable
    clients: int = 0  # in a closed loop; 0 keeps the rows' own times
    warm_up_s: float = 40
    window_s: float = 50

    def trace(self, seed, requests=4_000):
        return build_trace(BLOCK_SIZE, islice(self.rows(Random(seed)), requests))


WORKLOADS = {
    "few-agents": Workload(_agents, 36),  # about what the caches hold
    "agents": Workload(_agents, 72),
    "documents": Workload(_documents, 0, 20, 25),
    "chat": Workload(_chat, 0, 15, 25),
    "decodes": Workload(_decodes, 192, 15, 25),
    "batch": Workload(_batch, 256, 20, 25),
}
