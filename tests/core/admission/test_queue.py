import random
from collections import Counter

import pytest

from kvatlas_core.admission.queue import QueueRejectedError
from kvatlas_core.admission.queued_request import QueuedRequest
from kvatlas_core.fleet.node import Role
from kvatlas_core.placement.filters import NoCandidatesError
from kvatlas_core.placement.offers import PlacementResult
from kvatlas_core.placement.settings import Admission, Settings
from tests.core.admission.rig import Queued, backlog_that_the_gate_now_stops
from tests.core.rig import only

MODES = [Admission.FAIR, Admission.AGENTS, Admission.BATCH]


def test_nothing_is_held_without_a_wait_or_with_admission_off_or_while_a_node_is_free():
    assert isinstance(Queued().ask("a", wait_s=0), PlacementResult)
    assert isinstance(Queued(Admission.OFF).ask("a"), PlacementResult)
    rig = Queued(taught=True)
    rig.step()
    assert rig.ask("long", rig.text(100_000), wait_s=0.1).waited_s == 0


@pytest.mark.parametrize("mode", MODES)
def test_requests_go_by_priority_and_then_by_arrival_and_book_nothing_meanwhile(mode):
    rig = Queued(mode)
    for name, priority in [("a", 0), ("late", 5), ("b", 0), ("urgent", -1)]:
        assert isinstance(rig.ask(name, priority=priority), QueuedRequest)
    assert (len(rig.pool.bookings), rig.release()) == (1, {})
    assert rig.drain() == ["urgent", "a", "b", "late"]


@pytest.mark.parametrize("mode", MODES)
def test_tenants_share_the_prefill_evenly_whatever_the_size_of_their_prompts(mode):
    rig = Queued(mode)
    for number in range(40):
        rig.ask(f"heavy {number}", rig.text(16_000), tenant="heavy")
    for number in range(40):
        rig.ask(f"light {number}", rig.text(4_000), tenant="light")
    counts = Counter(name.split()[0] for name in rig.drain()[:40])
    assert counts == {"heavy": 8, "light": 32}


def test_a_tenant_that_sends_one_large_prompt_at_a_time_pays_for_it():
    rig, large = Queued(), 0
    for number in range(100):
        rig.ask(str(number), rig.text(4_000), tenant="many")
    while "99" in rig.queue.waiting:
        if f"large {large}" not in rig.queue.waiting:
            large += 1
            rig.ask(f"large {large}", rig.text(40_000), tenant="one")
        rig.step()
    assert 9 <= large <= 12


def test_a_node_that_joins_takes_held_requests_at_once():
    rig = Queued()
    rig.ask("a"), rig.ask("b")
    rig.now += 0.25
    rig.add("new")
    (placement,) = rig.release().values()
    assert (placement.chosen.node.id, placement.waited_s) == ("new", 0.25)


def test_a_backlog_for_one_node_holds_up_no_request_for_another():
    rig = Queued(nodes=2)
    for number in range(50):
        rig.ask(str(number), **only("n1"))
    rig.ask("any")
    assert rig.step() == ["0", "any"]


def test_small_prompts_do_not_starve_one_that_needs_room():
    rig = Queued(capacity_tokens=50_000)
    rig.pool.first_token(rig.running[0], rig.now)
    rig.ask("large", rig.text(45_000)), rig.ask("small", rig.text(100))
    assert rig.release() == {}
    assert rig.drain() == ["large", "small"]


def test_what_cannot_be_served_in_time_is_refused_at_once_with_an_honest_retry():
    rig = Queued(taught=True)
    for number in range(10):
        rig.ask(str(number))
    with pytest.raises(QueueRejectedError, match="may wait 5 s") as refusal:
        rig.ask("late", wait_s=5)
    assert refusal.value.retry_after_s == pytest.approx(7, abs=0.3)
    assert isinstance(rig.ask("urgent", wait_s=5, priority=-1), QueuedRequest)
    assert isinstance(rig.ask("light", wait_s=5, tenant="light"), QueuedRequest)
    rig.queue.cancel("urgent", rig.now), rig.queue.cancel("light", rig.now)
    retry_at = rig.now + refusal.value.retry_after_s
    while rig.now < retry_at + 0.2:
        rig.step()
    rig.ask("late", wait_s=5)
    assert "late" in rig.drain()
    assert not rig.refused


def test_one_that_is_overtaken_is_refused_as_soon_as_that_is_known():
    rig = Queued(taught=True)
    rig.ask("patient", wait_s=5)
    for number in range(10):
        rig.ask(str(number), priority=-1)
    rig.release()
    assert list(rig.refused) == ["patient"]


def test_a_pool_of_unknown_speed_refuses_only_at_the_deadline():
    rig = Queued()
    rig.ask("first"), rig.ask("a", wait_s=0.5)
    assert (rig.release(), rig.refused) == ({}, {})
    rig.now += 0.5
    rig.release()
    assert "within 0.5 s" in str(rig.refused["a"])


