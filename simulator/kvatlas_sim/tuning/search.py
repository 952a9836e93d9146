"""Chooses an admission mode, searches for weights, and keeps only what wins on held-out requests.

In an open loop the aim is the mean time to first token. In a closed loop it is the requests
finished in an hour, since there slow replies mean fewer requests.
"""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from math import log
from statistics import fmean
from types import ModuleType
from typing import NamedTuple

from kvatlas import SetupError
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_core.placement.weights import Weights
from kvatlas_sim.replay import OURS, Result, replay
from kvatlas_sim.setup import Setup
from kvatlas_sim.trace import Trace
from kvatlas_sim.tuning.bench import Bench, TuningRun
from kvatlas_sim.tuning.parts import by_conversation, by_time, pace_of

Progress = Callable[[str, float], None]  # the stage, and the share of the work that is done

_RANGE = 8.0  # each weight is tried from default / _RANGE to default * _RANGE
_CANDIDATES, _REPEATS = 3, 2
_MANY_CLIENTS, _FEWEST_NODES = 128, 4
# A closed loop checks the queue less often, since that is most of a replay's work.
_RELEASE_INTERVAL_S = 0.5
# A simpler admission mode is preferred if its cost is within this factor of the best.
_PLAINER_WITHIN = 1.02
# A fleet is too busy for a trace's own times if the median TTFT is this share of the time between
# turns.
_HELD_UP_SHARE = 0.1
# What new settings must gain in every repeat, and how much they may worsen the 99th percentile.
_LEAST_GAIN = 1.05
_FASTER, _FASTER_S = 1.1, 0.01
_SLOWER_P99 = 1.25


@dataclass(frozen=True)
class TuningBudget:
    trials: int = 48
    # The total time. The admission modes are tried and judged even if it runs out.
    seconds: float = 180
    requests: int = 4000  # in each part


class Verdict(NamedTuple):
    settings: Settings  # the defaults, if nothing is clearly better
    result: Result  # this and `by_default` are measured on the held-out part
    by_default: Result
    clients: int
    # How many nodes were simulated. A large closed loop is scaled down, along with its clients.
    nodes: int
    trials: int


def load_optimiser() -> ModuleType:
    try:
        import optuna
    except ImportError:
        raise SetupError("tuning needs the `tune` extra: pip install '.[tune]'") from None
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna


def tune(
    trace: Trace, setup: Setup, speedup: float, budget: TuningBudget, progress: Progress
) -> Verdict:
    deadline = time.monotonic() + budget.seconds
    progress("Trying admission modes", 0)
    if not setup.clients and (clients := _waiting_clients(trace, setup, speedup, budget)):
        setup, speedup = replace(setup, clients=clients), 1.0
    clients, closed = setup.clients, bool(setup.clients)
    if closed:
        setup = replace(_affordable(setup), release_interval_s=_RELEASE_INTERVAL_S)
        parts = by_conversation(trace, budget.requests, setup.clients)
    else:
        parts = by_time(trace, budget.requests)

    with Bench(parts, setup, speedup) as bench:
        # Batch mode suits independent requests, not the turns of conversations.
        unsuited = Admission.BATCH if pace_of(trace) else None
        modes = [Settings(admission=mode) for mode in Admission if mode is not unsuited]
        began = time.monotonic()
        costs = [_cost(result, closed) for result in bench.results(map(TuningRun, modes))]
        # Reserve time for judging the candidates.
        deadline -= (time.monotonic() - began) / len(modes) * _CANDIDATES * _REPEATS
        mode, cost = next(
            each
            for each in zip(modes, costs, strict=True)
            if each[1] <= _PLAINER_WITHIN * min(costs)
        )
        weights, trials = _search(bench, setup, mode, cost, budget.trials, deadline, progress)

        progress("Judging on held-out requests", 0.9)
        # Candidates go from simple to complex, and each must clearly beat the best before it.
        candidates = [Settings()]
        for settings in mode, replace(mode, weights=weights):
            if settings not in candidates:
                candidates.append(settings)
        results = bench.results(
            TuningRun(each, True, n) for each in candidates for n in range(_REPEATS)
        )
    repeats = [results[at : at + _REPEATS] for at in range(0, len(results), _REPEATS)]
    best = 0
    for number in range(1, len(candidates)):
        if is_clearly_better(repeats[number], repeats[best], closed):
            best = number
    result, by_default = _mean(repeats[best]), _mean(repeats[0])
    return Verdict(candidates[best], result, by_default, clients, setup.nodes, trials)


