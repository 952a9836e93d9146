import math
import random

import pytest

from tests.core.rig import Rig, only


def busy_rig(nodes):
    rig = Rig(nodes, capacity_tokens=10_000_000)
    rig.pool.estimates.averages.busy = 1.0
    return rig


def balance_ms(rig, prompt):
    placement = rig.choose(prompt, fallbacks=len(rig.nodes))
    return {o.node.id: o.cost.balance_ms for o in (placement.chosen, *placement.fallbacks)}


def test_a_cold_prompt_avoids_the_node_that_stored_beyond_its_share():
    rig = Rig(3, capacity_tokens=10_000_000)
    for name, tokens in [("n0", 20_000), ("n1", 19_000), ("n2", 60_000)]:
        rig.serve(rig.text(tokens), **only(name))
    assert {rig.choose(rig.text(4_096)).chosen.node.id for _ in range(20)} == {"n0", "n1"}


def test_a_later_turn_pays_nothing_for_balance():
    rig = busy_rig(2)
    history = rig.text(20_000)
    for name in rig.nodes:
        rig.store(name, history)
    rig.serve(rig.text(20_000), **only("n0"))
    costs = balance_ms(rig, history + rig.text(4_096))
    assert costs["n0"] == costs["n1"] == 0


@pytest.mark.parametrize("longest_ms", [100, 20_000])
def test_the_pool_learns_the_p90_of_its_first_tokens(longest_ms):
    rig, rng = Rig(1), random.Random(1)
    for _ in range(2_000):
        rig.serve(b"", ms=rng.uniform(0, longest_ms))
    assert rig.pool.estimates.averages.p90_ms == pytest.approx(0.9 * longest_ms, rel=0.1)


@pytest.mark.parametrize("absurd_ms", [1e-300, float("inf"), float("nan")])
def test_the_p90_recovers_from_absurd_reports(absurd_ms):
    rig = Rig(1)
    for ms in [absurd_ms] * 3_000 + [500] * 2_000:
        rig.book(b"")
        rig.pool.first_token(rig.booking_id, rig.now, ms)
        rig.pool.finish(rig.booking_id, rig.now)
    assert rig.pool.estimates.averages.p90_ms == pytest.approx(500, rel=0.1)


@pytest.mark.parametrize(
    ("tokens", "p90_ms", "busy", "tail_ms"),
    [
        (16_000, 2_500, 0.0, 0),
        (24_000, 2_000, 0.0, 4 * 400),
        (24_000, 2_000, 0.3, 2 * 400),
        (24_000, 2_000, 0.7, 0),
        (800_000, 2_500, 0.0, 4 * 7_500),
        (8_000, 10, 0.0, 0),
    ],
)
def test_the_tail_is_what_a_first_token_would_be_late_by(tokens, p90_ms, busy, tail_ms):
    rig = Rig(1)
    rig.pool.estimates.averages.p90_ms, rig.pool.estimates.averages.busy = p90_ms, busy
    assert rig.choose(rig.text(tokens)).chosen.cost.tail_ms == pytest.approx(tail_ms, abs=1)


def test_a_request_gives_up_some_cache_rather_than_be_late():
    rig = Rig(2)
    prompt = rig.text(8_000)
    rig.store("n0", prompt)
    rig.book(rig.text(15_000), **only("n0"))
    averages = rig.pool.estimates.averages
    averages.p90_ms, averages.busy = 10_000, 0.1
    assert rig.choose(prompt).chosen.node.id == "n0"
    averages.p90_ms = 1_000
    assert rig.choose(prompt).chosen.node.id == "n1"


def test_requests_that_wait_for_room_do_not_shorten_the_wait_of_the_next():
    rig = Rig(1, capacity_tokens=100_000)
    rig.book(rig.text(96_000))
    rig.pool.first_token(rig.booking_id, rig.now)
    prompt = rig.text(4_800)
    alone_ms = rig.choose(prompt).chosen.cost.queue_ms
    rig.book(rig.text(16))
    rig.now += 6
    assert rig.choose(prompt).chosen.cost.queue_ms == pytest.approx(alone_ms, abs=1)


def test_an_empty_cache_draws_no_prompt_to_another_zone():
    rig = busy_rig(0)
    for name in ("a1", "a2", "b1"):
        rig.add(name, zone=name[0])
    assert {rig.serve(rig.text(4_096), zone="a") for _ in range(40)} == {"a1", "a2"}


def test_costs_stay_finite_when_the_near_zone_has_stored_next_to_nothing():
    rig = busy_rig(0)
    for name, stored_tokens in [("a", 1e-320), ("b", 100_000)]:
        node = rig.add(name, zone=name)
        node.load.stored_tokens = stored_tokens
    placement = rig.choose(rig.text(4_096), zone="a", fallbacks=1)
    assert sum(placement.chosen.cost) < sum(placement.fallbacks[0].cost) < math.inf


@pytest.mark.parametrize("known_tokens", [0, 4_000])
def test_a_session_whose_cache_is_not_seen_is_not_moved_for_balance(known_tokens):
    rig = busy_rig(2)
    keys, homes = rig.text(known_tokens), set()
    for _ in range(5):
        request = rig.request(keys, session="s")
        request.tokens = 4_001
        placement = rig.pool.place(request, rig.pool.fleet.match(request), rig.now)
        rig.pool.finish(rig.booking_id, rig.now)
        homes.add(placement.chosen.node.id)
    assert len(homes) == 1
