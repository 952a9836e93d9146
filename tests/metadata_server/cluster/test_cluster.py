"""Three real members on a real etcd. How long each recovery takes is a benchmark's to say."""

import asyncio
import json
import random
import shutil
import subprocess
import threading
from collections import Counter

import grpc
import pytest

from kvatlas import AsyncClient, Client
from kvatlas_core.shards import shard_of
from kvatlas_proto.v1 import admin_pb2, router_pb2
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from kvatlas_proto.v1.router_pb2_grpc import RouterStub
from tests.support.cluster import NAMES, SHARDS, Cluster, ShardedPool, call, own_prompt
from tests.support.engines import fetch
from tests.support.nodes import MODEL, Nodes, cached, prompt
from tests.support.processes import Processes, run_kvatlas, wait_until


class Traffic:
    """Places each node's prompt in turn, and keeps every answer and error."""

    def __init__(self, client):
        self.outcomes = Counter()
        self._client = client
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def _run(self):
        for number in range(50_000):
            name = NAMES[number % len(NAMES)]
            try:
                with self._client.place(MODEL, own_prompt(name)) as placement:
                    outcome = "whole" if placement.node == name else "partial"
                    self.outcomes["degraded" if placement.degraded else outcome] += 1
            except Exception as error:
                self.outcomes[repr(error)] += 1
            if self._stop.wait(0.005):
                return

    def wait_for_whole_answers(self):
        goal = self.outcomes["whole"] + 3 * len(NAMES)
        wait_until(lambda: self.outcomes["whole"] >= goal)

    def __enter__(self):
        self._thread.start()
        self.wait_for_whole_answers()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()


@pytest.fixture
def rig(processes):
    return ShardedPool(processes)


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        yield ShardedPool(processes)
        assert not processes.tracebacks()


def test_cluster_gives_the_overlaps_of_one_server(steady, processes):
    lone = processes.server()
    twin, client = Nodes(processes, lone.address, NAMES), processes.closing(Client(lone.address))
    rng = random.Random(0)
    prompts = [prompt(0, 4)[:64] + prompt(n % 5, 4)[:64] + prompt(n, 8) for n in range(30)]
    for _ in range(150):
        name, tokens, keep = rng.choice(NAMES), rng.choice(prompts), rng.randrange(32)
        medium = rng.choice(["GPU", "GPU", "CPU"])
        for nodes in (steady.nodes, twin):
            nodes.store(name, tokens, medium=medium)
            nodes.evict(name, tokens, keep)
    twin.settle(client)
    steady.wait_until_held()
    expected = [client.overlap(MODEL, tokens) for tokens in prompts]
    assert len({overlap for overlaps in expected for overlap in overlaps.values()}) > 10
    wait_until(lambda: [steady.client.overlap(MODEL, tokens) for tokens in prompts] == expected)


def test_plain_stub_places_and_operators_ask_through_any_member(steady):
    for server in steady.servers:
        for name in NAMES[:4]:
            place = router_pb2.PlaceRequest(model=MODEL, prompt={"tokens": own_prompt(name)})
            placed = call(server, RouterStub, "Place", place)
            assert (placed.target.node, placed.target.cached_tokens) == (name, 1024)
            finish = {"model": MODEL, "booking_id": placed.booking_id, "finish": {}}
            call(server, RouterStub, "Report", router_pb2.ReportRequest(reports=[finish]))
            wait_until(lambda: not any(node.bookings for node in steady.client.nodes(MODEL)))
            assert call(server, AdminStub, "Explain", place).winner == name
        ranking = call(server, AdminStub, "Rank", admin_pb2.RankRequest(model=MODEL))
        holders = {tuple(prefix.holders) for prefix in ranking.prefixes if prefix.tokens == 1024}
        assert holders >= {(name,) for name in NAMES[:4]}


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_places_through_any_member(steady):
    request = {"model": MODEL, "prompt": {"tokens": own_prompt("node-7")}, "lease_ms": 1}
    for address in steady.addresses:
        command = ["grpcurl", "-plaintext", "-d", "@", address, "kvatlas.v1.Router/Place"]
        reply = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
        assert json.loads(reply.stdout)["target"]["node"] == "node-7", reply.stderr
        wait_until(lambda: not any(node.bookings for node in steady.client.nodes(MODEL)))


def test_session_sticks_across_shards(steady):
    def turn(session, seed):
        with steady.client.place(MODEL, prompt(seed), session=f"s{session}") as placement:
            return placement.node

    first = [turn(session, 1000 + session) for session in range(16)]
    assert len({shard_of(node, SHARDS) for node in first}) > 1
    assert [turn(session, 2000 + session) for session in range(16)] == first