def is_clearly_better(ours: list[Result], theirs: list[Result], closed_loop: bool) -> bool:
    """Whether `ours` wins by a margin in every repeat, and its worst beats the best of `theirs`."""
    if max(_cost(r, closed_loop) for r in ours) >= min(_cost(r, closed_loop) for r in theirs):
        return False
    pairs = list(zip(ours, theirs, strict=True))
    if closed_loop:
        return all(a.requests_per_hour >= _LEAST_GAIN * b.requests_per_hour for a, b in pairs)
    return _mean(ours).ttft_p99_s <= _SLOWER_P99 * _mean(theirs).ttft_p99_s and all(
        a.ttft_mean_s <= min(b.ttft_mean_s / _FASTER, b.ttft_mean_s - _FASTER_S) for a, b in pairs
    )


def _waiting_clients(trace: Trace, setup: Setup, speedup: float, budget: TuningBudget) -> int:
    """How many closed-loop clients to replay with, or 0 to keep the trace's own times.

    In a busy fleet, those times would send a turn before the previous reply has arrived.
    """
    if not (pace := pace_of(trace)):
        return 0
    result = replay(by_time(trace, budget.requests).search, setup, OURS, speedup)
    if result.ttft_p50_s < _HELD_UP_SHARE * pace.gap_s:
        return 0
    # A speedup means more callers, not callers who think faster.
    return max(round(pace.at_once * speedup), 1)


def _affordable(setup: Setup) -> Setup:
    """Scale down a fleet with many clients, since each needs several conversations to replay."""
    nodes = max(setup.nodes * _MANY_CLIENTS // setup.clients, _FEWEST_NODES, len(setup.speeds))
    if nodes >= setup.nodes:
        return setup
    return replace(setup, nodes=nodes, clients=round(setup.clients * nodes / setup.nodes))


def _search(
    bench: Bench,
    setup: Setup,
    start: Settings,
    start_cost: float,
    most_trials: int,
    deadline: float,
    progress: Progress,
) -> tuple[Weights, int]:
    """The best weights, if they gain enough on the search part, and how many sets were tried."""
    optuna, defaults = load_optimiser(), asdict(start.weights)
    if setup.hardware.eviction != "priority":
        del defaults["retention"]
    space = {
        name: optuna.distributions.FloatDistribution(value / _RANGE, value * _RANGE, log=True)
        for name, value in defaults.items()
    }
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=setup.seed % 2**32))
    first = optuna.trial.create_trial(params=defaults, distributions=space, value=log(start_cost))
    study.add_trial(first)
    began, tried = time.monotonic(), 0
    while tried < most_trials and (now := time.monotonic()) < deadline:
        done = max(tried / most_trials, (now - began) / (deadline - began))
        progress("Searching for weights", 0.1 + 0.8 * done)
        trials = [study.ask(space) for _ in range(min(bench.workers, most_trials - tried))]
        runs = [TuningRun(replace(start, weights=_rounded(trial.params))) for trial in trials]
        for trial, result in zip(trials, bench.results(runs), strict=True):
            study.tell(trial, log(_cost(result, bool(setup.clients))))
        tried += len(trials)
    gained = study.best_value < log(start_cost / _LEAST_GAIN)
    return _rounded(study.best_params) if gained else start.weights, tried


def _rounded(weights: dict[str, float]) -> Weights:
    """Round the weights as they will be printed, so that the printed ones are those tested."""
    return Weights(**{name: float(f"{value:.2g}") for name, value in weights.items()})


def _cost(result: Result, closed_loop: bool) -> float:
    return 1 / result.requests_per_hour if closed_loop else result.ttft_mean_s


def _mean(results: list[Result]) -> Result:
    return Result(*map(fmean, zip(*results, strict=True)))
