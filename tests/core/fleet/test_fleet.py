from tests.core.rig import Rig


def test_a_thousand_adapters_are_each_filtered_once_until_a_node_changes():
    rig, adapters = Rig(0), [f"adapter-{number}" for number in range(1_000)]
    rig.add("all", adapters=frozenset(adapters))
    rig.add("first", adapters=frozenset(adapters[:1]))

    def filtered():
        return [rig.pool.placer.filter(rig.request(b"", lora=lora)) for lora in adapters]

    before = filtered()
    assert [len(eligible.nodes) for eligible in before] == [2] + [1] * 999
    assert all(again is first for again, first in zip(filtered(), before, strict=True))
    rig.pool.fleet.set_busy(frozenset([rig.nodes["all"]]))
    assert [node.id for eligible in filtered()[:2] for node in eligible.nodes] == ["first", "all"]
    rig.pool.fleet.set_busy(frozenset())
    assert all(again is first for again, first in zip(filtered(), before, strict=True))
    rig.set_health("first", down="it is off")
    assert len(filtered()[0].nodes) == 1


def test_a_flood_of_names_evicts_neither_the_fleets_own_results_nor_those_in_use():
    fleet = Rig().pool.fleet
    own, in_use = fleet.derived("own", object), fleet.derived_for_requests("in use", object)
    once = fleet.derived_for_requests("once", object, ids=10_000)
    fleet.derived_for_requests("in use", object)
    for name in range(1_000):
        fleet.derived_for_requests(name, object, ids=10_000)
    assert fleet.derived("own", object) is own
    assert fleet.derived_for_requests("in use", object) is in_use
    assert fleet.derived_for_requests("once", object) is not once
