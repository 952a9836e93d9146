"""The node list that servers push."""

import time

import pytest

from benchmarks.harness.feeder import Feeder
from kvatlas import Client, UnavailableError
from kvatlas.node_list import NodeList
from kvatlas_proto.v1.router_pb2 import NodeListUpdate
from tests.support.cluster import Cluster
from tests.support.nodes import MODEL, Nodes
from tests.support.processes import run_kvatlas, wait_until


def states(node_list):
    pools = node_list.pools.values()
    return {name: node.status.state for pool in pools for name, node in pool.nodes.items()}


def test_each_change_arrives_unasked_and_leaves_the_other_nodes_alone(processes):
    server = processes.server()
    feeder = processes.closing(Feeder(server.address, MODEL))
    feeder.add("a")
    node_list = processes.closing(Client(server.address)).watch_nodes()
    wait_until(lambda: states(node_list) == {"a": "ready"})
    first = node_list.pools[MODEL].nodes["a"]
    feeder.add("b")
    wait_until(lambda: states(node_list) == {"a": "ready", "b": "ready"})
    assert run_kvatlas("node", "drain", "b", "--server", server.address).returncode == 0
    wait_until(lambda: states(node_list) == {"a": "ready", "b": "draining"})
    feeder.drop("b")
    wait_until(lambda: states(node_list) == {"a": "ready"})
    assert node_list.pools[MODEL].nodes["a"] is first


def test_a_pools_last_node_is_not_remembered_once_it_is_removed(processes):
    server = processes.server()
    Nodes(processes, server.address, ["a"])
    client = processes.closing(Client(server.address))
    wait_until(lambda: states(client.watch_nodes()))
    assert run_kvatlas("node", "remove", "a", "--server", server.address).returncode == 0
    wait_until(lambda: not client.watch_nodes().pools)
    server.kill()
    with pytest.raises(UnavailableError):
        client.place(MODEL, range(100))


def test_every_server_of_a_cluster_pushes_a_pool_that_it_does_not_hold(processes):
    cluster = Cluster(processes, members=3)
    Nodes(processes, ",".join(cluster.addresses), ["a", "b"])
    client = processes.closing(Client(cluster.addresses))
    node_list = client.watch_nodes()

    def listed_by_each():
        return [sorted(copy.get(MODEL, ())) for copy in node_list._copies.values()]

    wait_until(lambda: listed_by_each() == [["a", "b"]] * 3, 60)
    cluster.order_for(MODEL)[0].kill()
    address = cluster.order_for(MODEL)[-1].address
    wait_until(lambda: run_kvatlas("node", "drain", "a", "--server", address).returncode == 0, 60)
    wait_until(lambda: states(node_list)["a"] == "draining")


def test_a_missing_pool_is_kept_while_agents_are_expected_and_then_for_a_minute(monkeypatch):
    node_list, now = NodeList(), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    node = {"model": "m", "node": "a", "state": "NODE_STATE_READY"}
    node_list.hear("server", NodeListUpdate(changed=[node]), first=True)
    node_list.hear("server", NodeListUpdate(provisional=True), first=True)
    now[0] = 1000
    assert "m" in node_list.pools and not node_list.is_current("m")
    node_list.hear("server", NodeListUpdate(), first=False)
    now[0] += 59
    assert "m" in node_list.pools
    now[0] += 2
    assert "m" not in node_list.pools
