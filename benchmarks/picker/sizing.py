"""Cores for 100 requests a second of 100k tokens in and 1k out, behind a real Envoy.

The engines are simulated, but name a real tokenizer, which the picker finds and uses.
"""

import json
import time

from benchmarks.gateway.routing import CHAT, connect, post
from benchmarks.gateway.text import MODEL, Chats
from benchmarks.harness.meters import cpu_s
from benchmarks.harness.processes import running
from benchmarks.harness.tables import print_table
from tests.gateway.ext_proc.rig import Envoy, Picker
from tests.support.engines import Fleet

MESSAGES, CHARACTERS, OUTPUT_TOKENS = 121, 3_400, 1_000
REQUESTS = 12
ENGINE = {"tokenizer": MODEL, "max_model_len": 200_000, "blocks": 30_000}
# Slow enough that each chunk travels alone, as those of a real engine do.
PACE = {"decode_s_per_token": 0.001}


def send(connection, messages):
    """Returns the prompt's tokens."""
    body = {"model": "sim", "messages": messages, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    _, events, _ = post(connection, CHAT, json.dumps(body).encode())
    usage = json.loads(events.split(b"data: ")[-2])["usage"]
    assert usage["completion_tokens"] == OUTPUT_TOKENS
    return usage["prompt_tokens"]


def measure(connection, chats, metered):
    """The mean prompt, and each program's CPU for a request, less what it takes while idle."""

    def used():
        return [time.monotonic(), *(cpu_s(*processes) for processes in metered)]

    first = used()
    time.sleep(3)
    second = used()
    tokens = sum(send(connection, chat) for chat in chats)
    idle_s, *idle = (b - a for a, b in zip(first, second, strict=True))
    busy_s, *busy = (b - a for a, b in zip(second, used(), strict=True))
    each = [(b - i * busy_s / idle_s) / len(chats) for b, i in zip(busy, idle, strict=True)]
    return tokens / len(chats), each


def rows(processes, fleet):
    chats, picker = Chats(), Picker(processes, fleet).wait()
    for mode in ("bypass", "duplex"):
        envoy = Envoy(processes, fleet, [picker], mode).wait()
        metered = [picker.process], [fleet.server], fleet.agents, [envoy.process]
        with connect(envoy.url) as connection:
            for _ in range(3):
                send(connection, history := chats.opening(MESSAGES, CHARACTERS))
            new = [chats.opening(MESSAGES, CHARACTERS) for _ in range(REQUESTS)]
            later = [history + chats.turn() for _ in range(REQUESTS)]
            for name, sent in (("later turns", later), ("all new", new)):
                tokens, each_s = measure(connection, sent, metered)
                yield [mode, name, f"{tokens:,.0f}", *(f"{100 * s:.2f}" for s in each_s)]
        envoy.process.kill()
    assert "the tokenizer and the engine differ" not in picker.process.log


def main():
    with running() as processes, Fleet(processes, 2, **ENGINE, **PACE) as fleet:
        heading = ["Responses", "Prompts", "Tokens", "Picker", "Server", "Agents", "Envoy"]
        print_table(heading, rows(processes, fleet))


if __name__ == "__main__":
    main()
