"""`kvatlas simulate`."""

import json
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvatlas import SetupError
from kvatlas.policy import load_policy
from kvatlas_cli.options import Json, new_app
from kvatlas_cli.placement_options import ADMISSION_HELP, RecomputePrice, WeightFlags, parse_weights
from kvatlas_cli.progress import progress_bar
from kvatlas_cli.simulation_options import SimulationFlags, Source, number, with_simulation
from kvatlas_cli.simulation_report import (
    Fields,
    print_results,
    print_understood,
    understood,
)
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_core.placement.weights import Weights
from kvatlas_sim.cache import pooled_hit_rate
from kvatlas_sim.callers import enough_for
from kvatlas_sim.capacity import capacity
from kvatlas_sim.plot import check_plot, plot
from kvatlas_sim.replay import POLICIES, QUEUES, replay

app = new_app()

_PLOT_LOADS = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5)  # multiples of --speedup
_NAMES = (*POLICIES, *QUEUES)
_UNLIMITED_TOKENS = 2**62


@app.command()
@with_simulation
def main(
    flags: SimulationFlags,
    source: Source,
    more_policies: Annotated[list[str] | None, Argument(metavar="", hidden=True)] = None,
    *,
    policy: Annotated[
        list[str] | None,
        Option(metavar="NAME ...", help=f"Only these of: {', '.join(_NAMES)}; or MODULE:CLASS."),
    ] = None,
    admission: Annotated[Admission, Option(help=ADMISSION_HELP)] = Admission.AUTO,
    max_wait_s: Annotated[
        float | None,
        Option(help="How long a request may be queued. By default 60 under auto, else a day."),
    ] = None,
    recompute_price: RecomputePrice = None,
    weight: WeightFlags = None,
    capacity_p90_s: Annotated[
        float | None, Option(help="Also find the highest speedup that holds this p90.")
    ] = None,
    plot_path: Annotated[
        Path | None,
        Option("--plot", metavar="FILE", help="Draw latency against arrival rate."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Replay a trace on a simulated fleet, under kvatlas's placement and published ones."""
    clients, speedup = flags.setup.clients, flags.speedup
    source, policies = _source_and_policies(source, policy, more_policies or [], bool(clients))
    if capacity_p90_s is not None:
        number("--capacity-p90-s", capacity_p90_s, 1e-3, 1e6)
    if plot_path:
        check_plot(plot_path)
    if clients and (plot_path or capacity_p90_s):
        raise SetupError("--plot and --capacity-p90-s vary the arrival rate, which --clients sets")
    weights = parse_weights(weight)
    if recompute_price is not None:
        weights["recompute_price"] = number("--recompute-price", recompute_price, 0, 1e6)
    settings = Settings(admission=admission, weights=Weights(**weights))
    wait_s = None if max_wait_s is None else number("--max-wait-s", max_wait_s, 1e-3, 86_400)

    scenario = flags.load(source)
    if plot_path and not scenario.trace.requests_per_s:
        raise SetupError(f"cannot plot against arrival rate: {source} arrives all at once")
    report = understood(scenario)
    print_understood(report, as_json)
    trace = enough_for(scenario.trace, clients)
    setup = replace(scenario.setup, settings=settings, wait_s=wait_s)
    loads = _PLOT_LOADS if plot_path else (1.0,)
    with progress_bar() as bar:
        task = bar.add_task("Simulating", total=len(policies) * len(loads) * len(trace.jobs))
        advance = partial(bar.advance, task)
        runs = {
            name: {load: replay(trace, setup, name, speedup * load, advance) for load in loads}
            for name in policies
        }
        results = {name: runs[name][1.0]._asdict() for name in policies}
        if capacity_p90_s:
            for name in bar.track(policies, description="Finding capacities"):
                found = capacity(trace, setup, name, capacity_p90_s, speedup)
                results[name]["capacity_speedup"] = None if found == inf else found

    fleet_tokens = setup.nodes * (setup.hardware.cache_tokens + setup.hardware.cpu_cache_tokens)
    report |= {
        "replayed_requests": len(trace.jobs),
        "pooled_lru_hit_rate": pooled_hit_rate(trace, fleet_tokens),
        "unlimited_hit_rate": pooled_hit_rate(trace, _UNLIMITED_TOKENS),
        "policies": results,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if plot_path:
        rate = report["requests_per_s"]
        curves = {
            name: [(rate * load, result.ttft_p90_s) for load, result in by_load.items()]
            for name, by_load in runs.items()
        }
        plot({f"{Path(source).name}, {setup.nodes} nodes": curves}, plot_path)


def _source_and_policies(
    source: str, given: list[str] | None, more: list[str], closed_loop: bool
) -> tuple[str, list[str]]:
    """`--policy` takes several names, of which all but the first arrive as arguments."""
    if more and not given:
        raise SetupError(f"expected one trace, but also got {more[0]!r}")
    if more and (source in _NAMES or _is_class(source)):  # the trace came last, after the names
        *more, source = source, *more
    entries = [*(given or (_NAMES if closed_loop else POLICIES)), *more]
    names = [name.strip() for entry in entries for name in entry.split(",")]
    for name in names:
        if _is_class(name):
            load_policy(name)
        elif name not in _NAMES:
            raise SetupError(f"no policy {name!r}; there are {', '.join(_NAMES)}, and MODULE:CLASS")
    return source, list(dict.fromkeys(names))


def _is_class(name: str) -> bool:
    return ":" in name and not Path(name).exists()


def _print(report: Fields) -> None:
    print_results("policy", report["policies"], bool(report["clients"]))
    print(
        f"Times are in ms. One pooled LRU cache would hit {report['pooled_lru_hit_rate']:.1%}, "
        f"an unlimited one {report['unlimited_hit_rate']:.1%}."
    )
    if (recorded := report["recorded_hit_rate"]) is not None:
        print(f"The real engines hit {recorded:.1%}.")
    if (replayed := report["replayed_requests"]) > report["requests"]:
        print(f"To keep every client busy, it was repeated with other text: {replayed:,} requests.")
