"""The time that routers add to a chat: ours with and without a tokenizer, vllm-router and smg.

The two engines are simulated and generate at once, but tokenize for real and serve vLLM's render
routes. They use the `tokenizers` in --engine-packages, so that it can be the one that vLLM has.
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import sysconfig
import time
from pathlib import Path

import zmq
from zmq.devices import ThreadProxy

import kvatlas
from benchmarks.gateway.routing import CHAT, cached, connect, running_cleanly, start_gateway
from tests.support.engines import fetch, free_endpoint
from tests.support.processes import free_port, wait_until
from tests.support.tokenizer_files import write_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Messages in the first turn, characters in each, chats for each router, and later turns of each.
SIZES = [(1, 600, 10, 3), (13, 3400, 4, 4), (113, 3400, 2, 3)]
STRAIGHT, PEER = "straight", "vllm-router, kv_aware"


def start_engine(processes, server, packages):
    port = free_port()
    url, events = f"http://127.0.0.1:{port}", f"ipc://{processes.folder}/{port}"
    flags = f"""
        --port {port} --events {events} --tokenizer {MODEL} --render-routes
        --max-model-len 200000 --blocks 100000
    """
    module = "benchmarks.gateway.timed_engine"
    processes.program(sys.executable, "-m", module, *flags.split(), env={"PYTHONPATH": packages})
    flags = ["--server", server.address, "--data-dir", processes.folder / f"agent-{port}"]
    processes.kvatlas("agent", "--engine-url", url, *flags)
    return url, over_tcp(events)


def over_tcp(events):
    """vllm-router connects only to TCP, which an engine would bind on every interface."""
    proxy, endpoint = ThreadProxy(zmq.XSUB, zmq.XPUB), free_endpoint()
    proxy.connect_in(events)
    proxy.bind_out(endpoint)
    proxy.start()
    return endpoint


def start_peer(processes, command, engines):
    port = free_port()
    flags = f"""
        --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}
        --log-level error --worker-urls
    """
    processes.program(*command, *flags.split(), *engines)
    return f"http://127.0.0.1:{port}"


def start_routers(processes, peers, packages):
    server = processes.server()
    engines = dict(start_engine(processes, server, packages) for _ in range(2))
    with kvatlas.Client(server.address) as client:
        wait_until(lambda: len(client.nodes("sim")) == 2, 60, kvatlas.KvatlasError)
    kv_aware = ["--policy", "kv_aware", "--kv-event-model", "sim", "--kv-event-block-size", "16"]
    for url, events in engines.items():
        kv_aware += ["--kv-event-source", f"{url}={events}"]
    cache_aware = ["launch", "--policy", "cache_aware", "--disable-tokenizer-autoload"]
    other = write_tokenizer(processes.folder / "another tokenizer")
    return list(engines), {
        STRAIGHT: next(iter(engines)),
        PEER: start_peer(processes, [peers / "vllm-router", *kv_aware], engines),
        "smg, cache_aware": start_peer(processes, [peers / "smg", *cache_aware], engines),
        "kvatlas": start_gateway(processes, server),
        "kvatlas, asking the engine": start_gateway(processes, server, "--tokenizer", other),
    }


class Chats:
    """Of lines from Python's own library, in an order that nothing has seen."""

    def __init__(self):
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._lines = [line for f in files for line in f.read_text().splitlines() if line.strip()]
        self._chance = random.Random(1)

    def message(self, role, characters):
        text = ""
        while len(text) < characters:
            text += self._chance.choice(self._lines) + "\n"
        return {"role": role, "content": text}

    def opening(self, messages, characters):
        return [self.message(("user", "assistant")[n % 2], characters) for n in range(messages)]

    def turn(self):
        return [self.message("assistant", 600), self.message("user", 600)]


def outside_the_engine_ms(connection, engines, messages):
    content = json.dumps({"model": "sim", "messages": messages, "max_tokens": 1}).encode()
    start = time.perf_counter()
    connection.request("POST", CHAT, content, {"Content-Type": "application/json"})
    response = connection.getresponse()
    body = response.read()
    elapsed_s = time.perf_counter() - start
    assert response.status == 200, body
    taken_s = sum(float(fetch(f"{url}/taken")[1]) for url in engines)
    time.sleep(min(taken_s, 0.15))  # a user's pause, in which the engine's events are read
    return (elapsed_s - taken_s) * 1000, json.loads(body)["usage"]


def measure(connections, engines, chats, size):
    """Routers take turns chat by chat, so that all meet the same load on the host."""
    messages, characters, count, turns = size
    firsts, laters, hits = ({name: [] for name in connections} for _ in range(3))
    for _ in range(count):
        for name, connection in connections.items():
            chat = chats.opening(messages, characters)
            first_ms, first = outside_the_engine_ms(connection, engines, chat)
            firsts[name].append(first_ms)
            for _ in range(turns):
                chat += chats.turn()
                later_ms, usage = outside_the_engine_ms(connection, engines, chat)
                laters[name].append(later_ms)
                hits[name].append(cached(usage) > 0.9 * first["prompt_tokens"])

    def added(times, name):
        return statistics.median(times[name]) - statistics.median(times[STRAIGHT])

    for name in list(connections)[1:]:
        print(
            f"| {first['prompt_tokens']:,} | {name} | {added(firsts, name):.1f} ms "
            f"| {added(laters, name):.1f} ms | {added(laters, name) / added(laters, PEER):.2f}x "
            f"| {statistics.mean(hits[name]):.0%} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder with vllm-router and smg")
    parser.add_argument("--engine-packages", default="", help="for the engines' PYTHONPATH")
    arguments, chats = parser.parse_args(), Chats()
    with running_cleanly() as processes, contextlib.ExitStack() as opened:
        engines, routers = start_routers(processes, arguments.peers, arguments.engine_packages)
        for url in routers.values():  # also shows each shape of request once
            for messages in (chats.opening(1, 100), chats.opening(3, 100)):
                body = {"model": "sim", "messages": messages, "max_tokens": 1}
                wait_until(
                    lambda url=url, body=body: fetch(url + CHAT, body)[0] == 200, 60, OSError
                )
        for url in engines:
            fetch(f"{url}/taken")
        connections = {name: opened.enter_context(connect(url)) for name, url in routers.items()}
        print("| Tokens | Router | First turn | Later turn | Against vllm-router | Warm |")
        for size in SIZES:
            measure(connections, engines, chats, size)


if __name__ == "__main__":
    main()
