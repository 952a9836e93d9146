"""When `auto` queues a request, and what it has in common with the other modes."""

import pytest

from kvatlas_core.admission.queued_request import QueuedRequest
from kvatlas_core.placement.filters import NoCandidatesError
from kvatlas_core.placement.offers import PlacementResult
from kvatlas_core.placement.settings import Admission
from tests.core.admission.rig import Queued

QUEUEING = [mode for mode in Admission if mode is not Admission.OFF]


def backlogged(mode=Admission.AUTO):
    rig = Queued(mode, taught=True)
    assert isinstance(rig.ask("first"), QueuedRequest)
    return rig


def test_an_urgent_request_and_a_light_tenant_pass_a_backlog():
    rig = backlogged()
    for number in range(20):
        rig.ask(str(number))
    rig.ask("light", tenant="light"), rig.ask("urgent", priority=-1)
    order = rig.drain()
    assert order[0] == "urgent" and "light" in order[:3]


def test_a_long_prompt_is_overtaken_only_for_a_while_by_a_stream_of_short_ones():
    rig = Queued(Admission.AUTO, taught=True)
    for number in range(16):
        rig.ask(f"before {number}", rig.text(1_000))
    long, names = rig.ask("long"), (f"after {number}" for number in range(1_000))
    while "long" not in rig.step():
        rig.ask(next(names), rig.text(1_000))
    assert rig.now - long.arrived_at < 2 * 2.6  # what was ahead of it took 2.6 s


def test_an_idle_pool_comes_to_need_no_node_at_all():
    rig = Queued(Admission.AUTO, taught=True)
    assert sum(rig.queue.needed_nodes(rig.now + 200).values()) > 0
    assert sum(rig.queue.needed_nodes(rig.now + 400).values()) == 0


def test_a_request_whose_wait_runs_out_is_sent_on():
    rig = backlogged()
    assert isinstance(rig.ask("hasty", wait_s=0.25, priority=1), QueuedRequest)
    rig.now += 0.25
    assert (list(rig.release()), rig.refused) == (["hasty"], {})


def test_a_request_that_finds_the_queue_full_is_sent_on():
    rig = backlogged()
    rig.queue.max_queued = 4
    assert isinstance(rig.ask("more"), PlacementResult)
    assert list(rig.queue.waiting) == ["first"]


def test_nothing_is_queued_by_a_speed_that_was_never_measured():
    rig = Queued(Admission.AUTO)
    assert all(isinstance(rig.ask(str(number)), PlacementResult) for number in range(10))


@pytest.mark.parametrize("mode", QUEUEING)
def test_questions_on_one_cached_document_all_start_though_two_copies_would_not_fit(mode):
    rig = Queued(mode, capacity_tokens=32_000, taught=True)
    rig.step()
    rig.store("n0", document := rig.text(17_000))
    asked = [rig.ask(str(number), document + rig.text(32)) for number in range(16)]
    assert all(isinstance(each, PlacementResult) for each in asked)


@pytest.mark.parametrize("mode", QUEUEING)
def test_the_backlog_of_an_engine_without_a_free_slot_is_ours_to_order(mode):
    rig = Queued(mode, taught=True)
    rig.step()
    for number in range(11):
        rig.ask(f"running {number}", rig.text(32), stream=True)
        rig.pool.first_token(f"running {number}", rig.now)
    rig.ask("waiting", rig.text(32), stream=True)
    for _ in range(3):
        rig.scrape("n0", running=11, waiting=1)
    for number in range(52):
        rig.ask(str(number), rig.text(32), stream=True)
    assert len(rig.queue.waiting) == 50
    rig.ask("urgent", rig.text(32), priority=-1)
    rig.pool.finish("running 0", rig.now)
    assert list(rig.release()) == ["urgent"]


@pytest.mark.parametrize("mode", QUEUEING)
def test_requests_wait_for_a_node_while_none_takes_traffic(mode):
    rig = Queued(mode)
    rig.step()
    rig.set_health("n0", down="it restarts")
    rig.ask("patient", rig.text(160), wait_s=60), rig.ask("hasty", wait_s=2)
    rig.now += 5
    assert rig.release() == {}
    assert isinstance(rig.refused["hasty"], NoCandidatesError)
    rig.set_health("n0", down="")
    assert rig.release()["patient"].waited_s == 5
