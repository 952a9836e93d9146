"""What diagnosing misses adds to the gateway's CPU for an agent's turn of 12,000 tokens.

One gateway has the digests of a prompt's parts taken out. The other is as installed, and is asked
for Anthropic's diagnostics too. They take turns before one simulated engine.
"""

import argparse
import contextlib
import json
import random
import statistics
import sys

from benchmarks.gateway.routing import (
    connect,
    post,
    running_cleanly,
    start_engine,
    start_gateway,
    words,
)
from benchmarks.harness.meters import cpu_s
from benchmarks.harness.tables import print_table
from tests.support.engines import fetch
from tests.support.processes import free_address, wait_until

MESSAGES = "/v1/messages"
TURNS = 60
WITHOUT_DIGESTS = """
import runpy
from kvatlas_routing.pipeline import Pipeline
assert Pipeline._examine
Pipeline._examine = lambda pipeline, request: (None, [])
runpy.run_module("kvatlas_cli", run_name="__main__")
"""


def turn(count, stream):
    """A system text of 2,000 tokens, 20 tools of 100, and 8,000 tokens in `count` messages."""
    chance = random.Random(count)
    tools = [
        {"name": f"t{n}", "description": words(chance, 100), "input_schema": {}} for n in range(20)
    ]
    messages = [
        {
            "role": ("user", "assistant")[n % 2],
            "content": [{"type": "text", "text": words(chance, 8_000 // count)}],
        }
        for n in range(count)
    ]
    body = {"model": "sim", "max_tokens": 8, "stream": stream, "system": words(chance, 2_000)}
    return body | {"tools": tools, "messages": messages}


def spell(sides):
    """Milliseconds of CPU for a turn, of each (URL, gateway, body). They alternate."""
    with contextlib.ExitStack() as stack:
        calls = [(stack.enter_context(connect(url)), json.dumps(b).encode()) for url, _, b in sides]
        before = [cpu_s(gateway) for _, gateway, _ in sides]
        for number in range(TURNS):
            for connection, content in calls[:: 1 if number % 2 else -1]:
                post(connection, MESSAGES, content)
    after = [cpu_s(gateway) for _, gateway, _ in sides]
    return [(end - start) / TURNS * 1000 for start, end in zip(before, after, strict=True)]


def row(bare, whole, count, stream, rounds):
    body = turn(count, stream)
    asking = body | {"diagnostics": {"previous_message_id": None}}
    asking["diagnostics"]["previous_message_id"] = json.loads(
        fetch(whole[0] + MESSAGES, asking | {"stream": False})[1]
    )["id"]
    spells = [spell([(*bare, body), (*whole, asking)]) for _ in range(rounds + 1)][1:]
    ratios = [with_it / without for without, with_it in spells]
    times = (f"{statistics.median(each):.2f} ms" for each in zip(*spells, strict=True))
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    return [count, "streamed" if stream else "whole", *times, spread]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with running_cleanly() as processes:
        start_engine(processes, server := processes.server())
        whole = start_gateway(processes, server), processes.latest
        flags = "gateway", "--server", server.address, "--listen", (address := free_address())
        bare = f"http://{address}", processes.program(sys.executable, "-c", WITHOUT_DIGESTS, *flags)
        for url, _ in (bare, whole):
            wait_until(lambda url=url: fetch(url + MESSAGES, turn(1, False))[0] == 200, 60, OSError)
        shapes = [(count, stream) for count in (11, 81) for stream in (False, True)]
        heading = ["Messages", "Reply", "Without", "With diagnosis", "Ratio (range)"]
        print_table(heading, (row(bare, whole, *shape, rounds) for shape in shapes))


if __name__ == "__main__":
    main()
