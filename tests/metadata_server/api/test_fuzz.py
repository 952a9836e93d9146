"""Random messages and random bytes into every method of a real server."""

import random
import struct

import grpc
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.descriptor_pool import Default
from google.protobuf.message_factory import GetMessageClass

from kvatlas import Client
from kvatlas.transport.protocol import PROTOCOL_HEADER
from kvatlas_server.api.listen import SERVICES
from tests.support.nodes import Nodes, cached, prompt

TEXTS = ["f"] * 12 + ["g", "", "default", "\0\x1b[2J", "é" * 2000]
NUMBERS = [0, 0, 1, 1, 1, 2, 3, 16, 17, 33, 64, 2**31 - 1]
FLOATS = [0.0, 0.5, 1.0, -1.0, 1e30, 1e-30, float("nan"), float("inf")]
EXPECTED = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}


def random_value(field, rng):
    if field.message_type:
        return random_fields(field.message_type, rng)
    if field.name == "wait_ms":  # a pool whose nodes cannot serve uses all of it
        return rng.choice([0, 1, 20])
    if field.type == Field.TYPE_STRING:
        return rng.choice(TEXTS)
    if field.type == Field.TYPE_BYTES:
        return rng.choice([b"", b"torn", *(struct.pack(f"<{n}Q", *range(n)) for n in (1, 2, 4))])
    if field.type in (Field.TYPE_FLOAT, Field.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    if field.type == Field.TYPE_BOOL:
        return rng.random() < 0.6
    wide = field.cpp_type == Field.CPPTYPE_UINT64 and rng.random() < 0.05
    return 2**64 - 1 if wide else rng.choice(NUMBERS[: rng.choice([5, 5, None])])


def random_fields(descriptor, rng):
    chosen = {rng.choice(oneof.fields) for oneof in descriptor.oneofs}
    fields = {}
    for field in descriptor.fields:
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        wanted = field.name in ("model", "node") or rng.random() < 0.6
        if is_map or not (field in chosen if field.containing_oneof else wanted):
            continue
        if field.is_repeated:
            fields[field.name] = [random_value(field, rng) for _ in range(rng.randrange(4))]
        else:
            fields[field.name] = random_value(field, rng)
    return fields


def random_request(method, rng):
    kind = method.input_type
    return GetMessageClass(kind)(**random_fields(kind, rng)).SerializeToString()


def status_of(channel, method, requests):
    path = f"/{method.containing_service.full_name}/{method.name}"
    try:
        if method.client_streaming:
            list(
                channel.stream_stream(path)(iter(requests), timeout=60, metadata=[PROTOCOL_HEADER])
            )
        else:
            channel.unary_unary(path)(requests[0], timeout=60, metadata=[PROTOCOL_HEADER])
    except grpc.RpcError as failure:
        return failure.code().name, failure.details()
    return "OK", ""


def test_no_request_breaks_a_handler_or_another_pool(processes):
    server = processes.server()
    client = processes.closing(Client(server.address, timeout_s=30))
    nodes = Nodes(processes, server.address, ["bystander"])
    nodes.store("bystander", prompt(1))
    nodes.settle(client)
    rng = random.Random(0)
    methods = [m for name in SERVICES for m in Default().FindServiceByName(name).methods]
    succeeded = set()
    with grpc.insecure_channel(server.address) as channel:
        for method in methods * 25:
            count = 60 if method.client_streaming else 1
            requests = [random_request(method, rng) for _ in range(count)]
            if rng.random() < 0.15:
                requests[-1] = rng.randbytes(rng.randrange(1, 40))
            code, details = status_of(channel, method, requests)
            assert code in EXPECTED, (method.full_name, code, details)
            if code == "OK":
                succeeded.add(method.name)
    assert {"Sync", "Route", "Overlap", "Invalidate", "ConfigurePool"} <= succeeded
    assert cached(client, prompt(1)) == {"bystander": 128}
