"""What routers report of a bad node, through a real server."""

import time

import pytest

from benchmarks.harness.feeder import Feeder
from kvatlas import Client, NodeState
from kvatlas_proto.v1.types_pb2 import NODE_STATE_EJECTED
from tests.support.engines import fetch
from tests.support.nodes import MODEL, prompt
from tests.support.processes import run_kvatlas, wait_until
from tests.support.status import status_of


def raise_an_error(placement):
    with pytest.raises(ConnectionError), placement:
        raise ConnectionError


REPORTS = {
    "fail": lambda placement: placement.fail(),
    "fall_back": lambda placement: placement.fall_back(),
    "exception": raise_an_error,
}


@pytest.mark.parametrize("report", ["fail", "fall_back"])
@pytest.mark.parametrize("how", [{"busy": True}, {}], ids=["as busy", "plainly"])
def test_a_node_whose_queue_was_full_takes_work_again_in_a_quiet_pool(processes, report, how):
    server = processes.server()
    feeder = processes.closing(Feeder(server.address, MODEL))
    for name in ("a", "b", "full"):
        feeder.add(name)
    feeder.settle()
    client, seeds = processes.closing(Client(server.address, timeout_s=30)), iter(range(10**6))

    def serve(**options):
        with client.place(MODEL, prompt(next(seeds)), **options) as placement:
            return placement.node

    refused = []
    while len(refused) < 6:
        placement = client.place(MODEL, prompt(next(seeds)), nodes=["a", "full"], fallbacks=1)
        if placement.node == "full":
            refused.append(placement)
        else:
            placement.finish()
    for _ in range(200):
        serve(nodes=["a", "b"])
    for placement in refused:
        getattr(placement, report)(**how)
        placement.finish()
    serve(nodes=["a"])  # Reports are applied before a later query.
    assert how == {} or client.nodes(MODEL)[2].state == NodeState.READY

    for _ in range(100):  # too few placements to earn a probe by their number
        if serve() == "full":
            return
        time.sleep(0.2)
    pytest.fail("it was given no request")


@pytest.mark.parametrize("report", REPORTS)
def test_a_failing_node_is_ejected_shown_avoided_without_a_server_and_restored(processes, report):
    server = processes.server()
    feeder = processes.closing(Feeder(server.address, MODEL))
    for name in ("a", "b", "bad"):
        feeder.add(name)
    feeder.settle()
    client, seeds = processes.closing(Client(server.address, timeout_s=30)), iter(range(10**6))

    def state_after_traffic(failing):
        for _ in range(20):
            with client.place(MODEL, prompt(next(seeds)), fallbacks=1) as placement:
                if placement.node == failing:
                    REPORTS[report](placement)
        return client.nodes(MODEL)[2].state

    wait_until(lambda: state_after_traffic("bad") == NodeState.EJECTED)
    bad = status_of(server).pools[0].nodes[2]
    assert bad.state == NODE_STATE_EJECTED
    shown = run_kvatlas("status", "--server", server.address).stdout
    assert "2 ready, 1 ejected" in shown
    assert "Warning ejected_node" in shown
    assert 'kvatlas_ejections_total{model="m"} 1.0' in fetch(f"http://{server.http}/metrics")[1]
    if report == "fail":
        wait_until(lambda: state_after_traffic(None) == NodeState.READY)
    else:
        server.kill()
        assert {client.place(MODEL, prompt(seed)).node for seed in range(50)} == {"a", "b"}
