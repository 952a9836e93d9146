from types import SimpleNamespace

import pytest

from kvatlas.policy import Choice, DefaultPolicy, Policy
from tests.core.rig import Rig


@pytest.mark.parametrize("choose", [lambda arrival: 1 / 0, lambda arrival: "n0", None])
def test_a_fault_in_a_users_policy_is_told_and_costs_no_request(choose):
    rig, faults = Rig(2), []
    rig.set_health("n0", drained=True)
    rig.pool.placer.policy = SimpleNamespace(choose=choose or (lambda _: Choice(rig.nodes["n0"])))
    rig.pool.placer.on_fault = faults.append
    assert (rig.book(rig.text(64)), len(faults)) == ("n1", 1)


@pytest.mark.parametrize("base", [Policy, DefaultPolicy])
def test_a_users_policy_may_derive_from_ours(base):
    class Last(base):
        def __init__(self):
            self.seen = []

        def choose(self, arrival):
            self.seen.append(arrival.request.tokens)
            return Choice(max(arrival.nodes, key=lambda node: node.id))

    rig = Rig(4)
    rig.pool.placer.policy = policy = Last()
    assert (rig.book(rig.text(64)), policy.seen) == ("n3", [65])
