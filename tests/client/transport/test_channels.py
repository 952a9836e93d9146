from queue import SimpleQueue
from types import SimpleNamespace

import grpc
import pytest

from kvatlas import Credentials
from kvatlas.transport.channels import call_error, open_channel
from kvatlas_proto.v1.router_pb2_grpc import RouterStub


@pytest.mark.slow
def test_a_stream_to_a_frozen_server_ends_with_the_keepalive(processes):
    """That is 15 s. Without the ping timeout, newer gRPC takes more than a minute."""
    server, requests = processes.server(), SimpleQueue()
    with open_channel(server.address, Credentials()) as channel:
        stream = RouterStub(channel).Route(iter(requests.get, None), timeout=45)
        next(stream)
        server.freeze()
        with pytest.raises(grpc.RpcError) as ended:
            next(stream)
        requests.put(None)
    assert ended.value.code() is grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    ("details", "hinted"),
    [
        ("failed to connect to all addresses; last error: UNAVAILABLE: Socket closed", True),
        ("failed to connect to all addresses; last error: UNKNOWN: Connection refused", False),
        ("Socket closed", False),
    ],
)
def test_a_server_that_hangs_up_at_once_may_want_a_certificate(details, hinted):
    failure = SimpleNamespace(code=lambda: grpc.StatusCode.UNAVAILABLE, details=lambda: details)
    assert ("client certificate" in str(call_error("a:1", failure))) == hinted
