"""Sends a trace to a router, and measures a window of it."""

import asyncio
import contextlib
import json
import time
from dataclasses import dataclass
from math import inf
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import aiohttp

from benchmarks.routers.engines import prompt_of
from kvatlas_sim.callers import Callers, is_streamed
from kvatlas_sim.replay import OURS, Simulation, new_router
from tests.engine.engines import MODEL


class Figures(NamedTuple):
    requests_per_s: float
    hit_rate: float  # by the engines' own counts
    mean_wait_s: float  # for the first token, or for all of a reply if none is streamed
    worst_wait_s: float
    failures: int
    idle_cpu: float  # of this machine


@dataclass
class _Call:
    streamed: bool
    sent_at: float
    answered_at: float = inf
    ended_at: float = inf
    usage: dict | None = None


async def measure(url, trace, clients, streamed_share, warm_up_s, window_s, marks=None):
    """With `marks`, true or false, requests are chats that are all marked or all unmarked."""
    callers, calls, running = Callers(trace, clients, 1.0), [], set()
    began, answered, idle_before = time.monotonic(), asyncio.Event(), None

    def now():
        return time.monotonic() - began

    async def call(session, run):
        calls.append(made := _Call(is_streamed(run, streamed_share), now()))
        with contextlib.suppress(aiohttp.ClientError):
            await _complete(session, url, run.job, made, now, marks)
        made.ended_at = now()
        callers.answered(run.job, now())
        answered.set()

    connector, no_timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=no_timeout) as session:
        while now() < warm_up_s + window_s:
            idle_before = idle_before or (now() >= warm_up_s and _cpu_ticks())
            while callers.next_at <= now():
                running.add(task := asyncio.create_task(call(session, callers.take())))
                task.add_done_callback(running.discard)
            answered.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), min(callers.next_at - now(), 0.2))
        idle, every = (after - was for after, was in zip(_cpu_ticks(), idle_before, strict=True))
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return _figures(calls, warm_up_s, warm_up_s + window_s, idle / every)


def predict(trace, setup, warm_up_s, window_s):
    """The same figures by the simulator."""
    simulation, end = (
        Simulation(trace, setup, new_router(OURS, trace.block_size, setup)),
        warm_up_s + window_s,
    )
    simulation.run(until_s=end)
    calls = [
        _Call(
            run.streamed,
            run.arrived_s,
            run.first_token_s if run.streamed else run.ended_s,
            run.ended_s,
            {
                "prompt_tokens": run.job.tokens,
                "prompt_tokens_details": {"cached_tokens": run.cached_tokens},
            },
        )
        for run in simulation.finished
    ]
    return _figures(calls, warm_up_s, end, idle_cpu=0)


async def _complete(session, url, job, call, now, marks):
    path, body = "/v1/completions", {"prompt": prompt_of(job)}
    if marks is not None:
        path, body = (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": body["prompt"]}]},
        )
        body |= {"prompt_cache_options": {"ttl": "30m"}} if marks else {}
    body |= {"model": MODEL, "max_tokens": job.output_tokens}
    if call.streamed:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post(url + path, json=body, raise_for_status=True) as response:
        async for line in response.content:
            if b'"choices"' in line:
                call.answered_at = min(call.answered_at, now())
            if b'"prompt_tokens"' in line:
                call.usage = json.loads(line.removeprefix(b"data:"))["usage"]


def _figures(calls, start, end, idle_cpu):
    """A request that still waits at the end counts with its wait so far, but only as the worst."""
    ended = [call for call in calls if start <= call.ended_at <= end]
    usages = [call.usage for call in ended if call.usage]
    cached = sum((u.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for u in usages)
    timed = [call for call in calls if call.streamed] or calls
    timed = [call for call in timed if call.answered_at >= start and call.ended_at >= start]
    return Figures(
        requests_per_s=len(usages) / (end - start),
        hit_rate=cached / sum(usage["prompt_tokens"] for usage in usages),
        mean_wait_s=fmean(c.answered_at - c.sent_at for c in timed if c.answered_at <= end),
        worst_wait_s=max(min(c.answered_at, c.ended_at, end) - c.sent_at for c in timed),
        failures=len(ended) - len(usages),
        idle_cpu=idle_cpu,
    )


def _cpu_ticks():
    """Those spent idle, and all."""
    ticks = list(map(int, Path("/proc/stat").read_text().split("\n")[0].split()[1:9]))
    return ticks[3], sum(ticks)
