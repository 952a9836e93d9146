"""The queue with real servers, agents and two gateways, before simulated engines. Needs etcd."""

import asyncio
import itertools
import random
import time
from collections import Counter
from statistics import fmean
from typing import NamedTuple

import aiohttp

from benchmarks.harness.processes import running
from benchmarks.harness.tables import print_table
from kvatlas_core.shards import HOME_SHARD, Server, preference
from kvatlas_proto.v1.admin_pb2 import ConfigurePoolRequest, NodeRequest
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from tests.gateway.rig import Caller
from tests.support.cluster import Cluster, call
from tests.support.engines import Fleet
from tests.support.processes import free_address

ENGINE = {"block_size": 128, "blocks": 320, "prefill_s_per_token": 1e-4, "reply_tokens": 2}
HISTORY_TOKENS = 6_000  # 0.6 s of prefill; two engines keep 13 of them
AGENTS_S, WARM_UP_S = 14, 8
BACKLOG, BACKLOG_TOKENS = 40, 2_000


class Reply(NamedTuple):
    seconds: float
    node: str
    degraded: bool


class Bench:
    def __init__(self, processes, cluster, fleet):
        self.cluster, self.fleet, self.rng = cluster, fleet, random.Random(1)
        self.stream = True
        keys = processes.folder / "keys"
        keys.write_text(
            "heavy heavy-key-for-the-benchmark priority=-1\nlight light-key-for-the-benchmark\n"
        )
        gateways = [Caller(free_address(), fleet.model) for _ in range(2)]
        for gateway in gateways:
            flags = "--listen", gateway.address, "--api-keys-file", keys, "--max-wait-s", 120
            processes.kvatlas(
                "gateway", "--server", ",".join(cluster.addresses), *flags, env=fleet.env
            )
        for gateway in gateways:
            gateway.wait_until_ready()
        self._urls = itertools.cycle(f"http://{g.address}/v1/completions" for g in gateways)

    def set_admission(self, mode):
        request = ConfigurePoolRequest(model=self.fleet.model, settings={"admission": mode})
        call(self.cluster.servers[0], AdminStub, "ConfigurePool", request)

    def text(self, tokens):
        return self.rng.choices(range(1_000, 30_000), k=tokens)

    async def ask(self, prompt, tenant="heavy", priority=0):
        body = {"model": self.fleet.model, "prompt": prompt, "stream": self.stream}
        began = time.monotonic()
        headers = {
            "Authorization": f"Bearer {tenant}-key-for-the-benchmark",
            "X-Kvatlas-Priority": str(priority),
        }
        async with self.http.post(next(self._urls), json=body, headers=headers) as reply:
            content = await reply.text()
            assert reply.status == 200, content
            degraded = reply.headers.get("x-kvatlas-degraded") == "true"
            return Reply(time.monotonic() - began, reply.headers["x-kvatlas-node"], degraded)

    async def turns_per_s(self, clients):
        ends, began = [], time.monotonic()

        async def converse():
            history = self.text(HISTORY_TOKENS)
            while True:
                history += self.text(32)
                await self.ask(history)
                ends.append(time.monotonic() - began)
                await asyncio.sleep(0.7)

        tasks = [asyncio.create_task(converse()) for _ in range(clients)]
        await asyncio.wait(tasks, timeout=WARM_UP_S + AGENTS_S, return_when="FIRST_EXCEPTION")
        for task in tasks:
            assert task.cancel(), task.exception()
        return sum(end > WARM_UP_S for end in ends) / AGENTS_S

    async def backlog(self, size=BACKLOG):
        """Returns once the requests have arrived."""
        replies = asyncio.gather(*(self.ask(self.text(BACKLOG_TOKENS)) for _ in range(size)))
        await asyncio.sleep(0.7)
        return replies

    async def overtaking(self):
        backlog = await self.backlog()
        urgent = self.ask(self.text(BACKLOG_TOKENS), priority=-1)
        light = [self.ask(self.text(BACKLOG_TOKENS), "light") for _ in range(3)]
        urgent, *light = await asyncio.gather(urgent, *light)
        last_s = max(reply.seconds for reply in await backlog)
        return urgent.seconds, fmean(reply.seconds for reply in light), last_s

    async def joining_share(self):
        node = max(status.node for status in self.fleet.client.nodes())
        request = {"model": self.fleet.model, "node": node}
        call(self.cluster.servers[0], AdminStub, "DrainNode", NodeRequest(**request))
        backlog = await self.backlog(BACKLOG // 2)
        call(self.cluster.servers[0], AdminStub, "UndrainNode", NodeRequest(**request))
        return Counter(reply.node for reply in await backlog)[node] / (BACKLOG // 2)

    async def kill_home(self):
        servers = map(Server, self.cluster.addresses)
        home = self.cluster.server_at(preference(servers, self.fleet.model, HOME_SHARD)[0])
        backlog = await self.backlog()
        home.kill()
        return await backlog

    async def run(self):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector) as self.http:
            rows = []
            for mode, clients in [("off", 8), ("off", 24), ("agents", 24)]:
                self.set_admission(mode)
                rows.append([mode, str(clients), f"{await self.turns_per_s(clients):.1f}"])
            print_table(["Admission", "Agents", "Turns a second"], rows)
            rows = []
            for self.stream, mode in itertools.product((True, False), ("off", "fair")):
                self.set_admission(mode)
                times = (f"{seconds:.1f}" for seconds in await self.overtaking())
                rows.append([mode, str(self.stream), *times, f"{await self.joining_share():.0%}"])
            header = [
                "Admission",
                "Streamed",
                "Urgent, s",
                "Light tenant, s",
                "Last, s",
                "To a node that returns",
            ]
            print_table(header, rows)
            replies = await self.kill_home()
            degraded = sum(reply.degraded for reply in replies)
            print(f"With the home killed, {len(replies)} of {BACKLOG} served, {degraded} degraded.")


def main():
    with running() as processes:
        cluster = Cluster(processes)
        with Fleet(processes, server=cluster.servers[0], secret="benchmark", **ENGINE) as fleet:
            asyncio.run(Bench(processes, cluster, fleet).run())


if __name__ == "__main__":
    main()
