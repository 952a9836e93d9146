"""How streams share the server's loop."""

import asyncio
import itertools
import random
from collections import Counter
from types import SimpleNamespace

import grpc

from benchmarks.harness.feeder import Feeder
from kvatlas_proto.v1 import router_pb2 as pb
from kvatlas_proto.v1.router_pb2_grpc import RouterStub
from kvatlas_server.api import streams


async def test_many_streams_of_bulk_work_take_one_turn_in_each_pass_of_the_loop(monkeypatch):
    monkeypatch.setattr(streams, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    turns, passes, done = streams.TimeSlicer(), 0, []

    async def work(stream):
        for _ in range(3):
            async with turns:
                done.append((passes, stream))

    working = asyncio.gather(*map(work, range(8)))
    while not working.done():
        passes += 1
        await asyncio.sleep(0)
    assert max(Counter(at for at, _ in done).values()) == 1
    assert [stream for _, stream in done] == [*range(8)] * 3


async def test_stream_that_is_cancelled_in_its_turn_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(streams, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    turns = streams.TimeSlicer()

    async def work():
        async with turns:
            return "done"

    first, second = asyncio.create_task(work()), asyncio.create_task(work())
    await asyncio.sleep(0)
    first.cancel()
    assert await asyncio.wait_for(second, 20) == "done"
    assert first.cancelled()


def test_batch_that_takes_several_turns_is_answered_in_one_response(processes):
    server = processes.server()
    keys = random.Random(0).randbytes(8 * 10_000)
    place = {"model": "m", "prompt": {"keys": keys, "length": 160_000}}
    request = pb.RouteRequest(queries=[{"id": number, "place": place} for number in range(64)])
    with Feeder(server.address, "m") as feeder, grpc.insecure_channel(server.address) as channel:
        feeder.add("a", keys)
        feeder.settle()
        responses = RouterStub(channel).Route(iter([request]), timeout=60)
        (answers,) = [response.answers for response in responses if response.answers]
    assert [(each.id, each.place.target.node) for each in answers] == [(n, "a") for n in range(64)]
