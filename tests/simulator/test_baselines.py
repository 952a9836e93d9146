"""Each baseline's costs, against its published formula worked out by hand."""

import random

import pytest

from kvatlas_core.fleet.load import EngineLoad
from kvatlas_core.fleet.node import NodeInfo
from kvatlas_core.fleet.request import Request
from kvatlas_core.index.planes import Group, Tier
from kvatlas_sim.baselines import BASELINES, Pins
from kvatlas_sim.router import BaselineRouter
from kvatlas_sim.scheduler import Run
from kvatlas_sim.trace import Row, build_trace

BLOCK = 100


def job(text, blocks):
    keys = random.Random(text).randbytes(blocks * 8)
    return build_trace(BLOCK, [Row(0, keys, blocks * BLOCK + 50, 1)]).jobs[0]


def costs(policy, cached_blocks=6, tier=Tier.GPU, bookings=1):
    """Of a 1,050-token prompt on two nodes of 10,000 tokens.

    The first caches its start, and has `bookings` other prompts of 2,050 tokens to prefill.
    """
    pins = Pins()
    baseline = BASELINES[policy](0, pins)
    router = BaselineRouter(BLOCK, baseline, pins)
    pool = router.pool
    busy, idle = (pool.fleet.add(name, NodeInfo(groups=(Group(),))) for name in "ab")
    for node in (busy, idle):
        pool.scraped(node, EngineLoad(capacity_tokens=10_000), 0)
    for number in range(bookings):
        router.place(Run(number, job(number, 20), 0), 0, only=busy)
    new = job("new", 10)
    pool.fleet.index.add(busy.slot, tier, 0, new.keys[: cached_blocks * 8])
    request, pins.path = Request(new.keys, new.tokens), new.path
    eligible = pool.placer.filter(request)
    return baseline.costs(pool.placer.cost(request, pool.fleet.match(request), eligible, 0))


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("least-loaded", [1, 0]),
        ("dynamo", [(20.5 + 10.5 - 6) + 30, 10.5 + 10]),
        ("dynamo-s100", [100 * (20.5 + 10.5 - 6) + 30, 100 * 10.5 + 10]),
        ("llm-d", [-(3 * 600 / 1_050 + 2 * 0.8 + 2 * 0), -(3 * 0 + 2 * 1 + 2 * 1)]),
        ("llm-d-affinity", [2_050 + 450, 1_050]),
        ("lmetric", [(2_050 + 450) * 2, 1_050 * 1]),
    ],
)
def test_a_baseline_costs_nodes_by_its_formula(policy, expected):
    assert costs(policy) == pytest.approx(expected)


def test_dynamo_credits_a_cpu_block_with_three_quarters_of_a_hit():
    assert costs("dynamo", tier=Tier.CPU)[0] == pytest.approx(20.5 + 10.5 - 0.75 * 6 + 30)


@pytest.mark.parametrize(
    ("cached_blocks", "bookings", "stays"), [(4, 64, True), (4, 65, False), (3, 1, False)]
)
def test_sglang_keeps_to_a_good_match_until_out_of_balance(cached_blocks, bookings, stays):
    busy, idle = costs("sglang", cached_blocks, bookings=bookings)
    assert (busy < idle) == stays


@pytest.mark.parametrize(("bookings", "stays"), [(87, True), (88, False)])
def test_llm_d_keeps_to_a_warm_node_until_a_cold_one_would_start_18_s_sooner(bookings, stays):
    busy, idle = costs("llm-d-affinity", cached_blocks=9, bookings=bookings)
    assert (busy < idle) == stays
