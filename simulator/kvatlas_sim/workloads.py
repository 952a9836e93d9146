"""Generated traffic of five kinds, sized for a fleet that caches a few million tokens."""

from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from math import log
from random import Random

from kvatlas_core.keys import KEY_BYTES
from kvatlas_sim.trace import Row, Trace, build_trace

BLOCK_SIZE = 64
REQUESTS = 10_000
HOT_SHARE = 0.2


def generate(
    name: str, seed: int = 0, requests: int = REQUESTS, hot_share: float = HOT_SHARE
) -> Trace:
    rows = WORKLOADS[name](Random(seed), hot_share)
    return build_trace(BLOCK_SIZE, islice(rows, requests))


def _families(rng: Random, hot_share: float) -> Iterator[Row]:
    """512 preambles of 2k to 8k tokens, one of them hot, each followed by a short question."""
    hot, *others = [new_text(rng, rng.randint(2_000, 8_000)) for _ in range(512)]
    for time_s in poisson_times(rng, per_s=20):
        preamble = hot if rng.random() < hot_share else rng.choice(others)
        yield new_row(
            rng, time_s, preamble + new_text(rng, spread_length(rng, 250)), spread_length(rng, 100)
        )


def _chat(rng: Random, hot_share: float) -> Iterator[Row]:
    """Conversations of 8 turns on average under four system prompts, about a minute a turn."""
    system_prompts = [new_text(rng, tokens) for tokens in (500, 1_000, 1_500, 2_000)]
    for number, time_s in enumerate(poisson_times(rng, per_s=1.25)):
        history = rng.choice(system_prompts)
        while True:
            history += new_text(rng, spread_length(rng, 200, spread=1.2))
            reply_tokens = spread_length(rng, 250)
            yield new_row(rng, time_s, history, reply_tokens)._replace(conversation=number)
            if rng.random() < 1 / 8:
                break
            history += new_text(rng, reply_tokens)
            time_s += 10 + rng.expovariate(1 / 50)


def _documents(rng: Random, hot_share: float) -> Iterator[Row]:
    """Questions on 400 documents of Zipf popularity; 30% of requests scan a one-off document."""
    documents = [new_text(rng, rng.randint(4_000, 28_000)) for _ in range(400)]
    popularity = list(accumulate(rank**-0.8 for rank in range(1, len(documents) + 1)))
    for time_s in poisson_times(rng, per_s=5):
        if rng.random() < 0.3:
            document = new_text(rng, rng.randint(4_000, 28_000))
        else:
            (document,) = rng.choices(documents, cum_weights=popularity)
        yield new_row(
            rng, time_s, document + new_text(rng, spread_length(rng, 80)), spread_length(rng, 100)
        )


def _agents(rng: Random, hot_share: float) -> Iterator[Row]:
    """Coding agents: 25 turns on average, that grow from about 30k tokens, seconds apart."""
    tools = new_text(rng, 12_000)
    for number, time_s in enumerate(poisson_times(rng, per_s=0.04)):
        history = tools + new_text(rng, spread_length(rng, 15_000))
        while len(history) // KEY_BYTES * BLOCK_SIZE < 200_000:
            reply_tokens, think_s = spread_length(rng, 300), rng.lognormvariate(log(8), 1.2)
            time_s += think_s + 5
            row = new_row(rng, time_s, history, reply_tokens)
            yield row._replace(conversation=number, think_s=think_s)
            if rng.random() < 1 / 25:
                break
            history += new_text(rng, reply_tokens + spread_length(rng, 1_200, spread=1.1))


def _questions(rng: Random, hot_share: float) -> Iterator[Row]:
    """A batch: 8 questions on each of 1,000 documents of 4k to 28k tokens, shuffled."""
    documents = [new_text(rng, rng.randint(4_000, 28_000)) for _ in range(1_000)] * 8
    rng.shuffle(documents)
    for time_s, document in zip(poisson_times(rng, per_s=5), documents, strict=False):
        yield new_row(
            rng, time_s, document + new_text(rng, spread_length(rng, 80)), spread_length(rng, 100)
        )


WORKLOADS: dict[str, Callable[[Random, float], Iterator[Row]]] = {
    "families": _families,
    "chat": _chat,
    "documents": _documents,
    "agents": _agents,
    "questions": _questions,
}


def poisson_times(rng: Random, per_s: float) -> Iterator[float]:
    time_s = 0.0
    while True:
        time_s += rng.expovariate(per_s)
        yield time_s


def spread_length(rng: Random, median: int, spread: float = 0.7) -> int:
    return 1 + int(rng.lognormvariate(log(median), spread))


def new_text(rng: Random, tokens: int) -> bytes:
    """The keys of text that no other prompt has."""
    return rng.randbytes(round(tokens / BLOCK_SIZE) * KEY_BYTES)


def new_row(rng: Random, time_s: float, keys: bytes, output_tokens: int) -> Row:
    tokens = len(keys) // KEY_BYTES * BLOCK_SIZE + rng.randrange(1, BLOCK_SIZE)
    return Row(time_s, keys, tokens, output_tokens)
