"""A lone server's registry moves to a real etcd."""

import contextlib

import pytest

from kvatlas import Client, KvatlasError, SetupError, UnavailableError
from kvatlas_proto.v1 import admin_pb2
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from kvatlas_server import config
from kvatlas_server.registry.etcd import EtcdRegistry
from kvatlas_server.registry.migration import move_to_etcd, refuse_if_moved
from kvatlas_server.registry.rocksdb import LocalRegistry
from kvatlas_server.registry.views import Views
from tests.released.stores import STORES, noted, registry_of, unpack
from tests.support.cluster import Etcd, call
from tests.support.nodes import MODEL, Nodes, prompt
from tests.support.processes import free_address, run_kvatlas, wait_until


@pytest.fixture
def etcd(processes):
    return Etcd(processes)


def drain(node):
    return lambda registry: registry.pools["m"].drained_nodes.append(node)


def clock(reading):
    return lambda registry: setattr(registry.pools["m"], "retention_clock", reading)


async def change_alone(folder, *changes):
    with contextlib.closing(LocalRegistry(folder)) as store:
        for change in changes:
            await store.update(change)
        return store.registry


class Member:
    def __init__(self, etcd, prefix="/kvatlas"):
        self._views = Views()
        self.store = EtcdRegistry(config.Etcd(urls=[etcd.url], prefix=prefix), self._views)

    async def read(self):
        await self.store.refresh()
        return self._views.current.registry


def test_drain_moves_once_under_a_running_agent_and_client(processes, etcd):
    def states():
        return {node.node: node.state == "draining" for node in client.nodes(MODEL)}

    def restart():
        server.kill()
        server.start()
        wait_until(lambda: len(states()) == 2, retry_on=KvatlasError)
        wait_until(lambda: client.overlap(MODEL, prompt(1)), retry_on=KvatlasError)  # its stream

    server = processes.server()
    client = processes.closing(Client(server.address, timeout_s=30))
    Nodes(processes, server.address, ["a", "b"]).settle(client)
    call(server, AdminStub, "DrainNode", admin_pb2.NodeRequest(node="a"))
    alone = list(server.command)
    server.command += ["--etcd", etcd.url]
    restart()
    assert states() == {"a": True, "b": False}
    with client.place(MODEL, prompt(1)) as placement:
        assert (placement.node, placement.degraded) == ("b", False)

    call(server, AdminStub, "UndrainNode", admin_pb2.NodeRequest(node="a"))
    restart()
    assert states() == {"a": False, "b": False}

    server.kill()
    refusal = run_kvatlas(*alone[alone.index("server") :])
    assert refusal.returncode == 1
    assert "handed over to etcd" in refusal.stderr


@pytest.mark.parametrize("saved", sorted(STORES.iterdir()), ids=lambda folder: folder.name)
def test_released_registry_reaches_a_server_that_started_first(processes, etcd, saved):
    first = processes.server("--etcd", etcd.url)
    folder = unpack(saved / "server.tar.xz", processes.folder / "lone")
    mover = processes.server("--etcd", etcd.url, "--data-dir", folder)
    before = noted(saved / "server.json.xz")
    assert before.items() <= registry_of(mover).items()
    wait_until(lambda: registry_of(first) == registry_of(mover))
    assert not first.data_dir.exists()


async def test_clocks_that_a_new_cluster_has_stored_are_no_conflict(etcd, tmp_path):
    def forget(registry):
        registry.forgotten_versions = b"filter"
        registry.pools["m"].versions_forgotten_at = 1

    lone = await change_alone(tmp_path, forget, clock(900))
    running = Member(etcd)
    for reading in range(1, 6):
        await running.store.update(clock(reading))
    await move_to_etcd(tmp_path, Member(etcd).store.replace)
    moved = await running.read()
    assert (moved.id, moved.pools, moved.forgotten_versions) == (lone.id, lone.pools, b"filter")


async def test_lone_server_without_decisions_joins_any_cluster(etcd, tmp_path):
    await change_alone(tmp_path, clock(900))
    before = await Member(etcd).store.update(drain("a"))
    await move_to_etcd(tmp_path, Member(etcd).store.replace)
    after = await Member(etcd).read()
    assert (after.id, after.pools["m"].drained_nodes) == (before.id, ["a"])
    assert after.pools["m"].retention_clock == 900


async def test_conflict_is_refused_loses_nothing_and_has_a_way_out(etcd, tmp_path):
    folder = tmp_path / "lone"
    lone = await change_alone(folder, drain("a"))
    theirs = await Member(etcd).store.update(drain("b"))
    ports = "--listen", free_address(), "--http", "off"
    refusal = run_kvatlas("server", *ports, "--data-dir", folder, "--etcd", etcd.url)
    assert refusal.returncode == 1
    assert "--etcd-prefix" in refusal.stderr
    assert await Member(etcd).read() == theirs
    refuse_if_moved(folder)
    await move_to_etcd(folder, Member(etcd, "/new").store.replace)
    assert (await Member(etcd, "/new").read()).pools == lone.pools


@pytest.mark.parametrize("stored", [False, True])
async def test_interrupted_move_finishes_and_undoes_no_later_change(etcd, tmp_path, stored):
    async def interrupted(choose):
        await member.store.replace(choose) if stored else choose(None)
        raise UnavailableError("the server dies here")

    member = Member(etcd)
    await change_alone(tmp_path, drain("a"))
    with pytest.raises(UnavailableError):
        await move_to_etcd(tmp_path, interrupted)
    with pytest.raises(SetupError, match="--etcd"):
        refuse_if_moved(tmp_path)
    if stored:
        await member.store.update(lambda registry: registry.pools["m"].ClearField("drained_nodes"))
    await move_to_etcd(tmp_path, member.store.replace)
    assert (await member.read()).pools["m"].drained_nodes == ([] if stored else ["a"])
