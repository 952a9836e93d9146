"""A pool that does not serve says so, before anything else."""

import pytest

from kvatlas_core.fleet.node import Role
from kvatlas_core.placement.filters import NoCandidatesError
from tests.core.rig import Rig


def warnings(rig):
    return {warning.kind: warning for warning in rig.pool.warnings(rig.now)}


def test_a_stale_pool_cannot_serve_and_counts_its_refusals_until_it_is_well():
    rig = Rig(nodes=3)
    rig.pool.tick(rig.now)
    for name in rig.nodes:
        rig.set_health(name, stale="its version is invalidated", incomplete="it lost events")
    for _ in range(7):
        with pytest.raises(NoCandidatesError):
            rig.place(rig.text(64))
    first, second = warnings(rig).values()
    assert first.message == "The pool cannot serve: 3 stale (its version is invalidated)."
    assert first.outage
    assert second.message == "7 requests were refused in the last minute, 100% of all."
    for name in rig.nodes:
        rig.set_health(name, stale="", incomplete="")
    rig.pool.tick(rig.now + 61)
    assert not warnings(rig)
    assert rig.pool.accounts.total().refused == 7


def test_a_pool_without_a_decoder_or_a_serving_version_cannot_serve():
    rig = Rig(nodes=0)
    rig.add("p", role=Role.PREFILL)
    rig.add("d", role=Role.DECODE)
    assert not warnings(rig)
    rig.set_health("d", down="it died")
    assert "only working nodes are for prefill" in warnings(rig)["cannot_serve"].message
    rig.pool.fleet.set_versions(frozenset({"v2"}), {})
    assert "no node runs a serving version" in warnings(rig)["cannot_serve"].message


def test_losing_a_third_of_the_nodes_is_an_outage_and_draining_them_is_not():
    rig = Rig(nodes=9)
    for name in ("n0", "n1", "n2"):
        rig.set_health(name, drained=True)
    rig.set_health("n3", down="it died")
    assert not warnings(rig)
    rig.set_health("n4", silent=True)
    (warning,) = warnings(rig).values()
    assert warning.message == (
        "The pool has lost 2 of 6 nodes: 1 down (it died), "
        "1 silent (its agent has not been heard from)."
    )
    assert (warning.nodes, warning.outage) == (("n3", "n4"), True)


def test_guesses_of_the_server_and_of_routers_are_counted_together():
    rig = Rig(nodes=1)
    rig.set_health("n0", silent=True)
    rig.serve(rig.text(64))
    rig.pool.accounts.count_degraded(9)
    assert warnings(rig)["degraded_requests"].message.startswith("10 requests")
