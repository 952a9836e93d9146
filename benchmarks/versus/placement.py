"""Latency and server CPU of placements, on systems that have taken in the whole workload."""

import itertools
from contextlib import ExitStack
from statistics import median

from benchmarks.meters import cpu_s
from benchmarks.versus.atlas import Atlas
from benchmarks.versus.dynamo import Selector
from benchmarks.versus.echo import Echo
from benchmarks.versus.engines import check, feed
from benchmarks.versus.table import Row

IN_FLIGHT = 64
_ROUTED = 2000
_WARM_UP = 5
# Tokens in a prompt, calls in a run, and the goal.
_SIZES = ((12_000, 150, 0.6), (100_000, 25, 0.25), (1_000, 300, None))


def measure_placement(workload, python, settings, runs):
    with ExitStack() as stack:
        atlas, echo = Atlas(stack), Echo(stack)
        selectors = [Selector(stack, python, threads) for threads in settings]
        for system in (atlas, *selectors):
            feed(system, workload)
            check(system, workload)
        return [
            *_latency(workload, atlas, selectors, echo, runs),
            *_cpu(workload, atlas, selectors, echo, runs),
            _overlap(workload, atlas, selectors, runs),
        ]


def _latency(workload, atlas, selectors, echo, runs):
    for tokens, calls, goal in _SIZES:
        prompts = workload.prompts(tokens, calls)
        sent = Row(f"One placement from a {tokens // 1000}k-token list, caller's p50", "µs", goal)
        hashed = Row("The same, if Dynamo's client sends hashes", "µs", goal, ours=sent.ours)
        free = Row("The same, if it also hashed in no time", "µs", ours=sent.ours)
        for _ in range(runs):
            sent.ours.append(_p50(atlas.time_placement, prompts, calls))
            sent.floor.append(_p50(echo.time_round_trip, prompts, calls))
            for each in selectors:
                sent.theirs[each.name].append(_p50(each.time_tokens, prompts, calls))
                hashed.theirs[each.name].append(_p50(each.time_hashes, prompts, calls))
                free.theirs[each.name].append(_p50(each.time_ready_hashes, prompts, calls))
        yield from (sent, hashed, free)


def _cpu(workload, atlas, selectors, echo, runs):
    long, short = workload.prompts(12_000, 256), workload.prompts(1_000, 256)
    busy = Row(f"Server CPU per 12k placement and its reports, {IN_FLIGHT} in flight", "µs", 0.4)
    choice = Row("The same, against Dynamo's choice alone", "µs", ours=busy.ours)
    lone = Row("Server CPU per 1k placement and its reports, one at a time", "µs")

    def routed(system, prompts, in_flight, count, **options):
        return _cpu_us(system, count, lambda: system.route(prompts, in_flight, count, **options))

    for _ in range(runs):
        busy.ours.append(routed(atlas, long, IN_FLIGHT, _ROUTED))
        lone.ours.append(routed(atlas, short, 1, 1000))
        lone.floor.append(
            _cpu_us(echo, 1000, lambda: list(map(echo.time_round_trip, short[:1] * 1000)))
        )
        for each in selectors:
            busy.theirs[each.name].append(routed(each, long, IN_FLIGHT, _ROUTED))
            choice.theirs[each.name].append(routed(each, long, IN_FLIGHT, _ROUTED, booking=False))
            lone.theirs[each.name].append(routed(each, short, 1, 1000))
    return busy, choice, lone


def _overlap(workload, atlas, selectors, runs):
    prompts = workload.prompts(12_000, 100)
    row = Row("Every node's overlap with a 12k-token list, caller's p50", "µs")
    for _ in range(runs):
        row.ours.append(_p50(atlas.time_overlap, prompts, 100))
        for each in selectors:
            row.theirs[each.name].append(_p50(each.time_overlap, prompts, 100))
    return row


def _p50(timed_call, prompts, calls):
    """Each list is new, as a tokenizer's would be."""
    chosen = itertools.islice(itertools.cycle(prompts), _WARM_UP + calls)
    return median([timed_call(prompt.tolist()) for prompt in chosen][_WARM_UP:]) * 1e6


def _cpu_us(system, count, work):
    before = cpu_s(system.server)
    work()
    return (cpu_s(system.server) - before) / count * 1e6
