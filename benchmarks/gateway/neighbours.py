"""One tenant's latency while another sends the worst requests that the limits allow.

The gateway, the server, the agent and both tenants are real processes. The engine is a stand-in
that answers the quiet tenant after a fixed time, and refuses the other's requests once it has read
them, so that only the gateway is contended. The gateway has one core, and the rest share another.
"""

import argparse
import asyncio
import contextlib
import http.client
import json
import multiprocessing
import os
import statistics
import threading
import time

import uvloop
from aiohttp import web
from backports import zstd

from benchmarks.gateway.routing import CHAT, TEXT, running_cleanly
from benchmarks.harness.tables import print_table
from kvatlas.text import Tokenizer
from tests.support.engines import fetch, free_endpoint
from tests.support.processes import free_address, free_port, wait_until
from tests.support.tokenizer_files import write_tokenizer

QUIET, NOISY = "quiet-key-for-the-benchmark", "noisy-key-for-the-benchmark"
CONNECTIONS = 4
LOOKING_AHEAD = """
{%- for message in messages -%}
{%- for later in messages[loop.index:] if later.role == 'tool' %}!{% endfor -%}
<|im_start|>{{ message.content }}<|im_end|>
{%- endfor -%}
"""


def chat(*texts):
    messages = [{"role": "user", "content": text} for text in texts]
    return json.dumps({"model": "m", "messages": messages}).encode()


def worst_requests():
    """By name: the route, the body and its headers."""
    bomb, zstd_header = zstd.compress(bytes(64 << 20)) * 32, {"Content-Encoding": "zstd"}
    ids = json.dumps({"model": "m", "prompt": [123_456] * 1_999_000}, separators=",:").encode()
    key = {"x-api-key": NOISY}
    return {
        "2 GB of zstd, without a key": (CHAT, bomb, zstd_header),
        "2 GB of zstd": (CHAT, bomb, zstd_header | key),
        "20,000 messages, under a template that looks ahead": (CHAT, chat(*"a" * 20_000), key),
        "59,000 messages": (CHAT, chat(*"a" * 59_000), key),
        "16 MiB of text": (CHAT, chat("word " * 3_350_000), key),
        "2,000,000 token ids": (TEXT, ids, key),
    }


def run_engine(port, folder, reply_s):
    tokenizer = Tokenizer(folder)

    async def answer(request):
        if request.content_length > 100_000:
            await request.release()
            return web.json_response({"error": {"message": "too long"}}, status=400)
        if request.path == "/tokenize":
            return web.json_response({"tokens": list(tokenizer.encode(CHAT, await request.json()))})
        if request.path != CHAT:
            raise web.HTTPNotFound
        await asyncio.sleep(reply_s)
        return web.json_response({"choices": []})

    async def healthy(_):
        return web.Response()

    app = web.Application()
    app.add_routes([web.get("/health", healthy), web.post("/{path:.*}", answer)])
    web.run_app(app, host="127.0.0.1", port=port, print=None, loop=uvloop.new_event_loop())


def flood(address, path, content, headers, until):
    def send():
        while time.monotonic() < until:
            connection = http.client.HTTPConnection(address, timeout=until - time.monotonic() + 1)
            with contextlib.closing(connection), contextlib.suppress(OSError):
                connection.request("POST", path, content, headers)
                connection.getresponse().read()
            time.sleep(0.01)

    threads = [threading.Thread(target=send) for _ in range(CONNECTIONS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def quiet_latencies_ms(address, seconds):
    """Of one request at a time, each a new question under a system prompt of 2,000 tokens."""
    latencies, until = [], time.monotonic() + seconds
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        while (began := time.monotonic()) < until:
            content = chat("word " * 2000, str(began))
            connection.request("POST", CHAT, content, {"x-api-key": QUIET})
            response = connection.getresponse()
            assert response.read() and response.status == 200, response.status
            latencies.append((time.monotonic() - began) * 1000)
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    return percentiles[49], percentiles[98]


@contextlib.contextmanager
def in_a_process(target, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def gateway_with_two_tenants(reply_s):
    own_core, *other_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, other_cores)
    with running_cleanly() as processes:
        folder, port = write_tokenizer(processes.folder / "tokenizer", LOOKING_AHEAD), free_port()
        (keys := processes.folder / "keys").write_text(f"quiet {QUIET}\nnoisy {NOISY}\n")
        env, address = {"KVATLAS_KEY_SECRET": "benchmark"}, free_address()
        server = ["--server", processes.server().address]
        agent = ["--engine-url", f"http://127.0.0.1:{port}", "--events", free_endpoint()]
        agent += ["--model", "m", "--data-dir", processes.folder / "agent"]
        flags = ["--listen", address, "--api-keys-file", keys, "--tokenizer", folder]
        with in_a_process(run_engine, port, folder, reply_s):
            processes.kvatlas("agent", *server, *agent, env=env)
            os.sched_setaffinity(0, [own_core])
            processes.kvatlas("gateway", *server, *flags, env=env)
            os.sched_setaffinity(0, other_cores)
            wait_until(lambda: fetch(f"http://{address}/readyz")[0] == 200, 60, OSError)
            yield address


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each kind of request")
    parser.add_argument("--reply-ms", type=float, default=30, help="the engine's time for a reply")
    flags = parser.parse_args()
    with gateway_with_two_tenants(flags.reply_ms / 1000) as address:
        quiet_latencies_ms(address, 1)
        p50, quiet_p99 = quiet_latencies_ms(address, flags.seconds)
        rows = [["Nothing", f"{p50:.0f}", f"{quiet_p99:.0f}", ""]]
        for name, request in worst_requests().items():
            with in_a_process(flood, address, *request, time.monotonic() + flags.seconds + 5):
                quiet_latencies_ms(address, 2)
                p50, p99 = quiet_latencies_ms(address, flags.seconds)
            rows.append([name, f"{p50:.0f}", f"{p99:.0f}", f"{p99 / quiet_p99:.2f}"])
    print_table(["The other tenant sends", "p50, ms", "p99, ms", "p99, to the quiet one"], rows)


if __name__ == "__main__":
    main()
