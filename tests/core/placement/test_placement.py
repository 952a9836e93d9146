import random
from collections import Counter

import pytest

from kvatlas_core.fleet.node import Role
from kvatlas_core.index.planes import Tier
from kvatlas_core.placement.filters import NoCandidatesError
from kvatlas_core.placement.history import MAX_TURNS
from kvatlas_core.placement.settings import Settings
from kvatlas_core.placement.weights import Weights
from tests.core.rig import Rig, only


@pytest.mark.parametrize("nodes", [2, 8, 200])
def test_in_an_idle_pool_one_more_grain_of_overlap_wins(nodes):
    rig, rng = Rig(nodes), random.Random(2)
    for _ in range(200):
        prompt = rig.text(2048)
        best, second = rng.sample(list(rig.nodes), 2)
        grains = rng.randint(1, 128)
        rig.store(best, prompt[: grains * 8])
        rig.store(second, prompt[: (grains - 1) * 8])
        assert rig.serve(prompt, ms=rng.choice([0.1, 0.3, 1, 2, 3, 4, 0.2, 30])) == best


def test_a_faster_tier_wins_even_when_every_node_can_reload():
    rig = Rig(100)
    prompt = rig.text(512)
    for name in rig.nodes:
        rig.store(name, prompt, Tier.EXTERNAL)
    rig.store("n70", prompt, Tier.CPU)
    rig.store("n90", prompt)
    placement = rig.place(prompt, fallbacks=2)
    offers = [placement.chosen, *placement.fallbacks]
    assert [offer.node.id for offer in offers[:2]] == ["n90", "n70"]
    assert [offer.cost.reload_ms for offer in offers] == pytest.approx([0, 512 / 150, 512 / 20])


def test_cold_prompts_stay_in_the_callers_zone_until_it_is_busy():
    rig = Rig(0)
    for zone in "ab":
        rig.add(f"{zone}1", zone=zone), rig.add(f"{zone}2", zone=zone)
    assert {rig.serve(rig.text(512), zone="a") for _ in range(20)} == {"a1", "a2"}
    assert [rig.book(rig.text(512), zone="a")[0] for _ in range(4)] == list("aabb")


def test_a_changed_zone_latency_counts_at_once():
    rig = Rig(0)
    rig.add("far", zone="b")
    assert rig.choose(b"", zone="a").chosen.cost.network_ms == 2
    rig.pool.placer.settings = Settings(zone_latencies={frozenset("ab"): 40})
    assert rig.choose(b"", zone="a").chosen.cost.network_ms == 40


