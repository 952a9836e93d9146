from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvatlas import Client
from kvatlas_proto.v1.router_pb2 import RouteRequest
from tests.support.nodes import MODEL, Nodes, prompt
from tests.support.processes import free_address


@pytest.mark.parametrize("code", [grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL])
def test_query_whose_stream_is_reset_goes_to_the_next_server(processes, code):
    server, resetting = processes.server(), free_address()
    Nodes(processes, server.address, ["a"]).settle(processes.closing(Client(server.address)))

    def reset(requests, context):
        """As a proxy does when the server behind it dies."""
        for request in requests:
            if request.queries:
                context.abort(code, "Stream removed")
            yield b""

    route = grpc.stream_stream_rpc_method_handler(reset, RouteRequest.FromString)
    handlers = [grpc.method_handlers_generic_handler("kvatlas.v1.Router", {"Route": route})]
    proxy = grpc.server(ThreadPoolExecutor(4), handlers)
    proxy.add_insecure_port(resetting)
    proxy.start()
    try:
        with Client([resetting, server.address], timeout_s=30) as client:
            assert client.place(MODEL, prompt(1)).node == "a"
    finally:
        proxy.stop(0)
