import asyncio
import subprocess
import sys
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.harness.feeder import Feeder
from kvatlas import (
    AsyncClient,
    Client,
    InvalidRequestError,
    KvatlasError,
    NoEligibleNodeError,
    NotFoundError,
    SetupError,
    UnavailableError,
)
from tests.support.nodes import MODEL, Nodes, cached, prompt
from tests.support.processes import Processes, free_address, wait_until

NAMES = ["a", "b", "c", "d"]


def warm_fleet(processes):
    """Node number n holds prompt(n)."""
    server = processes.server()
    client = processes.closing(Client(server.address, timeout_s=30))
    nodes = Nodes(processes, server.address, NAMES)
    for number, name in enumerate(NAMES):
        nodes.store(name, prompt(number, blocks=64))
    nodes.settle(client)
    return server, client


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("fleet")) as processes:
        yield warm_fleet(processes)
        assert not processes.tracebacks()


@pytest.fixture
def address(fleet):
    return fleet[0].address


@pytest.fixture
def client(fleet):
    yield fleet[1]
    wait_for_bookings(fleet[1], {})


def wait_for_bookings(client, expected):
    wait_until(lambda: {n.node: n.bookings for n in client.nodes(MODEL) if n.bookings} == expected)


def python(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout


@pytest.mark.parametrize("convert", [list, lambda tokens: array("i", tokens), np.array])
def test_request_goes_to_the_node_that_holds_it(client, convert):
    with client.place(MODEL, convert(prompt(2, blocks=64))) as placement:
        assert (placement.node, placement.cached_tokens) == ("c", 1024)
        assert not placement.degraded
        wait_for_bookings(client, {"c": 1})
        placement.first_token(cached_tokens=np.int64(1024))


def test_threads_share_a_client_and_each_gets_its_own_answer(client):
    def holder(number):
        return cached(client, prompt(number % 4, blocks=64)[: 17 + number])

    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(holder, range(800)))
    assert answers == [{NAMES[n % 4]: (16 + n) // 16 * 16} for n in range(800)]


async def test_async_client_is_the_twin(address, client):
    async with AsyncClient(address, timeout_s=30) as atlas:
        async with atlas.place(MODEL, prompt(1, blocks=64)) as placement:
            assert (placement.node, placement.cached_tokens) == ("b", 1024)
        placements = await asyncio.gather(*(atlas.place(MODEL, prompt(n)) for n in range(200)))
        assert sum(node.bookings for node in await atlas.nodes(MODEL)) == 200
        for placement in placements:
            placement.finish()
        assert (await atlas.overlap(MODEL, prompt(3, blocks=64)))["d"].gpu_tokens == 1024
        with pytest.raises(NotFoundError, match="'typo'"):
            await atlas.place("typo", [1])


def test_falling_back_moves_the_booking(client):
    with client.place(MODEL, prompt(0, blocks=64), fallbacks=1) as placement:
        second = placement.fallbacks[0].node
        assert placement.fall_back()
        assert placement.node == second != "a"
        wait_for_bookings(client, {second: 1})
        assert not placement.fall_back()


def test_closing_delivers_the_last_reports(address, client):
    with Client(address, timeout_s=30) as brief, brief.place(MODEL, prompt(0)):
        pass
    wait_for_bookings(client, {})
    with pytest.raises(SetupError, match="closed"):
        brief.place(MODEL, prompt(0))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"tokens": [3, -1]}, InvalidRequestError, "token 1 is -1"),
        ({"model": 7}, InvalidRequestError, "model must be a string"),
        ({"session": 7}, InvalidRequestError, "session must be a string"),
        ({"nodes": []}, InvalidRequestError, "at least one node"),
        ({"lease_s": 0}, InvalidRequestError, "lease_s is 0"),
        ({"media": ["a"]}, InvalidRequestError, "media must be pairs"),
        ({"media": [(0, 5)]}, InvalidRequestError, "media must be pairs"),
        ({"fallbacks": -1}, InvalidRequestError, "fallbacks is -1"),
        ({"sesion": "s"}, TypeError, "sesion"),
        ({"model": "typo"}, NotFoundError, "known models: 'm'"),
        ({"version": "v9"}, NoEligibleNodeError, "4 at version 'default'"),
    ],
)
def test_bad_call_gets_a_typed_error_and_the_next_one_works(client, arguments, error, cause):
    with pytest.raises(error, match=cause):
        client.place(**{"model": MODEL, "tokens": [1]} | arguments)
    assert cached(client, prompt(0, blocks=64)) == {"a": 1024}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"servers": 7400}, "HOST:PORT"),
        ({"servers": [("host", 7400)]}, "HOST:PORT"),
        ({"servers": "http://host:7400"}, "HOST:PORT"),
        ({"timeout_s": None}, "timeout_s must be"),
        ({"credentials": "a token"}, "credentials cannot be of type str"),
    ],
)
def test_bad_setting_is_refused_at_once(arguments, cause):
    with pytest.raises(SetupError, match=cause):
        Client(**arguments)


