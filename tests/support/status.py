"""Asking a real server for its status."""

import grpc

from kvatlas_proto.v1.status_pb2 import StatusRequest
from kvatlas_proto.v1.status_pb2_grpc import StatusStub


def status_of(server):
    with grpc.insecure_channel(server.address) as channel:
        return StatusStub(channel).GetStatus(StatusRequest(), timeout=30)
