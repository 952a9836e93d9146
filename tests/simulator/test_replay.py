import math
import random
from dataclasses import replace

import pytest

from kvatlas.policy import DefaultPolicy
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_sim.cache import pooled_hit_rate
from kvatlas_sim.callers import enough_for
from kvatlas_sim.capacity import highest_speedup
from kvatlas_sim.replay import OURS, POLICIES, Simulation, replay
from kvatlas_sim.router import SimulatedRouter
from kvatlas_sim.scheduler import Hardware
from kvatlas_sim.setup import Setup
from kvatlas_sim.trace import Row, build_trace
from kvatlas_sim.workloads import generate

# A step takes 10 ms, and 1 ms more for each 10 tokens that it prefills or 100 that it reloads.
ROUND = Hardware(
    cache_tokens=10_000,
    prefill_tokens_per_s=10_000,
    reload_tokens_per_s=100_000,
    step_s=0.01,
    context_s_per_token=0,
    chunk_tokens=1_000,
    doubling_tokens=math.inf,
)


def run(*requests, policy=OURS, nodes=1, speeds=(1.0,), **hardware):
    """Each request is (time, name of its text, tokens, output tokens)."""
    rows = [
        Row(time_s, random.Random(text).randbytes(tokens // 100 * 8), tokens, output)
        for time_s, text, tokens, output in requests
    ]
    return replay(build_trace(100, rows), Setup(nodes, replace(ROUND, **hardware), speeds), policy)


def test_a_long_prompt_is_prefilled_in_chunks_at_the_nodes_speed():
    assert run((0, "a", 2_500, 1)).ttft_mean_s == pytest.approx(0.28)
    assert run((0, "a", 2_500, 1), speeds=(2,)).ttft_mean_s == pytest.approx(0.14)


def test_a_repeated_prompt_recomputes_only_its_last_block():
    result = run((0, "a", 1_000, 1), (5, "a", 1_000, 1))
    assert (result.hit_rate, result.ttft_p50_s) == pytest.approx((0.45, 0.02))


def test_an_arrival_waits_for_one_decode_step_and_then_stalls_the_decoder():
    result = run((0, "a", 100, 101), (0.523, "b", 500, 1))
    assert result.ttft_p99_s == pytest.approx(0.007 + 0.06)
    assert result.itl_mean_s == pytest.approx((1 + 0.05) / 100)


def test_a_request_waits_until_pinned_blocks_come_free():
    result = run((0, "a", 1_000, 101), (0.2, "b", 1_000, 1), cache_tokens=2_000)
    assert result.ttft_p99_s == pytest.approx(1.11 - 0.2 + 0.11)


def test_the_cpu_tier_reloads_what_the_gpu_evicted():
    requests = (0, "a", 1_001, 1), (1, "b", 1_901, 1), (2, "a", 1_001, 1)
    assert run(*requests, cache_tokens=1_902).hit_rate == 0
    tiered = run(*requests, cache_tokens=1_902, cpu_cache_tokens=5_000)
    assert tiered.hit_rate == 1_000 / 3_903
    assert tiered.ttft_mean_s == pytest.approx((0.1201 + 0.2101 + 0.0201) / 3)


@pytest.mark.parametrize("policy", ["dynamo", "dynamo-s100", "llm-d", "sglang", "lmetric"])
def test_a_cache_aware_baseline_finds_a_cached_prompt_and_spreads_cold_ones(policy):
    requests = [(time_s, text, 1_001, 5) for time_s in (0, 9) for text in "abcd"]
    result = run(*requests, policy=policy, nodes=4)
    assert (result.hit_rate, result.busiest_node_share) == (4_000 / 8_008, 0.25)


def test_late_events_cost_hits():
    trace = generate("families", requests=600)
    prompt, late = (replay(trace, Setup(event_delay_s=s), OURS).hit_rate for s in (0, 60))
    assert late < prompt


@pytest.mark.parametrize("workload", ["families", "chat", "documents"])
def test_placement_comes_near_one_pooled_cache_and_repeats_exactly(workload):
    trace, setup = generate(workload, requests=800), Setup(4, Hardware(200_000))
    ours, blind = (replay(trace, setup, policy) for policy in (OURS, "round-robin"))
    assert ours.hit_rate > 0.9 * pooled_hit_rate(trace, 800_000) > blind.hit_rate
    assert ours.ttft_mean_s < blind.ttft_mean_s
    assert replay(trace, setup, OURS) == ours


@pytest.mark.parametrize("policy", POLICIES)
def test_empty_prompts_and_replies_are_served(policy):
    assert run((0, "a", 0, 0), (0, "a", 1, 0), policy=policy, nodes=2).ttft_p99_s < 0.03


@pytest.mark.parametrize("limit", [0.03, 1.0, 77.0])
def test_the_capacity_search_comes_within_one_percent(limit):
    assert limit / 1.01 <= highest_speedup(lambda speedup: speedup <= limit) <= limit


def test_the_capacity_search_ends_when_nothing_or_everything_holds():
    assert highest_speedup(lambda _: False) == 0
    assert highest_speedup(lambda _: True) == math.inf


def test_the_policy_does_not_learn_an_engines_hit_count_with_the_first_token():
    """Engines report usage only with the end of a reply."""
    found, setup = [], Setup(1, ROUND)

    class Spy(SimulatedRouter):
        def finish(self, run, node, now):
            found.append(self.pool.bookings.get(str(run.number)).found_tokens)
            super().finish(run, node, now)

    trace = build_trace(100, [Row(time_s, bytes(80), 1_000, 5) for time_s in (0, 5)])
    Simulation(trace, setup, Spy(100, setup, DefaultPolicy())).run()
    assert found == [None, None]


def test_prefill_gets_dearer_along_a_prompt():
    result = run((0, "a", 1_000, 1), doubling_tokens=1_000)
    assert result.ttft_mean_s == pytest.approx(0.01 + 0.1 * 1.5)


def test_a_client_sends_its_next_turn_a_think_time_after_the_reply():
    rows = [Row(0, b"", 900, 1, number // 2, think_s=0.3) for number in range(4)]
    result = replay(build_trace(100, rows), Setup(1, ROUND, clients=1), OURS)
    assert result.requests_per_hour == pytest.approx(4 * 3600 / (4 * 0.1 + 2 * 0.3))


def test_a_short_trace_is_repeated_with_other_text_until_every_client_has_work():
    trace = generate("agents", requests=60)
    longer = enough_for(trace, clients=20)
    assert len({job.conversation for job in longer.jobs}) >= 60
    assert pooled_hit_rate(longer, 2**60) == pytest.approx(pooled_hit_rate(trace, 2**60))


def test_admission_stops_the_collapse_of_agents_and_changes_nothing_at_light_load():
    trace = generate("agents", requests=1_200)

    def turns(clients, policy=OURS, mode=Admission.OFF):
        setup = Setup(2, Hardware(500_000), settings=Settings(admission=mode), clients=clients)
        return replay(trace, setup, policy).requests_per_hour

    assert turns(3, mode=Admission.AGENTS) == pytest.approx(turns(3), rel=0.02)
    assert turns(24, mode=Admission.AGENTS) > 1.3 * turns(24)
    assert turns(24, "thunderagent") > turns(24, "llm-d")


def test_a_batch_by_prefix_beats_the_least_work_first_which_beats_no_queue():
    rng = random.Random(1)
    documents = [rng.randbytes(8 * 40) for _ in range(60)] * 6
    rows = [Row(0, keys + rng.randbytes(8), 4_101, 5) for keys in rng.sample(documents, 360)]
    settings = Settings(admission=Admission.BATCH)
    setup = Setup(2, replace(ROUND, cache_tokens=30_000), settings=settings, clients=120)
    results = [replay(build_trace(100, rows), setup, p) for p in (OURS, "wspt", "llm-d")]
    assert results[0].hit_rate > results[1].hit_rate > results[2].hit_rate


def test_retention_keeps_documents_among_scans_and_does_nothing_for_other_routers():
    trace = generate("documents", requests=3_000)
    lru, ours, other, other_lru = (
        replay(trace, Setup(4, Hardware(eviction=eviction)), policy).hit_rate
        for policy, eviction in [
            (OURS, "lru"),
            (OURS, "priority"),
            ("llm-d", "priority"),
            ("llm-d", "lru"),
        ]
    )
    assert ours > lru + 0.05
    assert other == other_lru