def test_client_pointed_at_the_http_port_costs_the_server_one_log_line(fleet):
    server, _ = fleet
    with Client(server.http) as lost:
        for _ in range(3):
            with pytest.raises(UnavailableError):
                lost.overlap(MODEL, [1])
    wait_until(lambda: "not plain HTTP" in server.log)
    assert (server.log.count("not plain HTTP"), server.log.count("Traceback")) == (1, 0)


def test_unreachable_server_is_named():
    address = free_address()
    with Client(address) as client:
        for call in (client.place, client.overlap, lambda *_: client.nodes()):
            with pytest.raises(UnavailableError, match=f"{address}.*refused"):
                call(MODEL, [1])


def test_a_node_that_a_server_has_named_can_be_used_without_it_at_once(processes):
    server = processes.server()
    client = processes.closing(Client(server.address, timeout_s=30))
    assert client.nodes(MODEL) == []
    feeder = processes.closing(Feeder(server.address, MODEL))
    feeder.add("a")
    wait_until(lambda: client.place(MODEL, prompt(0)), retry_on=KvatlasError)
    assert list(client.watch_nodes().pools[MODEL].nodes) == ["a"]


def test_client_fails_open_and_comes_back_with_its_bookings(processes):
    server, client = warm_fleet(processes)
    running = client.place(MODEL, prompt(0, blocks=64))
    server.kill()

    def blind(seed, **options):
        with client.place(MODEL, prompt(seed), **options) as placement:
            assert placement.degraded
            return placement.node

    chosen = [blind(seed) for seed in range(60)]
    assert chosen == [blind(seed) for seed in range(60)]
    assert set(chosen) == set(NAMES)
    assert len({blind(seed, session="one") for seed in range(10)}) == 1
    burst = [client.place(MODEL, prompt(0)) for _ in range(40)]
    assert max(Counter(placement.node for placement in burst).values()) <= 14
    for placement in burst:
        placement.finish()

    server.start()

    def recovered():
        with client.place(MODEL, prompt(3, blocks=64)) as placement:
            return placement.cached_tokens == 1024

    wait_until(recovered)
    wait_for_bookings(client, {running.node: 1})


def test_frozen_server_costs_one_deadline_and_keeps_no_booking(processes):
    server, observer = warm_fleet(processes)
    client = processes.closing(Client(server.address, timeout_s=0.5))
    client.nodes(MODEL)
    wait_until(lambda: client.invalidation_mark(MODEL))
    server.freeze()
    for seed in range(500):  # minutes, if each waited for its deadline
        with client.place(MODEL, prompt(seed)) as placement:
            assert placement.degraded
    wait_until(lambda: client.invalidation_mark(MODEL) is None)
    server.thaw()
    wait_until(lambda: client.invalidation_mark(MODEL))
    wait_for_bookings(observer, {})


FORK = """
import os, sys
from kvatlas import Client, SetupError
client = Client(sys.argv[1], timeout_s=30)
if sys.argv[2] == "used":
    client.overlap("m", [1])
if os.fork() == 0:
    try:
        print(len(client.overlap("m", [1])), flush=True)
    except SetupError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(len(client.overlap("m", [1])))
"""


def test_client_works_after_a_fork_or_says_why_not(address):
    assert python(FORK, address, "unused") == "4\n4\n"
    child, parent = python(FORK, address, "used").splitlines()
    assert ("before this process forked" in child, parent) == (True, "4")


def test_import_loads_nothing_of_the_other_programs():
    loaded = set(python("import sys, kvatlas; print(*sys.modules)").split())
    assert "grpc" in loaded
    assert not loaded & {"aiohttp", "zmq", "rocksdict", "numpy", "opentelemetry", "typer"}
