"""Programs of different releases refuse each other, and routers go on meanwhile."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from benchmarks.harness.feeder import Feeder
from kvatlas import Client, UnavailableError
from kvatlas_proto.v1.peer_pb2 import NamesRequest
from kvatlas_proto.v1.peer_pb2_grpc import PeerStub
from kvatlas_proto.v1.uplink_pb2_grpc import UplinkStub
from tests.support.nodes import MODEL, Nodes, prompt
from tests.support.processes import free_address, wait_until


@pytest.mark.parametrize(("told", "age"), [(None, "a newer"), ("3", "an older")])
def test_an_agent_or_server_of_another_release_is_refused_while_routers_go_on(processes, told, age):
    server = processes.server()
    client = processes.closing(Client(server.address, timeout_s=30))
    with Feeder(server.address, MODEL) as feeder:
        feeder.add("a")
        wait_until(lambda: MODEL in client.watch_nodes().pools)
        server.stop()
    server.start()
    metadata = [("kvatlas-protocol", told)] if told else []
    with grpc.insecure_channel(server.address) as channel:
        with pytest.raises(grpc.RpcError, match=f"runs {age} kvatlas"):
            next(UplinkStub(channel).Sync(iter([]), metadata=metadata))
        with pytest.raises(grpc.RpcError, match="upgrade them together"):
            PeerStub(channel).Names(NamesRequest(), metadata=metadata)
    assert "runs another kvatlas" in server.log
    wait_until(lambda: not client.watch_nodes().why_unheard())
    placement = client.place(MODEL, prompt(1))
    assert (placement.node, placement.degraded) == ("a", True)


def test_a_server_of_an_older_release_is_named(processes):
    class AnswersAnything(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.stream_stream_rpc_method_handler(lambda requests, _: iter([b""]))

    server, address = grpc.server(ThreadPoolExecutor(4), [AnswersAnything()]), free_address()
    server.add_insecure_port(address)
    server.start()
    try:
        with (
            Client(address, timeout_s=30) as client,
            pytest.raises(UnavailableError, match="older"),
        ):
            client.place(MODEL, prompt(1))
        Nodes(processes, address, ["a"])
        wait_until(lambda: "runs an older kvatlas" in processes.latest.log)
    finally:
        server.stop(0)
