"""The picker's CPU for a short and a long stream, behind a real Envoy, with simulated engines."""

import asyncio
import statistics
import time

import aiohttp

from benchmarks.harness.meters import cpu_s
from benchmarks.harness.processes import running
from tests.gateway.ext_proc.rig import CHAT, Envoy, Picker
from tests.gateway.rig import bookings, new_text, user
from tests.support.engines import Fleet
from tests.support.processes import wait_until

STREAMS, SHORT, LONG = 32, 20, 2000
ROUNDS = {"bypass": 3, "duplex": 1}


async def send(envoy, chunks):
    async def stream(number):
        await asyncio.sleep(0.02 * number)
        body = {"model": "sim", "messages": user(new_text()), "stream": True}
        body |= {"max_tokens": chunks, "ignore_eos": True}
        async with session.post(envoy.url + CHAT, json=body) as response:
            assert "x-kvatlas-node" in response.headers
            assert (await response.read()).count(b"data: ") > chunks

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*map(stream, range(STREAMS)))


def measure(fleet, envoy, chunks, idle_share):
    """Milliseconds for each stream: in all, and without what an idle picker uses meanwhile."""
    process = envoy.pickers[0].process
    began, before = time.monotonic(), cpu_s(process)
    asyncio.run(send(envoy, chunks))
    wait_until(lambda: bookings(fleet) == 0)
    used_s, idle_s = cpu_s(process) - before, idle_share * (time.monotonic() - began)
    return 1000 * used_s / STREAMS, 1000 * (used_s - idle_s) / STREAMS


def main():
    with running() as processes, Fleet(processes, 2, decode_s_per_token=0.002) as fleet:
        picker = Picker(processes, fleet, "--fallback-list").wait()
        for mode, rounds in ROUNDS.items():
            envoy = Envoy(processes, fleet, [picker], mode).wait()
            asyncio.run(send(envoy, SHORT))
            before = cpu_s(picker.process)
            time.sleep(3)
            idle_share = (cpu_s(picker.process) - before) / 3
            pairs = [
                [measure(fleet, envoy, chunks, idle_share) for chunks in (SHORT, LONG)]
                for _ in range(rounds)
            ]
            for column, name in enumerate(("in all", f"less {idle_share:.1%} of a core when idle")):
                short, long = ([pair[side][column] for pair in pairs] for side in (0, 1))
                ratios = [b / a for a, b in zip(short, long, strict=True)]
                print(
                    f"{mode}, {name}: {statistics.median(short):.2f} ms for {SHORT} chunks, "
                    f"{statistics.median(long):.2f} ms for {LONG}; "
                    f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
                    flush=True,
                )
            envoy.process.kill()


if __name__ == "__main__":
    main()