async def test_burst_on_one_prefix_spreads_also_across_the_kill_of_the_home(rig):
    async def burst(atlas, count):
        tokens = own_prompt("node-0")
        places = (atlas.place(MODEL, tokens + prompt(n, blocks=4)) for n in range(count))
        return await asyncio.gather(*places)

    async with AsyncClient(rig.addresses, timeout_s=30) as atlas:
        placements = await burst(atlas, 480)
        assert {placement.node for placement in placements} == set(NAMES)
        for placement in placements[240:]:
            placement.finish()
        rig.home.kill()
        placements = placements[:240] + await burst(atlas, 240)
        assert not any(placement.degraded for placement in placements)
        load = Counter(placement.node for placement in placements)
        assert set(load) == set(NAMES)
        assert max(load.values()) <= 0.6 * 480

        for _ in range(200):
            booked = {node.node: node.bookings for node in await atlas.nodes(MODEL)}
            if booked == load:
                break
            (await atlas.place(MODEL, [1])).finish()  # its answer tells of any new term
            await asyncio.sleep(0.05)
        assert booked == load


def test_no_call_raises_while_members_freeze_wake_and_die(rig):
    home = rig.home
    with Traffic(rig.client) as traffic:
        home.freeze()
        traffic.wait_for_whole_answers()
        rig.nodes.evict("node-1", own_prompt("node-1"), keep_blocks=60)
        wait_until(lambda: cached(rig.client, own_prompt("node-1")) == {"node-1": 960})
        home.thaw()
        rig.nodes.store("node-1", own_prompt("node-1"))
        rig.wait_until_held()
        rig.server_at(rig.owners(1)[0]).kill()
        traffic.wait_for_whole_answers()
        wait_until(rig.is_whole)
    assert set(traffic.outcomes) <= {"whole", "partial"}
    wait_until(lambda: not any(node.bookings for node in rig.client.nodes(MODEL)))


def test_rolling_restart_a_new_member_and_resharding_degrade_no_answer(rig):
    with Traffic(rig.client) as traffic:
        for server in rig.servers:
            assert server.stop() == 0
            assert "leaving before" not in server.log
            server.start()
            rig.wait_until_held()
        rig.add_server()
        rig.wait_until_held()
        rig.set_shards(7)
        rig.wait_until_held()
    assert set(traffic.outcomes) <= {"whole", "partial"}


def test_answer_is_partial_when_both_owners_of_a_shard_are_away(rig):
    rig.set_shards(64)
    rig.wait_until_held()
    home = rig.home
    far = [n for n in NAMES if home.address not in rig.owners(shard_of(n, 64))]
    home.kill()  # to lose the copies that it kept from before the resharding
    home.start()
    rig.wait_until_held()
    for server in rig.servers:
        if server is not home:
            server.freeze()
    overlaps = {name: rig.client.overlap(MODEL, own_prompt(name)) for name in NAMES}
    for name, found in overlaps.items():
        assert found[name].cached_tokens == 1024 or (name in far and found.partial)
    wait_until(rig.is_whole)  # once their leases end, the last member takes every shard


def test_invalidation_holds_on_every_member_and_names_one_that_is_frozen(rig):
    frozen = rig.home
    awake = [server for server in rig.servers if server is not frozen]
    frozen.freeze()
    invalidate = admin_pb2.InvalidateRequest(model=MODEL, version="default")
    assert list(call(awake[0], AdminStub, "Invalidate", invalidate).unacknowledged) == [
        frozen.address
    ]
    for server in awake:
        for name in NAMES:
            overlap = router_pb2.OverlapRequest(model=MODEL, prompt={"tokens": own_prompt(name)})
            assert not any(
                n.cached_tokens for n in call(server, RouterStub, "Overlap", overlap).nodes
            )
    frozen.thaw()
    for _ in range(20):
        assert not any(cached(rig.client, own_prompt(name)) for name in NAMES)


def test_server_cut_off_from_etcd_and_most_servers_refuses_to_answer(processes):
    def readiness():
        return fetch(f"http://{server.http}/readyz")[0]

    cluster = Cluster(processes)
    server, *others = cluster.servers
    Nodes(processes, server.address, ["a"])
    cluster.wait_for_homes(MODEL)
    place = router_pb2.PlaceRequest(model=MODEL, prompt={"tokens": prompt(1)})
    for process in (cluster.etcd.process, *others):
        process.freeze()
    wait_until(lambda: readiness() == 503)
    with pytest.raises(grpc.RpcError, match="cut off"):
        call(server, RouterStub, "Place", place)
    with grpc.insecure_channel(server.address) as channel:
        stream = RouterStub(channel).Route(iter([router_pb2.RouteRequest(ping=True)]), timeout=20)
        with pytest.raises(grpc.RpcError, match="cut off"):
            next(stream)
    others[0].thaw()  # two of three are enough, with etcd still away
    wait_until(lambda: readiness() == 200)
    wait_until(lambda: call(server, RouterStub, "Place", place).target.node, retry_on=grpc.RpcError)


def test_without_etcd_answers_go_on_and_changes_fail_clearly(rig):
    rig.etcd.process.kill()
    drain = ("node", "drain", "node-0", "--server", rig.addresses[0])
    failed = run_kvatlas(*drain)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "etcd does not answer" in failed.stderr
    rig.nodes.store("node-2", prompt(99))
    wait_until(lambda: cached(rig.client, prompt(99)) == {"node-2": 128})
    wait_until(rig.is_whole)
    rig.etcd.process.start()
    rig.etcd.wait_until_up()
    assert run_kvatlas(*drain).returncode == 0
    assert rig.client.nodes(MODEL)[0].state == "draining"
