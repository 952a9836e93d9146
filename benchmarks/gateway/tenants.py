"""One tenant's limits and share through three gateways and a picker, as its pool's home is killed.

Servers, etcd, agents, routers and Envoy are real. The engines are simulated. It needs etcd.
"""

import asyncio
import itertools
import random
import time
from collections import Counter

import aiohttp
import uvloop

from benchmarks.harness.processes import running
from benchmarks.harness.tables import print_table
from tests.gateway.ext_proc.rig import Envoy, Picker
from tests.gateway.rig import Caller
from tests.support.cluster import Cluster
from tests.support.engines import Fleet
from tests.support.processes import free_address, run_kvatlas

SECRET, WARM_UP_S, WINDOW_S = "of the benchmark", 5, 40
ENGINE = {"block_size": 128, "prefill_s_per_token": 1e-4, "reply_tokens": 2}
LIMITS = {"by-requests": "--requests-per-min 600", "by-tokens": "--tokens-per-min 120000"}
SHARES = {"three": "--share 3", "one": "--share 1"}


class TenantTraffic:
    def __init__(self, http, urls):
        self._http, self._urls, self._chance = http, itertools.cycle(urls), random.Random(1)
        self.statuses, self.tokens = Counter(), Counter()

    async def ask(self, tenant, tokens):
        body = {"model": "sim", "prompt": self._chance.choices(range(1_000, 30_000), k=tokens)}
        headers = {"Authorization": f"Bearer {tenant}-key-for-the-benchmark"}
        async with self._http.post(
            f"{next(self._urls)}/v1/completions", json=body, headers=headers
        ) as reply:
            await reply.read()
        self.statuses[tenant, reply.status] += 1
        self.tokens[tenant] += (tokens + ENGINE["reply_tokens"]) * (reply.status == 200)

    async def measure(self, callers, midway=lambda: None):
        """`callers` are (tenant, prompt tokens, pause), each asking again and again."""

        async def call(tenant, tokens, pause_s):
            while True:
                await asyncio.gather(self.ask(tenant, tokens), asyncio.sleep(pause_s))

        tasks = [asyncio.create_task(call(*caller)) for caller in callers]
        await asyncio.sleep(WARM_UP_S)
        self.statuses, self.tokens, began = Counter(), Counter(), time.monotonic()
        await asyncio.sleep(WINDOW_S / 2)
        midway()
        await asyncio.sleep(WINDOW_S / 2)
        for task in tasks:
            assert not task.done(), task.result()
            task.cancel()
        return (time.monotonic() - began) / 60


async def measure(urls, kill_home):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        traffic, rows = TenantTraffic(http, urls), []
        callers = [("by-requests", 64, 0.1), ("by-tokens", 500, 0.2), ("free", 64, 0.3)] * 3
        for name, midway in (("Steady", lambda: None), ("Home killed midway", kill_home)):
            minutes = await traffic.measure(callers, midway)
            failed = sum(
                n
                for (who, status), n in traffic.statuses.items()
                if status != 200 and (status != 429 or who == "free")
            )
            requests = traffic.statuses["by-requests", 200] / minutes
            tokens = traffic.tokens["by-tokens"] / minutes
            rows.append(
                [name, f"{requests:.0f}", f"{tokens:,.0f}", traffic.statuses["free", 200], failed]
            )
        print_table(
            ["", "Requests of 600", "Tokens of 120,000", "Unlimited tenant", "Failures"], rows
        )
        await traffic.measure([("three", 2_000, 0), ("one", 2_000, 0)] * 30)
        ratio = traffic.tokens["three"] / traffic.tokens["one"]
        print(f"Shares of 3 and 1 got prefill as {ratio:.2f} to 1.")


def main():
    with running() as processes:
        cluster = Cluster(processes, env={"KVATLAS_KEY_SECRET": SECRET})
        with Fleet(
            processes, 2, server=cluster.order_for("sim")[-1], secret=SECRET, **ENGINE
        ) as fleet:
            for tenant, flags in (LIMITS | SHARES).items():
                run_kvatlas(
                    "tenant", "set", tenant, *flags.split(), "--server", fleet.server.address
                )
            keys = processes.folder / "keys"
            keys.write_text(
                "".join(f"{t} {t}-key-for-the-benchmark\n" for t in [*LIMITS, *SHARES, "free"])
            )
            gateways = [Caller(free_address()) for _ in range(3)]
            for gateway in gateways:
                flags = "--server", fleet.server.address, "--listen", gateway.address
                processes.kvatlas("gateway", *flags, "--api-keys-file", keys, env=fleet.env)
                gateway.wait_until_ready()
            envoy = Envoy(
                processes, fleet, [Picker(processes, fleet, "--api-keys-file", keys).wait()]
            )
            envoy.wait()
            uvloop.run(
                measure(
                    [router.url for router in (*gateways, envoy)], cluster.order_for("sim")[0].kill
                )
            )


if __name__ == "__main__":
    main()
