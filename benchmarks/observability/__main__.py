"""The longest that building a status or a scrape for 1,024 nodes holds the event loop."""

import asyncio
import gc
import random
import statistics
import time
from pathlib import Path

from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_proto.v1.router_pb2 import BookingReport, Query
from kvatlas_proto.v1.uplink_pb2 import NodeUpdate
from kvatlas_server.app import App
from kvatlas_server.config import ServerConfig
from kvatlas_server.pools.uplink import AgentStream
from kvatlas_server.queries.dispatcher import QuerySource
from kvatlas_server.status.sliced_json import to_json

MODEL = "m"
LARGE_POOL = 1_024


def large_pool():
    """Every node holds the ten hottest prefixes. The prefix table and the history are full."""
    rng = random.Random(1)
    app = App(ServerConfig(listen="127.0.0.1:0", http=None, data_dir=Path()))
    app.views.adopt(View(registry={"id": 1}))
    hot, cold = ([rng.randbytes(size) for _ in range(n)] for n, size in ((10, 2_048), (8_192, 64)))
    source, info = AgentStream("agent", lambda reply: None), {"groups": [{"stride": 1}]}
    for node in range(LARGE_POOL):
        changes = [{"added": b"".join(hot + cold[node::LARGE_POOL])}]
        for update in (
            {"hello": {"model": MODEL, "info": info}},
            {"snapshot": {"first": True, "last": True, "info": info, "changes": changes}},
            {"heartbeat": {"load": {"running": 1, "capacity_tokens": 500_000}}},
        ):
            app.uplink.receive(source, NodeUpdate(node=f"n{node}", epoch=1, **update), 0.0)
    accounts = app.pools[MODEL].accounts
    for age_s in range(1_000, 0, -1):
        accounts.tick(time.monotonic() - age_s)
    for keys in cold + hot * 20:
        prompt = {"keys": keys, "length": 2 * len(keys) + 1}
        place = {"model": MODEL, "prompt": prompt, "booking_id": "b"}
        now = time.monotonic()
        assert app.dispatcher.answer(Query(place=place), QuerySource(""), now).HasField("place")
        app.dispatcher.report(
            BookingReport(model=MODEL, booking_id="b", finish={}), QuerySource(""), now
        )
    return app


async def holds_ms(work):
    """The longest and the sum of the CPU time between two turns of another task."""
    task, turns = asyncio.ensure_future(work), []
    while not task.done():
        began = time.thread_time()
        await asyncio.sleep(0)
        turns.append((time.thread_time() - began) * 1000)
    assert task.result()
    return max(turns), sum(turns)


async def measure_stalls():
    async def page_json():
        return await to_json(await app.status.whole())

    gc.freeze()  # as a server does once it has started
    app = large_pool()
    print(f"Holding the event loop with {LARGE_POOL:,} nodes; of 20 runs.")
    for name, work in (("status", page_json), ("scrape", lambda: app.metrics())):
        longest, whole = zip(*[await holds_ms(work()) for _ in range(20)], strict=True)
        gc.disable()
        own = max([(await holds_ms(work()))[0] for _ in range(20)])
        gc.enable()
        print(
            f"{name:>8}: longest hold {statistics.median(longest):.1f} ms in the median run, "
            f"{max(longest):.1f} ms in the worst, {own:.1f} ms in the worst without garbage "
            f"collection; {statistics.median(whole):.0f} ms in all"
        )


if __name__ == "__main__":
    asyncio.run(measure_stalls())
