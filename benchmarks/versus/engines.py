"""Plays a workload's events to a system, and checks its answers against the engines' caches."""

import time

from benchmarks.versus.workload import LAST_PROMPT, NODES
from tests.support.publisher import Publisher

_CATCH_UP_S = 120


def start_engines(stack):
    return [stack.enter_context(Publisher(replay=False)) for _ in range(NODES)]


def feed(system, workload):
    """Returns once the system's answers reflect the last batch."""
    started = time.monotonic()
    for count, (node, batch) in enumerate(workload.batches):
        if (early_s := started + count / workload.batches_per_s - time.monotonic()) > 0:
            time.sleep(early_s)
        system.engines[node].send_payload(batch)
    deadline = time.monotonic() + _CATCH_UP_S
    while system.overlap(LAST_PROMPT) != [1] * NODES:
        if time.monotonic() > deadline:
            raise SystemExit(f"Error: {system.name} did not take in all the events")
        time.sleep(0.05)


def check(system, workload):
    wrong = sum(system.overlap(tokens.tolist()) != held for tokens, held in workload.samples)
    if wrong:
        raise SystemExit(f"Error: {system.name} got {wrong} of {len(workload.samples)} wrong")
