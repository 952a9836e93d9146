"""The flags that `kvatlas simulate` and `kvatlas tune` share: the traffic, and the fleet."""

from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from kvatlas import SetupError
from kvatlas_cli.options import sharing
from kvatlas_sim.eviction import EVICTIONS
from kvatlas_sim.readers import Reading, TimeUnit, read
from kvatlas_sim.scheduler import Hardware
from kvatlas_sim.setup import Setup
from kvatlas_sim.trace import Trace
from kvatlas_sim.workloads import HOT_SHARE, WORKLOADS, generate

_RECORDED = "[default: a recording's, or {}]"

Source = Annotated[
    str, Argument(metavar="TRACE", help=f"A file, or a workload: {', '.join(WORKLOADS)}.")
]


class Scenario(NamedTuple):
    trace: Trace  # only the requests that fit
    oversized_requests: int
    setup: Setup
    speedup: float
    reading: Reading


@dataclass(frozen=True, kw_only=True)
class SimulationFlags:
    reading: Reading
    setup: Setup
    speedup: float
    hot_share: float
    # If these are not given, they are taken from a recorded trace.
    nodes: int | None
    cache_tokens: int | None

    def load(self, source: str) -> Scenario:
        whole, reading, setup = self._trace(source), self.reading, self.setup
        cache_tokens = self.cache_tokens or reading.cache_tokens or setup.hardware.cache_tokens
        setup = replace(
            setup,
            nodes=self.nodes or reading.nodes or setup.nodes,
            hardware=replace(setup.hardware, cache_tokens=cache_tokens),
        )
        trace = whole._replace(jobs=[job for job in whole.jobs if setup.fits(job)])
        if not trace.jobs:
            raise SetupError(f"no request of {source} fits in --cache-tokens {cache_tokens}")
        return Scenario(trace, len(whole.jobs) - len(trace.jobs), setup, self.speedup, reading)

    def _trace(self, source: str) -> Trace:
        if source in WORKLOADS:
            self.reading.format, self.reading.time_unit = "generated", None
            return generate(source, self.setup.seed, hot_share=self.hot_share)
        if source.isalpha() and not Path(source).exists():
            workloads = ", ".join(WORKLOADS)
            raise SetupError(f"no file or workload {source!r}; workloads are {workloads}")
        return read(Path(source), self.reading)


def number(flag: str, value: float | str, least: float, most: float) -> float:
    try:
        if least <= float(value) <= most:
            return float(value)
    except ValueError:
        pass
    raise SetupError(f"{flag} takes numbers from {least:g} to {most:g}, not {value!r}")


def _flags(
    *,
    nodes: Annotated[
        int | None,
        Option(min=1, max=4096, help=f"The size of the fleet. {_RECORDED.format(Setup().nodes)}"),
    ] = None,
    cache_tokens: Annotated[
        int | None,
        Option(
            min=1,
            max=2**50,
            help=f"Each node's GPU cache. {_RECORDED.format(Hardware().cache_tokens)}",
        ),
    ] = None,
    speedup: Annotated[float, Option(help="Replay the arrivals this much faster.")] = 1.0,
    clients: Annotated[
        int, Option(min=0, help="Callers that each wait for a reply, and think, before the next.")
    ] = 0,
    time_unit: Annotated[
        TimeUnit | None, Option(help="Of the trace's times; else the one usual in its format.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="HUB_ID_OR_DIR", help="For a trace of request bodies.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Of a trace with several, only this model.")
    ] = None,
    block_size: Annotated[
        int | None, Option(min=1, help="Tokens for each hash id; else inferred.")
    ] = None,
    cpu_cache_tokens: Annotated[
        int, Option(min=0, max=2**50, help="The CPU tier of each node.")
    ] = 0,
    eviction: Annotated[
        str, Option(metavar="|".join(EVICTIONS), help="How the engines evict.")
    ] = "lru",
    prefill_tokens_per_s: Annotated[float, Option(help="At speed 1.")] = 45_000,
    linear_prefill: Annotated[
        bool, Option("--linear-prefill", help="A token costs the same at any position.")
    ] = False,
    speeds: Annotated[
        str, Option(metavar="X,...", help="Relative speeds, dealt to the nodes in turn.")
    ] = "1",
    event_delay_ms: Annotated[float, Option(help="From an engine to the index.")] = 20,
    hot_share: Annotated[
        float, Option(help="The hottest family's share, in the `families` workload.")
    ] = HOT_SHARE,
    seed: Annotated[int, Option(help="For workloads, staggered starts and ties.")] = 0,
) -> SimulationFlags:
    if eviction not in EVICTIONS:
        raise SetupError(f"no eviction {eviction!r}; there are {', '.join(EVICTIONS)}")
    hardware = Hardware(
        cpu_cache_tokens=cpu_cache_tokens,
        eviction=eviction,
        prefill_tokens_per_s=number("--prefill-tokens-per-s", prefill_tokens_per_s, 1, 1e9),
    )
    return SimulationFlags(
        reading=Reading(
            block_size=block_size, seed=seed, time_unit=time_unit, tokenizer=tokenizer, model=model
        ),
        setup=Setup(
            hardware=replace(hardware, doubling_tokens=inf) if linear_prefill else hardware,
            speeds=tuple(number("--speeds", speed, 1e-3, 1e3) for speed in speeds.split(",")),
            event_delay_s=number("--event-delay-ms", event_delay_ms, 0, 1e9) / 1000,
            seed=seed,
            clients=clients,
        ),
        speedup=number("--speedup", speedup, 1e-6, 1e9),
        hot_share=number("--hot-share", hot_share, 0, 1),
        nodes=nodes,
        cache_tokens=cache_tokens,
    )


# Gives a command those flags, as its first argument, a SimulationFlags.
with_simulation = sharing(_flags)
