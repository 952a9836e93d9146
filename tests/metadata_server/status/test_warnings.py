"""Each warning is raised by its cause alone, and clears by itself."""

import pytest

from tests.support.pools import Rig


def cycle(rig, prompts, rounds, **options):
    for tokens in prompts * rounds:
        rig.serve(tokens, **options)


def assert_clears(rig):
    rig.wait(61)
    assert not rig.warnings


@pytest.mark.parametrize("counts", [True, False], ids=["with counts", "without counts"])
def test_an_extra_leading_token_is_named_a_tokenizer_or_template_mismatch(counts):
    rig = Rig()
    for tokens in [rig.text(600) for _ in range(5)] * 12:
        rig.serve([1, *tokens], engine_sees=tokens, counts=counts)
    rig.wait(5)
    (warning,) = rig.warnings.values()
    assert warning.kind == "prompt_mismatch"
    assert "tokenizer or template mismatch" in warning.message
    assert "key secret or salt" in warning.message
    assert_clears(rig)


def test_a_template_that_differs_only_after_the_system_prompt_is_a_mismatch_too():
    rig = Rig(nodes=1)
    system = rig.text(200)
    for body in [rig.text(800) for _ in range(5)] * 6:
        rig.serve([*system, 1, *body], engine_sees=system + body)
    assert list(rig.warnings) == ["prompt_mismatch"]


def test_requests_without_tokens_are_named_unless_others_have_them():
    rig = Rig()
    cycle(rig, [[]], 30, counts=False)
    assert list(rig.warnings) == ["no_tokens"]
    rig.serve(rig.text(100))
    assert not rig.warnings


def test_an_engine_that_serves_without_events_is_named_until_it_sends_one():
    rig = Rig()
    rig.mute.add("n1")
    for node in ("n0", "n1"):
        cycle(rig, [rig.text(300) for _ in range(6)], 1, only=node)
    assert not rig.warnings, "its events may still be on their way"
    rig.wait(4)
    assert {kind: w.nodes for kind, w in rig.warnings.items()} == {"no_events": ("n1",)}
    rig.mute.clear()
    rig.serve(rig.text(300), only="n1")
    assert not rig.warnings


@pytest.mark.parametrize("counts", [True, False], ids=["with counts", "without counts"])
def test_an_engine_that_never_sent_an_event_is_not_taken_for_a_mismatch_or_a_small_cache(counts):
    rig = Rig(nodes=1)
    rig.mute.add("n0")
    rig.clear("n0", groups=[])
    cycle(rig, [rig.text(300) for _ in range(2)], 30, counts=counts)
    assert list(rig.warnings) == ["no_events"]
    assert_clears(rig)


def test_an_incomplete_node_is_named_with_its_agents_reason_and_explains_its_own_surprises():
    rig = Rig(nodes=1)
    prompts = [rig.text(600) for _ in range(30)]
    cycle(rig, prompts, 1)
    rig.delta("n0", clear=True)
    rig.heartbeat("n0", incomplete_reason="batches 4 to 9 were lost")
    cycle(rig, prompts, 1)
    (warning,) = rig.warnings.values()
    assert (warning.kind, warning.nodes) == ("incomplete_node", ("n0",))
    assert "batches 4 to 9 were lost" in warning.message
    rig.heartbeat("n0")
    assert not rig.warnings


@pytest.mark.parametrize("working_set", [20, 80])
def test_a_small_cache_is_told_a_size_that_does_end_its_evictions(working_set):
    def run(capacity_tokens):
        rig = Rig(nodes=1, capacity_tokens=capacity_tokens)
        cycle(rig, [rig.text(1_001) for _ in range(working_set)], 4)
        return rig

    rig = run(8_000)
    (warning,) = rig.warnings.values()
    assert warning.kind == "cache_too_small"
    assert warning.needed_tokens == pytest.approx(working_set * 1_000, rel=0.15)
    assert "evicted" not in run(warning.needed_tokens).buckets
    assert_clears(rig)


def test_a_reset_of_a_roomy_cache_is_no_reason_for_a_larger_one():
    rig = Rig(nodes=1)
    prompts = [rig.text(600) for _ in range(30)]
    cycle(rig, prompts, 1)
    rig.clear("n0")
    cycle(rig, prompts, 1)
    assert rig.buckets["evicted"] > 17_000
    assert not rig.warnings


def test_callers_who_pin_a_busy_node_put_it_over_the_cap():
    rig = Rig(nodes=4)
    cycle(rig, [rig.text(300)], 80, only="n2", finish=False)
    assert {kind: w.nodes for kind, w in rig.warnings.items()} == {"over_cap": ("n2",)}
    assert_clears(rig)


def test_a_timestamp_before_the_fixed_part_is_named_and_after_it_is_not():
    rig = Rig()
    header, fixed = rig.text(20), rig.text(1_500)
    for _ in range(30):
        rig.serve(header + rig.text(rig.rng.randint(8, 12)) + fixed + rig.text(40))
    assert list(rig.warnings) == ["diverging_prompts"]
    rig.wait(61)
    for _ in range(30):
        rig.serve(header + fixed + rig.text(50))
    assert not rig.warnings


def conversations(rig):
    system = rig.text(500)
    chats = [system] * 12
    for _ in range(150):
        turn = rig.rng.randrange(len(chats))
        chats[turn] = chats[turn] + rig.text(90)
        yield chats[turn]


HEALTHY = {
    "idle": lambda rig: [],
    "conversations": conversations,
    "unique": lambda rig: [rig.text(1_500) for _ in range(100)],
    "unique after a header": lambda rig: [[7] * 30 + rig.text(1_500) for _ in range(100)],
    "short": lambda rig: [rig.text(rig.rng.randrange(16)) for _ in range(100)],
    "one prompt": lambda rig: [rig.text(800)] * 100,
}


@pytest.mark.parametrize("traffic", HEALTHY)
@pytest.mark.parametrize("options", [{}, {"counts": False}, {"finish": False}], ids=str)
@pytest.mark.parametrize("nodes", [1, 4])
def test_a_healthy_fleet_raises_none_from_its_cold_start_on(traffic, options, nodes):
    rig = Rig(nodes, capacity_tokens=40_000)
    for tokens in HEALTHY[traffic](rig):
        rig.serve(tokens, **options)
        assert not rig.warnings
    rig.wait(10)
    assert not rig.warnings


@pytest.mark.parametrize("failed", [True, False])
def test_requests_that_an_engine_refuses_raise_nothing_if_the_router_says_so(failed):
    rig = Rig(nodes=1)
    rig.serve(rig.text(100))
    tokens = rig.text(600)
    for _ in range(30):
        rig.place(tokens)
        rig.report(finish={"failed": failed})
    rig.wait(5)
    assert sum(rig.buckets.values()) == (100 if failed else 100 + 30 * 600)
    assert (not rig.warnings, "evicted" not in rig.buckets) == (failed, failed)
