from collections import Counter
from dataclasses import replace

import pytest

from kvatlas_core.admission.queued_request import QueuedRequest
from kvatlas_core.fleet.request import TokenCounts
from kvatlas_core.placement.settings import Admission
from kvatlas_core.tenants.quota import QuotaExceededError, TenantLimits
from tests.core.rig import Rig


def limited(nodes=2, **limits):
    rig = Rig(nodes=nodes)
    rig.pool.tenancy.set_limits({"a": TenantLimits(**limits)})
    return rig


def served_in_ten_minutes(rig, keys, **ending):
    """Of ten attempts a second."""
    served = 0
    for _ in range(6_000):
        rig.now += 0.1
        try:
            rig.place(keys(), tenant="a")
        except QuotaExceededError:
            continue
        rig.pool.finish(rig.booking_id, rig.now, **ending)
        served += 1
    return served


def admit(rig, keys, **fields):
    request = rig.request(keys, wait_s=600, **fields)
    return rig.pool.admit(
        request, rig.pool.fleet.match(request), lambda: rig.pool.fleet.match(request), rig.now
    )


def test_a_tenant_gets_its_requests_and_is_told_when_to_come_back():
    rig = limited(requests_per_min=90)
    assert served_in_ten_minutes(rig, lambda: b"") == pytest.approx(900, rel=0.01)
    with pytest.raises(QuotaExceededError, match="90 requests a minute") as refused:
        for _ in range(2):
            rig.place(b"", tenant="a")
    assert refused.value.allowance[:2] == (90, 0)
    rig.place(b"", tenant="b")
    rig.place(b"", tenant="a", is_repeat=True)
    rig.now += refused.value.retry_after_s + 1e-6
    rig.place(b"", tenant="a")


@pytest.mark.parametrize(
    ("is_cached", "ending", "tokens_each"),
    [
        (False, {}, 1_601),
        (False, {"output_tokens": 400}, 2_001),
        (True, {}, 161),
        (True, {"usage": TokenCounts(1_601, 0, 0)}, 1_601),
        (False, {"usage": TokenCounts(3_000, 2_000, 100)}, 1_300),
    ],
)
def test_tokens_are_charged_by_work_and_settled_by_the_engines_counts(
    is_cached, ending, tokens_each
):
    rig = limited(tokens_per_min=30_000)
    cached = rig.text(1_600)
    for node in rig.nodes:
        rig.store(node, cached)
    served = served_in_ten_minutes(rig, lambda: cached if is_cached else rig.text(1_600), **ending)
    assert served == pytest.approx(300_000 / tokens_each, rel=0.02)


def test_a_request_that_no_engine_ran_costs_no_tokens():
    rig = limited(tokens_per_min=60)
    assert served_in_ten_minutes(rig, lambda: rig.text(1_600), failed=True) == 6_000


def test_queued_and_running_requests_are_both_concurrent():
    rig = limited(nodes=1, max_concurrent=3)
    rig.pool.placer.settings = replace(rig.pool.placer.settings, admission=Admission.FAIR)
    outcomes = [admit(rig, rig.text(16_000), tenant="a") for _ in range(3)]
    assert [isinstance(each, QueuedRequest) for each in outcomes] == [False, True, True]
    with pytest.raises(QuotaExceededError, match="3 concurrent"):
        admit(rig, b"", tenant="a")
    rig.pool.queue.cancel(outcomes[2].request.booking_id, rig.now)
    admit(rig, b"", tenant="a")
    assert rig.pool.tenancy.totals["a"].refusals == 1
    assert rig.pool.accounts.total().refused == 0  # the pool is not at fault


@pytest.mark.parametrize("admission", [Admission.AUTO, Admission.FAIR])
def test_under_a_backlog_prefill_follows_the_shares(admission):
    rig = limited(nodes=1, share=3)
    rig.pool.placer.settings = replace(rig.pool.placer.settings, admission=admission)
    for _ in range(20):
        rig.serve(rig.text(4_000), ms=400)
    for _ in range(100):
        admit(rig, rig.text(4_000), tenant="a")
        admit(rig, rig.text(2_000), tenant="b")
    tokens = Counter()
    while tokens.total() < 300_000:
        for booking in rig.pool.bookings:
            rig.now += booking.request.tokens / 10_000
            rig.pool.first_token(booking.request.booking_id, rig.now)
            rig.pool.finish(booking.request.booking_id, rig.now)
        rig.now += 0.01
        for queued, _ in rig.pool.queue.release(rig.now):
            tokens[queued.request.tenant] += queued.request.tokens
    assert tokens["a"] / tokens["b"] == pytest.approx(3, rel=0.1)


def test_totals_show_what_a_tenant_used_and_what_its_hits_saved():
    rig, keys = Rig(nodes=1), Rig().text(8_000)
    rig.serve(keys, store=True, tenant="a")
    cold_s = rig.pool.tenancy.totals["a"].node_s
    rig.serve(keys, tenant="a")
    totals = rig.pool.tenancy.totals["a"]
    assert (totals.requests, totals.prompt_tokens, totals.cached_tokens) == (2, 16_002, 8_000)
    assert totals.saved_node_s == pytest.approx(cold_s, rel=0.01) == totals.node_s


def test_a_long_reply_counts_for_as_long_as_its_router_says_that_it_is_open():
    rig = limited(max_concurrent=1)
    rig.place(rig.text(100), tenant="a")
    rig.pool.first_token(long_one := rig.booking_id, rig.now)
    for _ in range(10):
        rig.now += 40
        rig.pool.extend_lease(long_one, rig.now)
        rig.pool.expire(rig.now)
    with pytest.raises(QuotaExceededError):
        rig.place(b"", tenant="a")
    rig.pool.finish(long_one, rig.now, output_tokens=9_000)
    assert rig.pool.tenancy.totals["a"].output_tokens == 9_000
