"""`kvatlas tune`."""

import json
import shlex
from dataclasses import asdict
from math import ceil
from typing import Annotated

from typer import Option

from kvatlas_cli.options import Json, new_app
from kvatlas_cli.progress import progress_bar
from kvatlas_cli.simulation_options import SimulationFlags, Source, number, with_simulation
from kvatlas_cli.simulation_report import print_results, print_understood, understood
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_core.placement.weights import Weights
from kvatlas_sim.tuning.search import TuningBudget, Verdict, load_optimiser, tune

app = new_app()


@app.command()
@with_simulation
def main(
    flags: SimulationFlags,
    source: Source,
    *,
    trials: Annotated[
        int, Option(min=0, help="How many sets of weights to try at most.")
    ] = TuningBudget.trials,
    budget_s: Annotated[
        float, Option(help="Try only as many as fit in about this time.")
    ] = TuningBudget.seconds,
    requests: Annotated[
        int, Option(min=50, help="How many to search on, and how many others to judge on.")
    ] = TuningBudget.requests,
    as_json: Json = False,
) -> None:
    """Find the pool settings that suit a trace, and check them on a part that was held out."""
    budget = TuningBudget(trials, number("--budget-s", budget_s, 0, 1e9), requests)
    load_optimiser()
    scenario = flags.load(source)
    report = understood(scenario)
    print_understood(report, as_json)
    with progress_bar() as bar:
        task = bar.add_task("Tuning", total=1)

        def show(stage: str, done: float) -> None:
            bar.update(task, description=stage, completed=done)

        verdict = tune(scenario.trace, scenario.setup, scenario.speedup, budget, show)
    tuned = verdict.settings != Settings()
    command = pool_set_line(verdict.settings, scenario.reading.model) if tuned else None
    results = {"defaults": verdict.by_default._asdict()}
    if tuned:
        results["tuned"] = verdict.result._asdict()
    if as_json:
        report |= {
            "clients": verdict.clients,
            "simulated_nodes": verdict.nodes,
            "trials": verdict.trials,
            "admission": verdict.settings.admission,
            "weights": asdict(verdict.settings.weights),
            "held_out": results,
            "command": command,
        }
        print(json.dumps(report, indent=2))
        return
    if verdict.clients != scenario.setup.clients:
        print(
            "The fleet is too busy for these conversations to keep their times, so each turn "
            f"waits for the reply before it, as with --clients {verdict.clients}."
        )
    if verdict.nodes < scenario.setup.nodes:
        print(f"To save time, {verdict.nodes} nodes were simulated, with their share of clients.")
    print(f"Tried the admission modes and {verdict.trials} sets of weights. On held-out requests:")
    print_results("settings", results, bool(verdict.clients))
    print("Times are in ms, and simulated.")
    print(_advice(verdict, command) if command else "The defaults are as good; change nothing.")


def pool_set_line(settings: Settings, model: str | None) -> str:
    words = ["kvatlas", "pool", "set", "--model", model or "MODEL"]
    words += ["--admission", settings.admission]
    for name, value in asdict(settings.weights).items():
        if value == getattr(Weights(), name):
            continue
        is_price = name == "recompute_price"
        words += (
            ["--recompute-price", f"{value:g}"] if is_price else ["--weight", f"{name}={value:g}"]
        )
    return shlex.join(words)


def _advice(verdict: Verdict, command: str) -> str:
    before, after = verdict.by_default, verdict.result
    if verdict.clients:
        gain = f"finish {after.requests_per_hour / before.requests_per_hour:.2f}x the requests"
    else:
        gain = f"take {after.ttft_mean_s / before.ttft_mean_s:.2f}x the time to a first token"
    wait = ""
    if verdict.settings.admission not in (Admission.AUTO, Admission.OFF):
        wait = f" To refuse none, the gateway needs --max-wait-s {ceil(after.ttft_max_s)} or more."
    return f"These settings {gain}.{wait}\n\n{command}"