def test_the_queue_is_bounded_in_count_and_bytes_for_the_pool_and_for_a_tenant():
    rig = Queued()
    rig.queue.max_queued = 8
    with pytest.raises(QueueRejectedError, match="this tenant's part"):
        rig.ask("large", rig.text(33_000), tenant="a")
    for tenant in "abcd":
        rig.ask(f"{tenant}1", tenant=tenant), rig.ask(f"{tenant}2", tenant=tenant)
        with pytest.raises(QueueRejectedError, match="is full"):
            rig.ask("more", tenant=tenant)
    with pytest.raises(QueueRejectedError, match="the pool's queue is full"):
        rig.ask("more", tenant="e")
    assert len(rig.drain()) == 8


def test_held_requests_are_refused_when_their_nodes_go_and_let_go_when_admission_does():
    rig = Queued(nodes=2)
    rig.ask("pinned", **only("n0")), rig.ask("a"), rig.ask("b")
    rig.set_health("n0", drained=True)
    rig.pool.placer.settings = Settings()
    assert list(rig.release()) == ["a", "b"]
    assert isinstance(rig.refused["pinned"], NoCandidatesError)


def test_requests_from_another_server_keep_their_order_however_they_arrive():
    rig = Queued()
    rig.step()
    for waited_s in (2, 9, 5):
        rig.ask(str(waited_s), waited_s=waited_s)
    rig.ask("new")
    rig.now += 0.5
    assert [*rig.release(), *rig.drain()] == ["9", "5", "2", "new"]


def without_first_tokens():
    rig = Queued()
    for _ in range(20):
        rig.book(b"")
        rig.pool.finish(rig.booking_id, rig.now)
    return rig


def test_a_burst_without_first_tokens_grows_an_engines_load_a_scrape_at_a_time():
    rig = without_first_tokens()
    rig.scrape("n0")
    asked = [rig.ask(str(number), rig.text(4_000)) for number in range(20)]
    assert [isinstance(each, PlacementResult) for each in asked] == [True] + [False] * 19
    rig.ask("urgent", rig.text(4_000), priority=-1)
    rig.scrape("n0", running=2)
    assert list(rig.release()) == ["urgent", "1", "2", "3"]
    rig.scrape("n0", running=4, waiting=2)
    for done, follower in [("0", []), ("1", ["4"]), ("2", ["5"])]:
        rig.pool.finish(done, rig.now)
        assert list(rig.release()) == follower


def test_routers_that_report_no_first_tokens_are_held_by_the_engines_own_queue():
    rig = without_first_tokens()
    assert isinstance(rig.ask("a"), PlacementResult)
    rig.scrape("n0", running=1, waiting=1)
    assert isinstance(rig.ask("b"), QueuedRequest)


def test_a_batch_runs_the_questions_on_one_document_together_and_the_most_asked_first():
    rig = Queued(Admission.BATCH)
    documents = {name: rig.text(10_000) for name in "abc"}
    for number, name in enumerate("abcbcc"):
        rig.ask(f"{name}{number}", documents[name] + rig.text(64))
    assert "".join(name[0] for name in rig.drain()) == "cccbba"


def test_in_a_batch_a_lone_request_ages_past_a_stream_of_better_ones():
    rig, began = Queued(Admission.BATCH), 1_000
    rig.ask("lone", rig.text(4_000))
    for number in range(5_000):
        rig.ask(str(number), rig.text(2_000))
        if "lone" in rig.step():
            break
    assert rig.now - began == pytest.approx(0.2 / 0.002, rel=0.05)


def thrashing():
    """Its node's running requests hold 30% of its KV, and it has lost all that it computed."""
    rig = Queued(Admission.AGENTS, capacity_tokens=100_000)
    rig.step()
    prompts = [rig.text(20_000) for _ in range(4)]
    for prompt in prompts * 3:
        rig.serve(prompt, ms=2_000)
    rig.book(rig.text(16) * 1_875)
    rig.pool.first_token(rig.booking_id, rig.now)
    rig.pool.queue.recomputation.observe(30_000, 30_000, 100_000)
    rig.running.append(rig.booking_id)
    assert rig.queue.recomputation.is_thrashing
    return rig, prompts


def test_in_a_thrashing_pool_warm_and_cheap_turns_go_and_cold_ones_wait_for_room():
    rig, prompts = thrashing()
    rig.store("n0", prompts[0])
    assert isinstance(rig.ask("cold", prompts[1]), QueuedRequest)
    for name, keys in [("warm", prompts[0] + rig.text(160)), ("cheap", rig.text(160))]:
        assert isinstance(rig.ask(name, keys), PlacementResult)
        rig.pool.first_token(name, rig.now)
        rig.pool.finish(name, rig.now)
    assert rig.release() == {}
    assert rig.step() == ["cold"]


def test_conversations_that_never_end_do_not_keep_a_cold_turn_out_for_good():
    rig, prompts = thrashing()
    rig.ask("cold", prompts[1])
    rig.now += 25
    assert rig.release() == {}
    rig.now += 10
    assert list(rig.release()) == ["cold"]


