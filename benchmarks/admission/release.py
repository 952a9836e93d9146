"""The CPU of one release with 10,000 requests held, against that with 100."""

import random
import time
from functools import partial
from statistics import median

from benchmarks.harness.tables import print_table
from kvatlas_core.fleet.node import NodeInfo
from kvatlas_core.fleet.request import Request
from kvatlas_core.index.planes import Group
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_core.pool import Pool

ROUNDS = 1_500


def releases_us(mode, held, tenants):
    """One node serves a request at a time, and a new one takes the place of each."""
    pool, rng = Pool(), random.Random(1)
    pool.placer.settings = Settings(admission=mode)
    pool.fleet.add("n", NodeInfo(groups=(Group(),)))
    documents = [rng.randbytes(8 * 256) for _ in range(held // 4)]

    def ask(number, now):
        request = Request(rng.choice(documents) + rng.randbytes(8 * 128), 6_145)
        request.wait_s = 86_400
        request.booking_id, request.tenant = str(number), str(rng.randrange(tenants))
        match = partial(pool.fleet.match, request)
        pool.admit(request, match(), match, now)

    for number in range(held + 1):
        ask(number, 0.0)
    running = "0"
    for number in range(ROUNDS):
        now = number / 1_000
        pool.first_token(running, now)
        pool.finish(running, now)
        began = time.thread_time()
        outcomes = pool.queue.release(now)
        while pool.queue.has_more:
            outcomes += pool.queue.release(now)
        yield (time.thread_time() - began) * 1e6
        (outcome,) = outcomes
        running = outcome.queued.request.booking_id
        ask(held + 1 + number, now)


def main():
    rows = []
    for mode in (Admission.FAIR, Admission.AGENTS, Admission.BATCH):
        for tenants in (1, 5_000):
            pairs = list(zip(*(releases_us(mode, n, tenants) for n in (100, 10_000)), strict=True))
            few, many = map(median, zip(*pairs, strict=True))
            rows.append([mode, f"{tenants:,}", f"{few:.0f}", f"{many:.0f}", f"{many / few:.2f}"])
    print_table(["Mode", "Tenants", "100 held, µs", "10,000 held", "Ratio"], rows)


if __name__ == "__main__":
    main()
