"""Marked prefixes on timed vLLM: whether one survives, and what marking everything does to hits."""

import argparse
import asyncio
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import median

import uvloop

from benchmarks.harness.tables import print_table
from benchmarks.routers.engines import HARDWARE, our_router, text_of, timed_engines
from benchmarks.routers.traffic import measure
from benchmarks.routers.workloads import WORKLOADS
from tests.engine.engines import MODEL
from tests.support.engines import fetch

PREFIX_TOKENS, FILLER_TOKENS, TURNOVERS = 8_000, 3_000, 3
MARK = {"cache_control": {"type": "ephemeral"}}


def ask(url, system, marker, chance):
    """The tokens that were cached."""
    request = {
        "model": MODEL,
        "max_tokens": 1,
        "system": [{"type": "text", "text": system} | marker],
    }
    request["messages"] = [{"role": "user", "content": text_of(chance, 40)}]
    status, reply = fetch(f"{url}/v1/messages", request)[:2]
    assert status == 200, reply
    return json.loads(reply)["usage"].get("cache_read_input_tokens") or 0


def renewals(url):
    counts = re.findall(
        r'^kvatlas_gateway_renewals_total.*"sent"} (\S+)', fetch(f"{url}/metrics")[1], re.M
    )
    return int(sum(map(float, counts)))


def survival(engine, seed):
    """A renewal is counted as a whole step of its own, though it usually shares one."""
    chance = Random(seed)
    prefixes = [(text_of(chance, PREFIX_TOKENS), marker) for marker in (MARK, {})]
    count = -(-TURNOVERS * HARDWARE.cache_tokens // FILLER_TOKENS)
    fillers = [text_of(chance, FILLER_TOKENS) for _ in range(count)]
    with our_router([engine]) as (url, _), ThreadPoolExecutor(4) as callers:
        for prefix, marker in prefixes:
            ask(url, prefix, marker, chance)
        list(callers.map(lambda filler: ask(url, filler, {}, chance), fillers))
        sent, found = renewals(url), [ask(url, prefix, {}, chance) for prefix, _ in prefixes]
    assert sent, "no renewal was counted"
    renewal_s = HARDWARE.step_s + HARDWARE.context_s_per_token * PREFIX_TOKENS
    prefill_s = count * FILLER_TOKENS / HARDWARE.prefill_tokens_per_s
    return [seed, *found, sent, f"{sent * renewal_s / prefill_s:.2%}"]


async def hits_and_renewals(url, workload, seed, window_s, marks):
    """The window's hit rate, and the renewals before the window and in it."""

    async def during_warm_up():
        await asyncio.sleep(workload.warm_up_s)
        return await asyncio.to_thread(renewals, url)

    times = workload.warm_up_s, window_s
    measuring = measure(url, workload.trace(seed), workload.clients, 1.0, *times, marks=marks)
    figures, before = await asyncio.gather(measuring, during_warm_up())
    assert not figures.failures, figures
    return figures.hit_rate, before, renewals(url) - before


def marking_everything(engines, name, flags):
    runs = {False: [], True: []}
    for seed, marks in itertools.product(flags.seeds, runs):
        with our_router(engines) as (url, _):
            measuring = hits_and_renewals(url, WORKLOADS[name], seed, flags.window_s, marks)
            runs[marks].append(uvloop.run(measuring))
    rates = ([rate for rate, *_ in each] for each in runs.values())
    cells = [f"{median(each):.1%} ({', '.join(f'{rate:.1%}' for rate in each)})" for each in rates]
    _, *sent = zip(*runs[True], strict=True)
    return [name, *cells, *(", ".join(map(str, each)) for each in sent)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="*", choices=WORKLOADS, default=["documents", "few-agents"]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--window-s", type=float, default=30)
    flags = parser.parse_args()
    with timed_engines() as engines:
        heading = ["Seed", "Marked: tokens left", "Unmarked", "Renewals", "Of the engine's time"]
        print_table(heading, (survival(engines[0], seed) for seed in flags.seeds))
        heading = [
            "Traffic",
            "Hits: nothing marked",
            "Everything marked",
            "Renewals in the warm-up",
            "After it",
        ]
        print_table(heading, (marking_everything(engines, name, flags) for name in flags.workloads))


if __name__ == "__main__":
    main()
