"""Dynamo's standalone indexer and selector, and the fastest Python client that we could write."""

import contextlib
import itertools
import selectors
import socket
import time
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_digest

from benchmarks.harness.processes import scratch_folder
from benchmarks.versus.confine import is_confined
from benchmarks.versus.engines import start_engines
from benchmarks.versus.http import Connection, request
from benchmarks.versus.workload import BLOCK, MODEL, NODES
from kvatlas_core.keys import TOKEN_BYTES, pack_tokens
from tests.support.processes import Process, accepts_connections, free_port, wait_until

_HASH_SEED = 1337


class Threads(NamedTuple):
    index: int
    io: int | None  # Tokio's workers; by default one a core

    def __str__(self):
        return f"--threads {self.index}" + (f", {self.io} I/O thread" if self.io else "")


SETTINGS = (Threads(1, 1), Threads(1, None), Threads(4, None))  # the last is its default


class _Service:
    def __init__(self, stack, python, threads, module):
        assert is_confined()
        folder = scratch_folder(stack)
        self.name = str(threads)
        self.engines = start_engines(stack)
        self._port = port = free_port()
        env = {"DYN_LOG": "error"} | (
            {"TOKIO_WORKER_THREADS": str(threads.io)} if threads.io else {}
        )
        command = [python, "-m", module, "--port", port, "--threads", threads.index]
        self.server = server = Process(command, folder / "log", env)
        stack.callback(server.kill)
        wait_until(lambda: accepts_connections(f"127.0.0.1:{port}") or server.popen.poll())
        if server.popen.poll():
            raise SystemExit(f"Error: {python} cannot run {module}:\n{server.log}")
        self._post = stack.enter_context(contextlib.closing(Connection(port))).post
        for node, engine in enumerate(self.engines):
            self._register(node, engine.events, {"model_name": MODEL, "block_size": BLOCK})
        for engine in self.engines:
            engine.wait_for_subscriber()

    def _time(self, path, fields_of, tokens):
        started = time.perf_counter()
        self._post(path, fields_of(tokens))
        return time.perf_counter() - started


class Indexer(_Service):
    def __init__(self, stack, python, threads):
        super().__init__(stack, python, threads, "dynamo.indexer")

    def _register(self, node, events, fields):
        self._post("/register", fields | {"instance_id": node, "endpoint": events})

    def overlap(self, tokens):
        scores = self._post("/query", _by_tokens(tokens))["scores"]
        return [scores.get(str(node), {}).get("0", 0) // BLOCK for node in range(NODES)]

    def time_tokens(self, tokens):
        return self._time("/query", _by_tokens, tokens)

    def time_hashes(self, tokens):
        return self._time("/query_by_hash", _by_block_hashes, tokens)


class Selector(_Service):
    def __init__(self, stack, python, threads):
        super().__init__(stack, python, threads, "dynamo.select_service")
        self._ids = itertools.count()

    def _register(self, node, events, fields):
        worker = {"worker_id": node, "endpoint": f"http://{node}", "kv_events_endpoint": events}
        self._post("/workers", fields | worker)

    def overlap(self, tokens):
        """None unless both ways to ask agree, which checks this client's hashing too."""
        by_tokens, by_hashes = (
            {row["worker_id"]: row["device_blocks"] for row in reply["workers"]}
            for fields_of in (_by_tokens, _by_hashes)
            for reply in [self._post("/overlap_scores", fields_of(tokens))]
        )
        return [by_tokens.get(n, 0) for n in range(NODES)] if by_tokens == by_hashes else None

    def time_tokens(self, tokens):
        return self._time("/select", _by_tokens, tokens)

    def time_hashes(self, tokens):
        return self._time("/select", _by_hashes, tokens)

    def time_ready_hashes(self, tokens):
        """As if hashing were free."""
        return self._time("/select", dict, _by_hashes(tokens))

    def route(self, prompts, in_flight, count, booking=True):
        """Like `atlas.route`. Reports are pipelined with the next request, as kvatlas's are."""
        bodies = [msgspec.json.encode(_by_hashes(prompt)) for prompt in prompts]
        numbers = iter(range(count))

        def writes():
            reports = []
            for number in numbers:
                body, name = bodies[number % len(bodies)], next(self._ids)
                if not booking:
                    yield [request("POST", "/select", body)]
                    continue
                body = b'{"selection_id":"%d",%b' % (name, body[1:])
                yield [*reports, request("POST", "/select_and_reserve", body)]
                reports = [
                    request("POST", f"/reservations/{name}/prefill_complete", b"{}"),
                    request("DELETE", f"/reservations/{name}"),
                ]
            yield reports

        _converse({Connection(self._port): writes() for _ in range(in_flight)})


def _converse(scripts):
    """Each connection sends its next requests once all of its last have been answered."""
    owed = {}

    def advance(connection):
        if requests := next(scripts[connection], None):
            owed[connection] = len(requests)
            connection.socket.sendall(b"".join(requests))
        else:
            selector.unregister(connection.socket)
            connection.close()

    with selectors.DefaultSelector() as selector:
        for connection in scripts:
            selector.register(connection.socket, selectors.EVENT_READ, connection)
            advance(connection)
        while selector.get_map():
            for key, _ in selector.select():
                owed[key.data] -= len(key.data.receive())
                # Dynamo holds a pipelined response until the one before it is acknowledged.
                key.data.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                if not owed[key.data]:
                    advance(key.data)


def _by_tokens(tokens):
    return {"model_name": MODEL, "token_ids": tokens}


def _by_block_hashes(tokens):
    return {"model_name": MODEL, "block_hashes": _signed(_digests(tokens))}


def _by_hashes(tokens):
    blocks, seed = _digests(tokens), _HASH_SEED
    last = blocks[0]
    chained = [last] + [last := xxh3_64_digest((b + last)[::-1], seed) for b in blocks[1:]]
    return {
        "model_name": MODEL,
        "isl_tokens": len(tokens),
        "block_hashes": _signed(blocks),
        "sequence_hashes": _signed(chained),
    }


def _digests(tokens):
    """Dynamo's own hashes, with kvatlas's compiled packing lent to it. They are big-endian."""
    packed, size, seed = pack_tokens(tokens), BLOCK * TOKEN_BYTES, _HASH_SEED
    starts = range(0, len(packed) - size + 1, size)
    return [xxh3_64_digest(packed[at : at + size], seed) for at in starts]


def _signed(digests):
    return np.frombuffer(b"".join(digests), ">i8").tolist()
