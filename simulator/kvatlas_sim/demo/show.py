"""The demo from start to end: set up two equal fleets, send both the same traffic, compare."""

import asyncio
import contextlib
import itertools
import random
import socket
from collections.abc import Callable, Iterator

import aiohttp

from kvatlas import AsyncClient, KvatlasError, SetupError
from kvatlas_sim.demo.children import Children
from kvatlas_sim.demo.report import table
from kvatlas_sim.demo.routers import CacheAwareRouter, CallResult, RoundRobinRouter, play
from kvatlas_sim.demo.traffic import BURST_EVERY_S, bursts, conversations
from kvatlas_sim.engine import Engine, EngineSettings

MODEL = "demo"
ENGINES = 4
CACHE_TOKENS = 16_384
# This is fast enough that round-robin keeps up too. Overloading it would exaggerate the gap.
PREFILL_TOKENS_PER_S = 10_000
CONVERSATIONS = 48
SEED = 0
START_TIMEOUT_S = 60

INTRODUCTION = f"""\
Starting a real kvatlas server and {ENGINES} real agents beside {ENGINES} SIMULATED engines.
Each engine caches {CACHE_TOKENS:,} tokens and prefills {PREFILL_TOKENS_PER_S:,} a second. \
No model runs."""


async def run_demo(say: Callable[[str], None], stop: asyncio.Event, keep_serving: bool) -> None:
    """Returns when the show is over or `stop` is set, with nothing left running."""
    say(INTRODUCTION)
    with Children() as children:
        tasks = [
            asyncio.ensure_future(work)
            for work in (stop.wait(), children.watch(), _show(say, children, keep_serving))
        ]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    # Report the first finished task in list order, since it is the cause of the later ones: Ctrl-C
    # also ends the children, and a child that ends fails requests.
    try:
        next(task for task in tasks if task in done).result()
    except* (KvatlasError, aiohttp.ClientError) as failures:
        cause: BaseException = failures
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise SetupError(str(cause)) from cause


async def _show(say: Callable[[str], None], children: Children, keep_serving: bool) -> None:
    ports = _free_ports()
    server, status_page = (f"127.0.0.1:{next(ports)}" for _ in range(2))
    children.start("server", "server", "--listen", server, "--http", status_page)
    async with contextlib.AsyncExitStack() as stack:
        ours, theirs = [
            [(await stack.enter_async_context(_new_engine(ports))).url for _ in range(ENGINES)]
            for _ in range(2)
        ]
        for number, url in enumerate(ours, 1):
            flags = ["--server", server, "--engine-url", url, "--node", f"engine-{number}"]
            children.start(f"agent-{number}", "agent", *flags)
        atlas = await stack.enter_async_context(AsyncClient(server))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        await _all_nodes_ready(atlas)
        if keep_serving:
            say(f"\n  Status page:    http://{status_page}/")
            say(f"  In a terminal:  kvatlas status --server {server}")
            options = f"--model {MODEL} --server {server}"
            say(f"  Try an outage:  kvatlas version invalidate default {options}")
            say(f"  And end it:     kvatlas version move v2 --flushed {options}")

        say(
            f"\nSending {CONVERSATIONS} multi-turn conversations through kvatlas, and the same ones"
            f"\nround-robin to {ENGINES} other engines of the same kind. All caches start empty.\n"
        )
        traffic = conversations(SEED)
        sample = list(itertools.islice(traffic, CONVERSATIONS))
        router = CacheAwareRouter(http, atlas, MODEL, "chat")
        placed: list[CallResult] = []
        dealt: list[CallResult] = []
        async with asyncio.TaskGroup() as both:
            both.create_task(play(sample, router, placed.append, tolerant=keep_serving))
            both.create_task(play(sample, RoundRobinRouter(http, theirs), dealt.append))
        if len(placed) < len(dealt):
            say("Some requests were refused, so the two cannot be compared.")
        else:
            say(table({"kvatlas": placed, "round-robin": dealt}))
            say("\nThe hit rate is the share of prompt tokens that the engines reported as cached.")
        say("`kvatlas simulate` replays your own trace, against stronger baselines too.")

        if keep_serving:
            say(
                f"\nTraffic goes on through kvatlas, and every {BURST_EVERY_S} s a batch job queues"
            )
            say("behind it. Press Ctrl-C to stop.")
            batch = CacheAwareRouter(http, atlas, MODEL, "batch", priority=1)
            async with asyncio.TaskGroup() as both:
                both.create_task(play(traffic, router, lambda _: None, tolerant=True))
                both.create_task(play(bursts(SEED), batch, lambda _: None, tolerant=True))


def _new_engine(ports: Iterator[int]) -> Engine:
    settings = EngineSettings(
        port=next(ports),
        model=MODEL,
        blocks=CACHE_TOKENS // EngineSettings.block_size,
        events=f"tcp://127.0.0.1:{next(ports)}",
        replay=f"tcp://127.0.0.1:{next(ports)}",
        prefill_s_per_token=1 / PREFILL_TOKENS_PER_S,
        decode_s_per_token=0.01,
    )
    return Engine(settings)


async def _all_nodes_ready(atlas: AsyncClient) -> None:
    try:
        async with asyncio.timeout(START_TIMEOUT_S):
            while True:
                with contextlib.suppress(KvatlasError):
                    if sum(node.state == "ready" for node in await atlas.nodes(MODEL)) == ENGINES:
                        return
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise SetupError(f"the demo's nodes were not ready after {START_TIMEOUT_S} s") from None


def _free_ports() -> Iterator[int]:
    """Free ports below the ephemeral range, so that no outgoing connection takes one first."""
    candidates = range(20_000, 30_000)
    for port in random.sample(candidates, len(candidates)):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port
    raise SetupError("the demo found no free port on 127.0.0.1")
