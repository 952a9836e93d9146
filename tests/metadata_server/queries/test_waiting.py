"""Held requests, through real servers. Nothing ends a prefill until a test reports it."""

import asyncio
import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import pytest

from kvatlas import AsyncClient, Client, LimitError, OverloadedError
from kvatlas_proto.v1 import admin_pb2, router_pb2, status_pb2
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from kvatlas_proto.v1.router_pb2_grpc import RouterStub
from kvatlas_proto.v1.status_pb2_grpc import StatusStub
from kvatlas_server.queries import waiting
from tests.core.admission.rig import backlog_that_the_gate_now_stops
from tests.support.cluster import NAMES, ShardedPool, call, own_prompt
from tests.support.engines import fetch
from tests.support.nodes import MODEL, Nodes, prompt
from tests.support.processes import Processes, run_kvatlas, wait_until


def queue_of(server):
    return call(server, StatusStub, "GetStatus", status_pb2.StatusRequest()).pools[0].queue


def wait_for_held(server, count):
    wait_until(lambda: queue_of(server).held == count, retry_on=(IndexError, grpc.RpcError))


def set_fair(server):
    request = admin_pb2.ConfigurePoolRequest(model=MODEL, settings={"admission": "fair"})
    call(server, AdminStub, "ConfigurePool", request)


def block(client, node):
    """Keep a node busy until the placement finishes."""
    return client.place(MODEL, [len(node) + hash(node) % 999] * 1_000_000, nodes=[node])


class Lone:
    def __init__(self, processes):
        self.server = processes.server()
        self.nodes = Nodes(processes, self.server.address, ["a"])
        self.client = processes.closing(Client(self.server.address, timeout_s=30))
        self.nodes.settle(self.client)
        set_fair(self.server)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("waiting")) as processes:
        yield Lone(processes)
        assert not processes.tracebacks()


@pytest.fixture
def lone(shared):
    shared.blocker = block(shared.client, "a")
    yield shared
    shared.blocker.cancel()
    wait_until(lambda: not shared.client.nodes(MODEL)[0].bookings)


def hold_in_turn(threads, server, client, requests):
    """Each runs to its end as soon as it is placed. Returns their futures and that order."""
    order, futures = [], []

    def run(name, options):
        placement = client.place(MODEL, prompt(name, blocks=2_000), wait_s=100, **options)
        order.append(name)
        placement.cancel()
        return placement

    for name, options in requests:
        futures.append(threads.submit(run, name, options))
        wait_for_held(server, len(futures))
    return futures, order


def test_requests_wait_beyond_the_clients_timeout_and_go_by_priority(lone):
    requests = [("a", {}), ("b", {}), ("urgent", {"priority": -1})]
    with ThreadPoolExecutor() as threads, Client(lone.server.address, timeout_s=2) as client:
        futures, order = hold_in_turn(threads, lone.server, client, requests)
        wait_until(lambda: queue_of(lone.server).longest_wait_s > 2.5)
        assert lone.client.place(MODEL, prompt(1)).cancel() is None  # one without a wait goes
        shown = run_kvatlas("status", "--server", lone.server.address).stdout
        metrics = fetch(f"http://{lone.server.http}/metrics")[1]
        lone.blocker.cancel()
        placements = [future.result() for future in futures]
    assert order == ["urgent", "a", "b"]
    assert placements[0].waited_s > 2.5
    assert not any(placement.degraded for placement in placements)
    assert "Queue: 3 waiting" in shown
    assert 'kvatlas_held_requests{model="m"} 3.0' in metrics


def test_a_refusal_says_when_to_ask_again_to_clients_and_to_plain_stubs(lone):
    with pytest.raises(OverloadedError, match="too busy") as refusal:
        lone.client.place(MODEL, prompt(1), wait_s=0.1)
    assert isinstance(refusal.value, LimitError)
    assert 60 < refusal.value.retry_after_s < 101
    with pytest.raises(grpc.RpcError) as failure:
        call(lone.server, RouterStub, "Place", router_pb2.PlaceRequest(model=MODEL, wait_ms=100))
    assert failure.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert 60 < float(dict(failure.value.trailing_metadata())["retry-after-s"]) < 101


async def test_thousands_are_held_on_one_stream_and_leave_when_they_are_cancelled(lone):
    async with AsyncClient(lone.server.address, timeout_s=60) as client:
        tasks = [asyncio.create_task(client.place(MODEL, [1], wait_s=100)) for _ in range(4_500)]
        await asyncio.to_thread(wait_for_held, lone.server, 4_500)
        for task in tasks:
            task.cancel()
        await asyncio.to_thread(wait_for_held, lone.server, 0)


