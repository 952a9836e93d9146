"""Placement on engines that publish no events."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from kvatlas.policy import DefaultPolicy
from kvatlas_core.fleet.load import EngineLoad
from kvatlas_core.fleet.node import EngineInfo, Health, NodeInfo
from kvatlas_core.fleet.request import Request
from kvatlas_core.pool import Pool
from kvatlas_sim.replay import OURS, Simulation, replay
from kvatlas_sim.router import SimulatedRouter
from kvatlas_sim.setup import Setup
from kvatlas_sim.workloads import generate

MUTE, APPROXIMATE = NodeInfo(engine=EngineInfo(no_events=True)), Health(incomplete="approximate")
rng = Random(0)


def text(tokens):
    return rng.randbytes(tokens // 2)


@pytest.fixture
def pool():
    pool = Pool()
    for name in "abcd":
        pool.scraped(pool.fleet.add(name, MUTE, APPROXIMATE), EngineLoad(0, 0, 0, 64_000), 0)
    return pool


def place(pool, keys, name="r", finish=True):
    request = Request(keys, 2 * len(keys) + 1, booking_id=name)
    chosen = pool.place(request, pool.fleet.match(request), 0).chosen
    guessed = pool.bookings.get(name).expected_tokens
    if finish:
        pool.finish(name, 0)
    return chosen, guessed


def test_questions_follow_their_document_and_nothing_is_credited(pool):
    for document in [text(4096) for _ in range(8)]:
        first, _ = place(pool, document + text(160))
        second, guessed = place(pool, document + text(160))
        assert (second.node, second.cached_tokens, guessed) == (first.node, 0, 4096)
        assert pool.fleet.key_count(first.node) == 0


def test_load_spreads_although_all_share_a_system_prompt(pool):
    system = text(2048)
    nodes = Counter(place(pool, system + text(512), str(n), False)[0].node for n in range(80))
    assert len(nodes) == 4 and max(nodes.values()) <= 30


def test_a_guess_ends_when_the_cache_would_be_full_or_the_engine_was_down(pool):
    old, new = text(4096), text(4096)
    place(pool, old)
    for _ in range(200):
        place(pool, text(4096))
    assert place(pool, old)[1] == 0
    node = place(pool, new)[0].node
    pool.fleet.update(node, MUTE, Health(down="gone"))
    place(pool, text(64))
    pool.fleet.update(node, MUTE, APPROXIMATE)
    assert place(pool, new)[1] == 0


@pytest.mark.parametrize("workload", ["chat", "documents"])
def test_guessing_keeps_most_of_the_hits_that_events_give(workload):
    trace, setup = generate(workload, requests=800), Setup(nodes=4)
    router = SimulatedRouter(trace.block_size, setup, DefaultPolicy())
    simulation = Simulation(trace, replace(setup, event_delay_s=1e9), router)
    for node in router.pool.fleet.nodes.values():
        router.pool.fleet.update(node, MUTE, APPROXIMATE)
    guessed = simulation.run()
    assert guessed.hit_rate > 0.9 * replay(trace, setup, OURS).hit_rate
    assert guessed.busiest_node_share < 0.35
