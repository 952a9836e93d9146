"""What a pool makes of each node's load."""

import random

import pytest

from kvatlas_core.fleet.node import EngineInfo, Role
from kvatlas_core.fleet.running_prompts import RunningPrompts
from kvatlas_core.keys import KEY_BYTES
from tests.core.rig import Rig, only


def test_running_prompts_count_each_distinct_key_once():
    rng, rig = random.Random(1), Rig(0)
    prompts = [b""]
    for _ in range(40):
        start = rng.choice(prompts)
        prompts.append(start[: rng.randint(0, len(start) // KEY_BYTES) * KEY_BYTES] + rig.text(160))
    running, open_prompts, distinct = RunningPrompts(), [], 0
    for _ in range(500):
        if open_prompts and rng.random() < 0.5:
            keys = open_prompts.pop(rng.randrange(len(open_prompts)))
            distinct -= len(keys) // KEY_BYTES - running.remove(keys)
        else:
            open_prompts.append(keys := rng.choice(prompts))
            distinct += len(keys) // KEY_BYTES - running.add(keys)
        assert distinct == len({key for keys in open_prompts for key in memoryview(keys).cast("Q")})


def test_a_prefix_that_running_requests_share_is_no_reason_to_wait_for_room():
    rig = Rig(1, capacity_tokens=32_000)
    rig.store("n0", document := rig.text(17_000))
    for _ in range(15):
        rig.book(document + rig.text(32))
        rig.pool.first_token(rig.booking_id, rig.now)
    assert rig.place(document + rig.text(32)).chosen.cost.queue_ms == 0
    assert rig.place(rig.text(17_000)).chosen.cost.queue_ms > 100


def test_the_last_block_of_a_prompt_ends_its_prefill_and_that_of_those_before():
    rig = Rig(1)
    node, prompts = rig.nodes["n0"], [rig.text(1_600) for _ in range(3)]
    for prompt in prompts:
        rig.book(prompt)
    for stored, queued in [(prompts[0][:-KEY_BYTES], 3), (prompts[1], 1), (prompts[2], 0)]:
        rig.store("n0", stored)
        rig.pool.stored(node, rig.now)
        assert (node.load.queued, node.load.bookings) == (queued, 3)


@pytest.mark.parametrize("streamed", [(), (2,), (0, 1)])
def test_speed_is_learned_whichever_replies_are_streamed(streamed):
    rig = Rig(1)
    for _ in range(10):
        bookings = []
        for number in range(3):
            rig.book(prompt := rig.text(20_000), stream=number in streamed)
            bookings.append((rig.booking_id, prompt))
        for number, (booking_id, prompt) in enumerate(bookings):
            rig.now += 0.5
            if number in streamed:
                rig.pool.first_token(booking_id, rig.now)
            rig.store("n0", prompt)
            rig.pool.stored(rig.nodes["n0"], rig.now + 0.05)
        rig.now += 5
        for booking_id, _ in bookings:
            rig.pool.finish(booking_id, rig.now)
    assert rig.nodes["n0"].load.prefill_tokens_per_ms == pytest.approx(40, rel=0.15)


def test_an_engine_that_runs_11_of_64_streams_needs_six_nodes_and_is_warned_of():
    rig = Rig(1)
    for _ in range(30):
        rig.now += 1
        rig.scrape("n0", running=11, waiting=53, kv_usage=0.1)
        rig.pool.tick(rig.now)
    assert rig.pool.queue.needed_nodes(rig.now) == {Role.BOTH: pytest.approx(64 / 11)}
    (warning,) = rig.pool.warnings(rig.now)
    assert warning.kind == "saturated" and "about 6 nodes" in warning.message


def test_slots_that_one_engine_has_shown_count_on_nodes_that_were_never_full():
    rig = Rig(1)
    for _ in range(5):
        rig.scrape("n0", running=32, waiting=3, kv_usage=0.1)
    rig.add("new")
    for name in ("n0", "new") * 3:
        rig.scrape(name, running=18, kv_usage=0.05)
    assert rig.pool.queue.needed_nodes(rig.now) == {Role.BOTH: pytest.approx(36 / 32 / 0.9)}


def test_a_cache_size_that_comes_after_the_first_request_counts_at_once():
    rig = Rig(2)
    rig.serve(rig.text(160))
    for name in rig.nodes:
        rig.scrape(name, capacity_tokens=2_000)
    assert rig.pool.estimates.capacity_tokens == 4_000


def test_prefill_and_decode_nodes_are_needed_separately():
    rig = Rig(0)
    rig.add("p", role=Role.PREFILL), rig.add("d", role=Role.DECODE)
    for _ in range(3):
        rig.scrape("p", running=1, kv_usage=0.4)
        rig.scrape("d", running=10, waiting=20)
    assert rig.pool.queue.needed_nodes(rig.now) == {Role.PREFILL: 0.4 / 0.9, Role.DECODE: 3}


def test_requests_that_engines_refuse_are_counted_warned_of_and_need_more_nodes():
    rig = Rig(1)
    for number in range(600):
        rig.now += 0.05
        rig.book(rig.text(160))
        full = {"failed": True, "failed_node": "n0", "busy": True} if number % 10 else {}
        rig.pool.finish(rig.booking_id, rig.now, **full)
    assert (rig.pool.accounts.total().refused, rig.pool.accounts.total().settled) == (540, 60)
    assert rig.pool.queue.needed_nodes(rig.now)[Role.BOTH] == pytest.approx(10 / 0.9, rel=0.05)
    warning = rig.pool.warnings(rig.now)[0]
    assert warning.kind == "refused_requests" and "90%" in warning.message


def test_a_prompt_that_no_engine_ran_is_neither_hit_nor_miss():
    rig = Rig(1)
    rig.book(rig.text(6_000))
    rig.pool.finish(rig.booking_id, rig.now, failed=True, cancelled=True)
    assert rig.pool.accounts.total().prompt_tokens == 0


@pytest.mark.parametrize(
    ("max_tokens", "nodes"), [(0, "ab"), (3_199, "ab"), (3_200, "b"), (6_000, "b"), (10**6, "b")]
)
def test_the_output_that_a_request_asks_for_must_fit_the_context(max_tokens, nodes):
    rig = Rig(0)
    rig.add("a", engine=EngineInfo(context_tokens=8_192))
    rig.add("b", engine=EngineInfo(context_tokens=131_072))
    request = rig.request(rig.text(4_992), max_tokens=max_tokens, **only("a", "b"))
    assert "".join(node.id for node in rig.pool.placer.filter(request).nodes) == nodes