def test_a_caller_that_dies_or_hangs_up_leaves_the_queue(lone, processes):
    code = f"import kvatlas; kvatlas.Client({lone.server.address!r}).place('m', [1], wait_s=100)"
    caller = processes.program(sys.executable, "-c", code)
    with grpc.insecure_channel(lone.server.address) as channel:
        unary = RouterStub(channel).Place.future(
            router_pb2.PlaceRequest(model=MODEL, wait_ms=99_000)
        )
        wait_for_held(lone.server, 2)
        caller.kill()
        unary.cancel()
        wait_for_held(lone.server, 0)


def test_settings_are_checked_stored_and_shown(lone):
    flags = "--server", lone.server.address, "--model", MODEL
    assert "no weight" in run_kvatlas("pool", "set", *flags, "--weight", "speed=1").stderr
    with pytest.raises(grpc.RpcError, match="it may be auto, off, fair"):
        request = admin_pb2.ConfigurePoolRequest(model=MODEL, settings={"admission": "quick"})
        call(lone.server, AdminStub, "ConfigurePool", request)
    run_kvatlas("pool", "set", *flags, "--weight", "sharing=0")
    shown = json.loads(run_kvatlas("pool", "show", *flags, "--json").stdout)
    assert (shown["admission"], shown["weights"]["sharing"]) == ("fair", 0)
    with lone.client.place(MODEL, prompt(1), costs=True) as placement:
        assert placement.cost.sharing_ms == 0 < placement.cost.queue_ms


def test_without_a_server_held_requests_go_when_their_turn_would_have_come(processes):
    lone = Lone(processes)
    blocker = lone.client.place(MODEL, prompt(1, blocks=10_000))

    def run(seed):
        placement = lone.client.place(MODEL, prompt(seed, blocks=2_000), wait_s=5 + seed)
        return placement.degraded, placement.waited_s

    with ThreadPoolExecutor() as threads:
        futures = [threads.submit(run, seed) for seed in (2, 4)]
        wait_for_held(lone.server, 2)
        lone.server.kill()
        (first, first_s), (second, second_s) = (future.result() for future in futures)
    assert first
    assert second
    assert 6.9 < first_s < second_s
    blocker.cancel()


def test_a_sharded_pool_holds_through_any_server_and_keeps_the_order_when_its_home_dies(processes):
    pool = ShardedPool(processes)
    set_fair(pool.home)
    home, _, other = pool.by_preference
    blockers = [block(pool.client, name) for name in NAMES]
    place = {"model": MODEL, "wait_ms": 100_000, "priority": 1, "nodes": NAMES[:1]}
    with ThreadPoolExecutor() as threads:
        requests = [(name, {"nodes": NAMES[:1]}) for name in "abcd"]
        futures, order = hold_in_turn(threads, other, pool.client, requests)
        request = router_pb2.PlaceRequest(prompt={"tokens": own_prompt(NAMES[0])}, **place)
        relayed = threads.submit(call, other, RouterStub, "Place", request)
        wait_for_held(other, 5)
        home.kill()
        wait_for_held(other, 5)
        for blocker in blockers:
            blocker.cancel()
        assert not any(future.result().degraded for future in futures)
        assert order == list("abcd")
        assert relayed.result().target.cached_tokens == 1_024


@pytest.mark.parametrize("sharded", [False, True])
async def test_a_backlog_moves_behind_the_gate_without_waiting_for_ticks(monkeypatch, sharded):
    rig = backlog_that_the_gate_now_stops(200)
    monkeypatch.setattr(waiting, "_TICK_S", 3_600)
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: rig.now))
    monkeypatch.setattr(waiting, "has_remote_keys", lambda pool, servers: sharded)
    rooms, pool = (
        waiting.QueueWaiters(servers=Mock(), homes=Mock()),
        Mock(queue=rig.queue, closed_with=None),
    )
    callers = [rooms.enter(pool, held) for held in rig.queue.waiting.values()]
    await asyncio.to_thread(
        wait_until, lambda: all(h.throttled for h in [*rig.queue.waiting.values()])
    )
    assert len(rig.queue.waiting) == 200
    for caller in callers:
        caller.cancel()


@pytest.fixture
def no_collections():
    """Walking what earlier tests left would pause this process for longer than any timeout."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collections")
async def test_a_burst_that_takes_the_server_longer_than_the_timeout_is_queued_whole(processes):
    lone, count = Lone(processes), 12_000
    blocker = block(lone.client, "a")
    async with AsyncClient(lone.server.address) as atlas:
        (await atlas.place(MODEL, [1])).finish()

        async def place(number):
            return await atlas.place(MODEL, [number] * 100, wait_s=600)

        placing = [asyncio.create_task(place(number)) for number in range(count)]

        def all_arrived():
            return queue_of(lone.server).held + sum(task.done() for task in placing) >= count

        await asyncio.to_thread(wait_until, all_arrived, 100)
        assert sum(task.done() for task in placing) == 0
        for task in placing:
            task.cancel()
        await asyncio.wait(placing)
    blocker.finish()