def test_warm_turns_make_room_at_last_for_a_cold_prompt_that_needs_a_whole_node():
    rig, _ = thrashing()
    rig.ask("large", rig.text(90_000))
    rig.now += 80
    assert isinstance(rig.ask("cheap", rig.text(160)), QueuedRequest)
    assert rig.release() == {}
    assert rig.drain() == ["large", "cheap"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(4))
def test_every_request_ends_once_and_leaves_nothing_behind(mode, seed):
    rng, rig = random.Random(seed), Queued(mode, 3, capacity_tokens=60_000, taught=True)
    documents, ended = [rig.text(rng.randint(16, 20_000)) for _ in range(20)], Counter()
    for number in map(str, range(300)):
        fields = {"priority": rng.randint(0, 2), "tenant": rng.choice("abc")}
        fields |= only(*rng.sample(list(rig.nodes), rng.randint(0, 2)))
        try:
            keys = rng.choice(documents) + rig.text(rng.randint(0, 3_000))
            if isinstance(
                rig.ask(number, keys, rng.choice([2, 20, 900]), **fields), PlacementResult
            ):
                ended[number] += 1
                rig.running.append(number)
        except QueueRejectedError:
            ended[number] += 1
        if rng.random() < 0.1 and rig.queue.cancel(victim := str(rng.randint(0, 299)), rig.now):
            ended[victim] += 1
        if rng.random() < 0.5 and rig.running:
            ended.update(rig.step())
    ended.update([*rig.release(), *rig.drain(), *rig.refused])
    assert ended == dict.fromkeys(map(str, range(300)), 1)
    assert (rig.queue.work, rig.queue.front(1)) == (0, [])


def test_the_pool_says_how_many_nodes_its_demand_needs_and_warns_of_a_growing_backlog():
    rig = Queued(Admission.OFF, nodes=2)
    for _ in range(200):
        rig.now += 0.25
        rig.book(rig.text(10_000), lease_s=600)
        rig.pool.tick(rig.now)
    assert rig.queue.needed_nodes(rig.now)[Role.BOTH] == pytest.approx(4 / 0.9, rel=0.05)
    assert "growing_backlog" in {warning.kind for warning in rig.pool.warnings(rig.now)}


def test_a_thrashing_pool_is_warned_of_only_while_requests_queue():
    rig, prompts = thrashing()
    kinds = []
    for prompt in prompts[:3]:
        rig.pool.tick(rig.now)
        kinds.append({warning.kind for warning in rig.pool.warnings(rig.now)})
        rig.book(prompt)
    assert ["thrashing" in raised for raised in kinds] == [False, False, True]


@pytest.mark.parametrize("waiting", [0, 1])
def test_bookings_that_never_report_do_not_keep_requests_from_an_idle_engine(waiting):
    """As after the crash of their router, or while a reply that is not streamed is decoded."""
    rig = Queued()
    rig.book(rig.text(10_000))
    rig.scrape("n0", waiting=waiting)
    rig.ask("a")
    rig.now += 2
    rig.pool.tick(rig.now)
    assert rig.release() == {}
    rig.now += 5
    rig.pool.tick(rig.now)
    assert list(rig.release()) == ([] if waiting else ["a"])
    rig.pool.first_token(rig.running[0], rig.now)
    assert rig.pool.bookings.get(rig.running[0]).first_token_at == rig.now
    rig.pool.drop_bookings()
    bookings, load = rig.pool.bookings, rig.nodes["n0"].load
    assert (bookings.queued, bookings.queues, load.queued, load.queued_tokens) == (0, 0, 0, 0)


def test_a_long_backlog_that_the_gate_now_stops_moves_behind_it_a_part_at_a_time():
    rig = backlog_that_the_gate_now_stops(1_200)
    assert rig.release() == {}
    assert 0 < sum(queued.throttled for queued in rig.queue.waiting.values()) < 1_200
    assert rig.queue.has_more
    for _ in range(20):
        assert rig.release() == {}
    assert not rig.queue.has_more
    assert sum(queued.throttled for queued in rig.queue.waiting.values()) == 1_200


@pytest.mark.parametrize("idle", ["decode only", "ejected", "stale"])
def test_an_idle_node_that_takes_no_prompts_does_not_make_a_release_look_at_every_tenant(idle):
    looks = []

    class AnyNode(frozenset):
        def __hash__(self):  # which finding a request's nodes takes
            looks.append(self)
            return super().__hash__()

    rig = Queued()
    rig.add("idle", role=Role.DECODE if idle == "decode only" else Role.BOTH)
    if idle != "decode only":
        rig.set_health("idle", **{idle: "for some reason"})
    for number in range(200):
        rig.ask(str(number), tenant=str(number), nodes=AnyNode())
    rig.release()
    looks.clear()
    assert rig.release() == {}
    assert 0 < len(looks) < 20