def test_a_node_without_kv_room_loses_despite_its_cache():
    rig = Rig(2, capacity_tokens=20_000)
    prompt = rig.text(8_000)
    rig.store("n0", prompt[: len(prompt) // 2])
    assert rig.choose(prompt).chosen.node.id == "n0"
    rig.scrape("n0", kv_usage=0.99, capacity_tokens=20_000)
    assert rig.choose(prompt).chosen.node.id == "n1"


def test_the_wait_for_room_is_at_least_one_of_the_long_requests_that_hold_it():
    rig = Rig(1, capacity_tokens=100_000)
    for seconds in [1, 1, 1, 37] * 500:
        rig.book(b"")
        rig.pool.first_token(rig.booking_id, rig.now)
        rig.now += seconds
        rig.pool.finish(rig.booking_id, rig.now)
    rig.book(rig.text(96_000))
    rig.pool.first_token(rig.booking_id, rig.now)
    assert rig.choose(rig.text(3_200)).chosen.cost.queue_ms == 0
    residual_s = (3 + 37**2) / (3 + 37) / 2
    wait_ms = rig.choose(rig.text(4_800)).chosen.cost.queue_ms
    assert wait_ms == pytest.approx(residual_s * 1000, rel=0.01)


def test_a_prompt_goes_where_it_can_fit_however_long_the_queue():
    rig = Rig(2)
    rig.scrape("n0", capacity_tokens=10_000)
    rig.scrape("n1", waiting=100, capacity_tokens=100_000)
    assert rig.book(rig.text(11_000)) == "n1"


def test_the_share_cap_sends_no_prompt_where_it_cannot_fit():
    rig = Rig(2)
    rig.scrape("n0", capacity_tokens=2_000_000)
    rig.scrape("n1", capacity_tokens=8_000)
    assert {rig.book(rig.text(16_000)) for _ in range(20)} == {"n0"}


@pytest.mark.parametrize(
    "change",
    [
        lambda rig, node: rig.pool.fleet.set_versions(frozenset(), {"sql": 1}),
        lambda rig, node: rig.pool.fleet.update(node, node.info._replace(version="2"), node.health),
        lambda rig, node: rig.set_health("n0", silent=True),
    ],
)
def test_an_open_booking_earns_no_credit_after_its_weights_or_its_node_are_doubted(change):
    rig = Rig(1)
    prompt = rig.text(1600)
    rig.book(prompt, lora="sql")
    assert rig.choose(prompt, lora="sql").chosen.cached_tokens == 1600
    change(rig, rig.nodes["n0"])
    assert rig.choose(prompt, lora="sql").chosen.cached_tokens == 0
    rig.pool.drop_bookings()


def test_load_that_bypasses_the_pool_counts_but_bookings_do_not_count_twice():
    rig = Rig(2)
    for _ in range(3):
        rig.book(rig.text(512), **only("n0"))
    before = rig.choose(b"", **only("n0")).chosen.cost
    rig.scrape("n0", running=1, waiting=2)
    assert rig.choose(b"", **only("n0")).chosen.cost == before
    rig.scrape("n1", running=5, waiting=10)
    assert rig.book(rig.text(512)) == "n0"


def test_a_queue_drains_with_time_but_not_fully_until_it_is_reported():
    rig = Rig(1)
    rig.book(rig.text(10_000))
    booking_id, queues = rig.booking_id, []
    for seconds in (0, 0.5, 60):
        rig.now += seconds
        queues.append(rig.choose(b"").chosen.cost.queue_ms)
    assert queues == pytest.approx([1000, 500, 400], abs=1)
    rig.pool.first_token(booking_id, rig.now)
    assert rig.choose(b"").chosen.cost.queue_ms == 0


def test_a_small_booking_that_is_never_reported_soon_stops_repelling_large_prompts():
    rig = Rig(1)
    rig.book(rig.text(16))
    prompt = rig.text(4_000)
    assert rig.choose(prompt).chosen.cost.sharing_ms > 300
    rig.now += 6
    cost = rig.choose(prompt).chosen.cost
    assert cost.queue_ms + cost.sharing_ms < 1


def test_a_session_sticks_without_events_until_moving_is_cheaper():
    rig = Rig(8)
    homes = {session: rig.serve(rig.text(512), session=session) for session in "abcdefgh"}
    assert len(set(homes.values())) > 1
    for session, home in homes.items():
        assert rig.serve(rig.text(1024), session=session) == home
    for _ in range(3):
        rig.book(rig.text(4096), **only(homes["a"]))
    moved = rig.serve(rig.text(1024), session="a")
    rig.pool.drop_bookings()
    assert homes["a"] != moved == rig.serve(rig.text(1024), session="a")


def test_a_session_leaves_a_node_that_drains_or_lacks_its_history():
    rig = Rig(3)
    history = rig.text(1024)
    rig.serve(history, session="s", **only("n0"))
    rig.store("n1", history)
    assert rig.serve(history, session="s") == "n1"
    rig.set_health("n1", drained=True)
    assert rig.serve(history, session="s") != "n1"


def test_sessions_without_tokens_spread_over_an_idle_fleet():
    rig = Rig(4)
    counts = Counter(rig.serve(b"", session=str(number)) for number in range(200))
    assert len(counts) == 4
    assert max(counts.values()) < 0.35 * 200


def test_the_oldest_sessions_are_forgotten():
    rig = Rig(1)
    history = rig.pool.placer.history
    for number in range(MAX_TURNS + 10):
        history.record(rig.request(b"", session=str(number)), rig.nodes["n0"])
    last = [history.last_turn(rig.request(b"", session=name), 0) for name in ("9", "10")]
    assert last == [None, ("n0", 1)]


def test_conversations_stay_on_a_node_whose_index_cannot_show_them():
    rig = Rig(4)
    for name in rig.nodes:
        rig.set_health(name, incomplete="attached late")
    system = rig.text(2_048)
    for _ in range(10):
        history, homes = system, set()
        for _ in range(4):
            history += rig.text(256)
            homes.add(rig.serve(history))
        assert len(homes) == 1


@pytest.mark.parametrize("shared_tokens", [0, 512])
def test_a_ninth_node_takes_about_a_ninth_of_the_families(shared_tokens):
    rig = Rig(8)
    shared = rig.text(shared_tokens)
    families = [shared + rig.text(1024) for _ in range(900)]
    for name in rig.nodes:
        rig.store(name, shared)
    before = [rig.serve(family + rig.text(64)) for family in families]
    rig.add("new")
    rig.store("new", shared)
    after = [rig.serve(family + rig.text(64)) for family in families]
    moved = sum(old != new for old, new in zip(before, after, strict=True))
    assert max(Counter(before).values()) < 1.3 * 900 / 8
    assert 70 < after.count("new") <= moved < 170


def test_a_cold_fleet_balances_like_a_load_balancer():
    rig = Rig(8)
    assert set(Counter(rig.book(rig.text(1024)) for _ in range(80)).values()) == {10}


@pytest.mark.parametrize(
    ("system", "message", "capacity"), [(512, 2048, 0), (2048, 256, 16_000), (128, 64, 4_000)]
)
def test_new_conversations_spread_over_an_idle_fleet(system, message, capacity):
    rig = Rig(4, capacity)
    shared = rig.text(system)
    counts = Counter(rig.serve(shared + rig.text(message), store=True) for _ in range(200))
    assert len(counts) == 4
    assert max(counts.values()) < 0.35 * 200


def test_a_first_block_that_every_prompt_shares_leaves_no_node_unused():
    rig = Rig(16)
    shared = rig.text(512)
    assert len({rig.serve(shared + rig.text(2048), store=True) for _ in range(200)}) == 16


def test_a_conversation_stays_with_its_history_under_cache_pressure():
    rig = Rig(4, capacity_tokens=100_000)
    history, homes = b"", set()
    for _ in range(40):
        history += rig.text(2048)
        homes.add(rig.serve(history, store=True))
    assert len(homes) == 1


@pytest.mark.parametrize(
    ("in_flight", "least", "most"), [(1, 1, 1), (3, 1, 1), (12, 2, 2), (60, 2, 4)]
)
def test_a_hot_prefix_gets_only_the_copies_that_its_load_needs(in_flight, least, most):
    rig = Rig(8)
    prefix, running, used = rig.text(4096), [], set()
    rig.store("n0", prefix)
    for _ in range(400):
        name = rig.book(prefix + rig.text(32))
        rig.pool.first_token(rig.booking_id, rig.now)
        rig.store(name, prefix)
        used.add(name)
        running.append(rig.booking_id)
        if len(running) == in_flight:
            rig.pool.finish(running.pop(0), rig.now)
    assert least <= len(used) <= most


@pytest.mark.parametrize("tokens", [64, 2_048, 100_000])
@pytest.mark.parametrize("cached", [False, True])
def test_a_burst_on_one_prefix_reaches_every_node(tokens, cached):
    rig = Rig(8)
    prefix = rig.text(tokens)
    rig.store("n0", prefix if cached else b"")
    assert len({rig.book(prefix) for _ in range(480)}) == 8


@pytest.mark.parametrize("max_share", [0.6, 0.4])
def test_under_load_no_node_takes_more_than_its_share(max_share):
    rig = Rig(0)
    rig.add("near", zone="a"), rig.add("far1", zone="b"), rig.add("far2", zone="b")
    rig.pool.placer.settings = Settings(max_share=max_share, cross_zone_ms=1e6)
    placements = [rig.place(rig.text(64), zone="a") for _ in range(300)]
    counts = Counter(placement.chosen.node.id for placement in placements)
    assert max_share - 0.03 < counts["near"] / 300 <= max_share
    assert f"near already takes {max_share:.0%} of arrivals" in {p.reason for p in placements}
    assert rig.book(b"", **only("near")) == "near"


def test_a_pair_prefills_where_the_cache_is_and_decodes_where_it_is_quiet():
    rig = Rig(0)
    for name in ("p0", "p1", "d0", "d1"):
        rig.add(name, role=Role.PREFILL if name[0] == "p" else Role.DECODE)
    prompt = rig.text(2048)
    rig.store("p1", prompt)
    pairs = [rig.place(prompt, pair=True) for _ in range(2)]
    assert [pair.chosen.node.id for pair in pairs] == ["p1", "p1"]
    assert {pair.decode.node.id for pair in pairs} == {"d0", "d1"}
    rig.pool.first_token(rig.booking_id, rig.now)
    assert [node.load.bookings for node in rig.nodes.values()] == [0, 1, 1, 1]
    with pytest.raises(NoCandidatesError, match="ask for a pair"):
        rig.place(prompt)


def test_a_pair_avoids_a_version_that_nothing_decodes():
    rig = Rig(0)
    rig.add("old", role=Role.PREFILL, version="1"), rig.add("new", role=Role.PREFILL, version="2")
    rig.add("decoder", role=Role.DECODE, version="2")
    prompt = rig.text(2048)
    rig.store("old", prompt)
    assert rig.book(prompt, pair=True) == "new"


def test_explaining_agrees_with_placing_and_changes_nothing():
    def terms(offers):
        return [(offer.node, offer.cached_tokens, offer.cost) for offer in offers]

    rig, rng = Rig(6, capacity_tokens=60_000), random.Random(3)
    families = [rig.text(rng.randint(16, 4_000)) for _ in range(5)]
    for _ in range(100):
        prompt = rng.choice(families) + rig.text(rng.randint(0, 500))
        request = rig.request(prompt, fallbacks=5)
        match = rig.pool.fleet.match(request)
        arrival = rig.arrival(request)
        offers = [arrival.offer(node) for node in rig.nodes.values()]
        explained = rig.pool.placer.choose(arrival)
        placed = rig.pool.place(request, match, rig.now)
        shown = terms([explained.chosen, *explained.fallbacks])
        assert terms([placed.chosen, *placed.fallbacks]) == shown
        assert (placed.reason, placed.prestage) == (explained.reason, explained.prestage)
        assert set(shown) == set(terms(offers))
        totals = [sum(offer.cost) for offer in explained.fallbacks]
        assert totals == sorted(totals)


def test_abandoned_bookings_leave_no_load_once_their_leases_end():
    rig = Rig(4, capacity_tokens=100_000)
    for number in range(400):
        rig.book(rig.text(256), pair=number % 2 == 0, lease_s=5)
    rig.now += 5.2
    while rig.pool.expire(rig.now):
        pass
    placement = rig.choose(b"", fallbacks=3)
    costs = [offer.cost for offer in (placement.chosen, *placement.fallbacks)]
    assert {(cost.queue_ms, cost.decode_ms) for cost in costs} == {(0, 0)}
    assert (len(rig.pool.bookings), rig.pool.bookings.queues) == (0, 0)


def test_bookings_follow_a_node_to_its_new_slot_and_end_with_a_removed_one():
    rig = Rig(2)
    rig.book(rig.text(4096), **only("n0"))
    booking_id, node = rig.booking_id, rig.nodes["n0"]
    rig.pool.fleet.clear(node)
    assert rig.choose(b"", **only("n0")).chosen.cost.queue_ms > 400
    rig.pool.fleet.remove(node)
    rig.add("heir")
    rig.book(rig.text(4096), **only("heir"))
    rig.pool.finish(booking_id, rig.now)
    assert rig.choose(b"", **only("heir")).chosen.cost.queue_ms > 400


def test_a_weight_scales_its_own_term_and_no_other():
    rig = Rig(1, capacity_tokens=100_000)
    rig.book(rig.text(40_000))
    prompt = rig.text(4_000)
    before = rig.choose(prompt).chosen.cost
    rig.pool.placer.settings = Settings(weights=Weights(crowding=3 * Weights().crowding))
    assert before.crowding_ms > 0
    after = before._replace(crowding_ms=3 * before.crowding_ms)
    assert rig.choose(prompt).chosen.cost == pytest.approx(after)


def test_nodes_that_are_not_costed_in_full_could_not_have_been_among_the_cheapest():
    rig, rng = Rig(70, capacity_tokens=60_000), random.Random(4)
    families = [rig.text(rng.randint(16, 8_000)) for _ in range(8)]
    for _ in range(600):
        prompt, name = rng.choice(families) + rig.text(rng.randint(0, 3_000)), rng.randrange(70)
        arrival = rig.arrival(rig.request(prompt))
        cheapest = [sum(arrival.cost(node)) for node in arrival.cheapest(1) + arrival.cheapest(4)]
        every = sorted(sum(arrival.cost(node)) for node in arrival.nodes)
        assert cheapest == pytest.approx(every[:1] + every[:4])
        if rng.random() < 0.3:
            rig.book(prompt)
        else:
            rig.serve(prompt, ms=20 + 9 * (name % 5) ** 3, store=True, **only(f"n{name % 10}"))
