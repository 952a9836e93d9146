"""A cached turn of a long chat: straight to a timed vLLM, and through gateways that tokenize it.

All take turns on one conversation, so each meets the same cache and the same load on the host.
"""

import contextlib
import json
import time
from random import Random
from statistics import median

from benchmarks.gateway.routing import CHAT, cached, connect, running_cleanly, start_gateway
from benchmarks.harness.tables import print_table
from benchmarks.routers.engines import TimedVllm, text_of
from tests.engine.conftest import RealFleet
from tests.engine.engines import MODEL
from tests.support.tokenizer_files import write_tokenizer

MESSAGES, MESSAGE_TOKENS = 59, 500
WARM_UP_TURNS, TURNS = 5, 20
ENGINES = {"vLLM": (), "vLLM with --enable-scale-out": ("--enable-scale-out",)}


def turn(connection, messages):
    """Milliseconds for the whole reply of one token, and its usage."""
    content = json.dumps({"model": MODEL, "messages": messages, "max_tokens": 1}).encode()
    began = time.perf_counter()
    connection.request("POST", CHAT, content, {"Content-Type": "application/json"})
    reply = connection.getresponse().read()
    return (time.perf_counter() - began) * 1000, json.loads(reply)["usage"]


def compare(urls):
    chance, times = Random(1), {name: [] for name in urls}
    history = [
        {"role": ("user", "assistant")[number % 2], "content": text_of(chance, MESSAGE_TOKENS)}
        for number in range(MESSAGES - 1)
    ]
    with contextlib.ExitStack() as stack:
        connections = {name: stack.enter_context(connect(url)) for name, url in urls.items()}
        for number in range(WARM_UP_TURNS + TURNS):
            for name, connection in connections.items():
                question = {"role": "user", "content": text_of(chance, 30)}
                ms, usage = turn(connection, [*history, question])
                if number >= WARM_UP_TURNS:
                    assert cached(usage) > 0.99 * usage["prompt_tokens"]
                    times[name].append(ms)
    for name, taken in times.items():
        ratio = median(ms / direct for ms, direct in zip(taken, times["direct"], strict=True))
        yield [name, f"{usage['prompt_tokens']:,}", f"{median(taken):.0f} ms", f"{ratio:.2f}"]


def rows(processes, engines):
    other = write_tokenizer(processes.folder / "another tokenizer")
    gateways = {
        "gateway": [],
        "gateway --send-own-ids": ["--send-own-ids"],
        "gateway without the tokenizer": ["--tokenizer", other],
    }
    for title, engine in engines.items():
        fleet = RealFleet(processes, [engine], states=("ready", "incomplete"))
        urls = {name: start_gateway(processes, fleet.server, *f) for name, f in gateways.items()}
        for row in compare({"direct": engine.url} | urls):
            yield [title, *row]


def main():
    with running_cleanly() as processes, contextlib.ExitStack() as stack:
        engines = {n: stack.enter_context(TimedVllm(processes, *f)) for n, f in ENGINES.items()}
        for engine in engines.values():
            engine.wait()
        print_table(["Engine", "Way", "Tokens", "Time", "To direct"], rows(processes, engines))


if __name__ == "__main__":
    main()
