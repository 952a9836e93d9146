"""Which bucket each prompt token ends in."""

import pytest

from tests.support.pools import Rig

BLOCK = 16


@pytest.fixture
def rig():
    return Rig()


def test_what_the_best_node_held_is_lost_to_load_and_what_the_engine_missed_to_index_error(rig):
    tokens = rig.text(120 * BLOCK)
    rig.claim("n0", tokens[: 100 * BLOCK])
    rig.claim("n1", tokens[: 60 * BLOCK])
    for _ in range(30):
        rig.place(rig.text(20_000), only="n0", lease_s=1_000)
    assert rig.place(tokens) == "n1"
    rig.report(first_token={"cached_tokens": 40 * BLOCK})
    blocks = {bucket: count / BLOCK for bucket, count in rig.buckets.items()}
    assert blocks == {"hit_gpu": 40, "index_error": 20, "passed_over": 40, "never_seen": 20}


def test_hits_are_told_apart_by_tier_up_to_the_engines_count(rig):
    tokens = rig.text(50 * BLOCK)
    for tier in range(4):
        rig.claim("n0", tokens[: (tier + 1) * 10 * BLOCK], tier)
    rig.place(tokens, only="n0")
    rig.report(finish={"cached_tokens": 35 * BLOCK})
    hits = {"hit_gpu": 160, "hit_cpu": 160, "hit_disk": 160, "hit_external": 80}
    assert rig.buckets == hits | {"index_error": 80, "never_seen": 160}


def test_a_prompt_that_no_node_has_any_more_was_evicted(rig):
    tokens = rig.text(100 * BLOCK + 5)
    rig.serve(tokens, only="n0")
    rig.clear("n0")
    rig.serve(tokens)
    assert rig.buckets == {"never_seen": 1_605 + 5, "evicted": 1_600}


def test_a_prompt_on_a_node_that_the_caller_ruled_out_was_passed_over(rig):
    tokens = rig.text(100 * BLOCK + 5)
    rig.serve(tokens, only="n0")
    rig.serve(tokens, only="n1")
    assert rig.buckets == {"never_seen": 1_605 + 5, "passed_over": 1_600}


def test_the_part_of_a_large_block_that_no_engine_keeps_was_not_evicted():
    rig = Rig(nodes=1, stride=4)
    tokens = rig.text(7 * BLOCK + 1)
    for _ in range(2):
        rig.place(tokens)
        rig.report(finish={})
        rig.claim("n0", tokens, stride=4)
    assert rig.buckets == {"hit_gpu": 64, "never_seen": 113 + 49}


@pytest.mark.parametrize("cause", ["move", "invalidation", "serving versions"])
def test_a_prompt_lost_with_its_version_is_invalidated_once_and_evicted_after_that(rig, cause):
    tokens = rig.text(10 * BLOCK + 1)
    rig.clear("n1", version="v2")
    rig.serve(tokens, only="n0")
    if cause == "move":
        rig.clear("n0", version="v2")
    elif cause == "invalidation":
        rig.decree(invalidated_versions={"default": 2})
    else:
        rig.decree(serving_versions=["v2"])
    rig.serve(tokens, only="n1")
    assert rig.buckets == {"never_seen": 162, "invalidated": 160}
    rig.clear("n1", version="v2")
    rig.serve(tokens, only="n1")
    assert rig.buckets == {"never_seen": 163, "invalidated": 160, "evicted": 160}


def test_invalidating_an_adapter_touches_only_its_prompts(rig):
    plain, adapted = rig.text(161), rig.text(321)
    for _ in range(2):
        rig.serve(plain, only="n0")
        rig.serve(adapted, only="n0", lora="a")
        rig.decree(invalidated_adapters={"a": 2})
        rig.clear("n0")
    assert rig.buckets == {"never_seen": 484, "evicted": 160, "invalidated": 320}


def test_a_request_that_is_placed_again_counts_once_and_has_not_seen_itself(rig):
    tokens = rig.text(161)
    for _ in range(2):
        rig.place(tokens, booking_id="again")
    rig.report(finish={})
    assert rig.buckets == {"never_seen": 161}
    assert rig.pool.accounts.total().placements == 1


def test_a_request_that_moves_to_a_fallback_is_counted_there(rig):
    tokens = rig.text(161)
    rig.claim("n0", tokens)
    assert rig.place(tokens) == "n0"
    rig.report(rebook={"node": "n1", "prompt_tokens": 161})
    rig.report(finish={"cached_tokens": 0})
    assert rig.buckets == {"passed_over": 160, "never_seen": 1}


def test_the_buckets_only_grow_and_add_up_to_the_prompt_tokens_however_requests_end():
    rig = Rig(nodes=3, capacity_tokens=2_000)
    rng, placed, before = rig.rng, 0, {}
    stems = [rig.text(rng.randrange(900)) for _ in range(20)]
    for _ in range(1_500):
        tokens = rng.choice(stems) + rig.text(rng.randrange(60))
        placed += len(tokens)
        if rng.random() < 0.6:
            rig.serve(tokens, counts=rng.random() < 0.5, finish=rng.random() < 0.9)
        else:
            rig.place(tokens, only=rng.choice([None, *rig.caches]), lease_s=2)
        for _ in range(rng.randrange(3)):
            count = {"cached_tokens": rng.choice([0, 7, 160, 2**32 - 1])}
            rebook = {"node": rng.choice([*rig.caches, "gone"]), "prompt_tokens": len(tokens)}
            events = [{"first_token": count}, {"finish": count}, {"rebook": rebook | count}]
            rig.report(**rng.choice(events))
        if rng.random() < 0.01:
            rig.pool.start_term()
            rig.clear("n0", version=rng.choice("ab"))
        assert all(rig.buckets[bucket] >= count for bucket, count in before.items())
        before = rig.buckets
    rig.wait(200)
    assert sum(rig.buckets.values()) == placed
    assert len(rig.buckets) == 6
    assert not rig.pool.accounts.unsettled


def test_the_window_forgets_and_the_totals_do_not(rig):
    rig.serve(rig.text(100))
    rig.wait(45)
    accounts = rig.pool.accounts
    assert accounts.recent().prompt_tokens == 100
    rig.wait(20)
    assert accounts.recent().prompt_tokens == 0
    assert accounts.total().prompt_tokens == 100
