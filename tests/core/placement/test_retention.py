import random

from kvatlas_core.clock import RetentionClock
from kvatlas_core.fleet.node import EngineInfo, Eviction
from tests.core.rig import Rig


def rig_with(eviction):
    rig = Rig(0)
    rig.add("n", engine=EngineInfo(eviction=eviction))
    rig.pool.clock.hear(1e12, rig.now)
    return rig


def handicap_ms(rig, prompt):
    rig.now += 1
    retention = rig.place(prompt).retention
    rig.store("n", prompt)
    rig.pool.finish(rig.booking_id, rig.now)
    return rig.pool.clock.read(rig.now) - retention


def test_prompts_of_a_kind_that_comes_back_are_kept_longer_and_none_is_ahead_of_the_clock():
    rig, rng = rig_with(Eviction.PRIORITY), random.Random(1)
    documents = [rig.text(10_000) for _ in range(5)]
    for _ in range(100):
        again = handicap_ms(rig, rng.choice(documents) + rig.text(64))
        scan = handicap_ms(rig, rig.text(10_000))
        assert min(again, scan) >= 0
    assert scan > 10 * again


def test_the_chance_is_learned_and_not_assumed():
    """Here every new prompt comes back once, and no prompt a second time."""
    rig = rig_with(Eviction.PRIORITY)
    for _ in range(100):
        prompt = rig.text(10_000)
        first, second = handicap_ms(rig, prompt), handicap_ms(rig, prompt + rig.text(64))
    assert second > 10 * first


def test_an_engine_that_also_schedules_by_priority_is_left_alone_and_named():
    rig = rig_with(Eviction.PRIORITY_SCHEDULED)
    assert rig.place(rig.text(64)).retention is None
    (warning,) = rig.pool.warnings(rig.now)
    assert (warning.kind, warning.nodes) == ("retention_unused", ("n",))


def test_the_clock_jumps_ahead_but_never_back():
    clock = RetentionClock()
    clock.hear(5_000, now=1)
    clock.hear(10, now=2)
    assert clock.read(now=3) == 7_000
    clock.hear(90_000, now=3)
    assert clock.read(now=4) == 91_000
