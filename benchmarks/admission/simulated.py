"""Each admission mode against published routers, in simulated time. Time held counts."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean, median

from benchmarks.harness.tables import print_table
from benchmarks.harness.workloads import cases, load, parser
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_sim.callers import enough_for
from kvatlas_sim.capacity import highest_speedup
from kvatlas_sim.queues import ThunderAgent, Wspt
from kvatlas_sim.replay import OURS, Simulation, new_router
from kvatlas_sim.scheduler import Hardware
from kvatlas_sim.setup import Setup

NODES = 8
LONGEST_CONVERSATION = 256_000
CLIENTS = (50, 75, 100, 125, 150, 200)  # among which plain routing peaks
TUNED = {"wspt": (Wspt, (1_024, 4_096, 16_384)), "thunderagent": (ThunderAgent, (15, 60, 240))}
DEADLINE_S = 5.0
PATIENT_S = 600.0  # as the guide advises for agents


def simulate(trace, name, speedup=1.0, cache_tokens=480_000, setting=None, **options):
    """`name` is a baseline, or one of our modes."""
    mode = Admission(name) if name in [*Admission] else None
    settings = Settings(admission=mode or Admission.OFF)
    setup = Setup(NODES, Hardware(cache_tokens), settings=settings, **options)
    if setting:
        router = TUNED[name][0](trace.block_size, setup.seed, setting)
    else:
        router = new_router(OURS if mode else name, trace.block_size, setup)
    simulation = Simulation(trace, setup, router, speedup)
    return simulation.run(), simulation


def at_its_best(trace, name, **options):
    settings = TUNED[name][1] if name in TUNED else [None]
    results = (simulate(trace, name, setting=setting, **options)[0] for setting in settings)
    return max(results, key=lambda result: result.requests_per_hour)


def agents(source, seed):
    whole = load(source, seed, 970_000)
    long = {job.conversation for job in whole.jobs if job.tokens > LONGEST_CONVERSATION}
    trace = whole._replace(jobs=[job for job in whole.jobs if job.conversation not in long])

    def runner(clients):
        options = {"cache_tokens": 970_000, "clients": clients, "seed": seed}
        return partial(at_its_best, enough_for(trace, clients), **options)

    plain = {clients: runner(clients)("off") for clients in CLIENTS}
    peak = max(plain, key=lambda clients: plain[clients].requests_per_hour)
    run = runner(2 * peak)
    names = ["agents", "auto", "off", "llm-d", "dynamo-s100", "wspt", "thunderagent"]
    return {
        **{f"{name}, twice the peak": (2 * peak, run(name)) for name in names},
        "auto with patient callers, twice the peak": (2 * peak, run("auto", wait_s=PATIENT_S)),
        "off, at its peak": (peak, plain[peak]),
        "off, light": (CLIENTS[0], plain[CLIENTS[0]]),
        "agents, light": (CLIENTS[0], runner(CLIENTS[0])("agents")),
    }


def batch(seed):
    run = partial(at_its_best, load("questions", seed, 480_000), clients=1_024, seed=seed)
    return {name: (1_024, run(name)) for name in ("batch", "auto", "off", "llm-d", "wspt")}


def overload(case, seed):
    trace = load(case.source, seed, case.cache_tokens)
    run = partial(simulate, trace, seed=seed, wait_s=DEADLINE_S)
    full = highest_speedup(lambda x: run("off", x)[0].ttft_p90_s <= case.p90_s, case.start)
    found = {}
    for name in ("fair", "off"):
        result, simulation = run(name, 2 * full)
        in_time = sum(seconds <= DEADLINE_S for seconds in simulation.ttfts) / len(trace.jobs)
        refused_s = simulation.refused_after_s or [0.0]
        found[name] = in_time, result.refused_share, median(refused_s), result.ttft_max_s
    return found


def print_closed_loop(title, runs):
    def row(name):
        clients, results = zip(*(run[name] for run in runs), strict=True)
        figures = ("requests_per_hour", ",.0f"), ("hit_rate", ".0%"), ("ttft_p50_s", ".1f")
        figures += ("ttft_p90_s", ",.0f"), ("ttft_max_s", ",.0f")
        cells = [
            format(fmean(getattr(r, figure) for r in results), form) for figure, form in figures
        ]
        return [name, f"{fmean(clients):,.0f}", *cells]

    header = [title, "Clients", "An hour", "Hits", "First token p50, s", "p90", "Worst"]
    print_table(header, map(row, runs[0]))
    print(flush=True)


def main():
    flags = parser(__doc__).parse_args()
    with ProcessPoolExecutor(flags.workers) as workers:

        def each_seed(measure, *arguments):
            return list(workers.map(partial(measure, *arguments), flags.seeds))

        title = "Coding agents" if flags.coding else "Generated agents"
        print_closed_loop(title, each_seed(agents, flags.coding or "agents"))
        print_closed_loop("Shuffled questions", each_seed(batch))
        if flags.mooncake:
            runs, forms = each_seed(overload, cases(flags)[0]), (".1%", ".1%", ".1f", ",.0f")
            header = ["Mooncake at twice its capacity", "Within 5 s", "Refused", "After, median s"]
            rows = (
                [name, *map(format, map(fmean, zip(*(r[name] for r in runs), strict=True)), forms)]
                for name in runs[0]
            )
            print_table([*header, "Worst, s"], rows)


if __name__ == "__main__":
    main()
