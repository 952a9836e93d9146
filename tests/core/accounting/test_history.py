"""A pool's last hour: its series, its events, and the nodes that stand out."""

import random

from kvatlas_core.accounting.timeline import KEPT_S, POOL
from tests.core.rig import Rig, only


def tick(rig, seconds):
    for _ in range(seconds):
        rig.now += 1
        rig.pool.tick(rig.now)


def send(rig, node, keys, ms, found):
    rig.place(keys, **only(node))
    rig.pool.report_cached(rig.booking_id, found, rig.now)
    rig.pool.first_token(rig.booking_id, rig.now + ms / 1000)
    rig.pool.finish(rig.booking_id, rig.now + ms / 1000)


def outliers(rig):
    return {
        w.kind: w.nodes for w in rig.pool.warnings(rig.now) if w.kind in ("slow_node", "cold_node")
    }


def test_each_node_and_the_pool_have_an_hour_of_times_hits_and_causes():
    rig, timeline = (rig := Rig(2)), rig.pool.timeline
    tick(rig, 1)
    keys = rig.text(1_024)
    rig.store("n0", keys)
    send(rig, "n0", keys, 125, 1_024)
    send(rig, "n1", keys, 500, 0)
    send(rig, "n1", rig.text(512), 250, 0)
    tick(rig, 3_600)
    pool, node = timeline.columns(POOL), timeline.columns("n1")
    assert (pool["requests"], pool["first_token_p50_ms"], pool["first_token_p90_ms"]) == (
        [3],
        [250],
        [500],
    )
    assert (pool["hit_tokens"], node["hit_tokens"]) == ([1_024], [0])
    assert (node["passed_over_tokens"], node["new_tokens"]) == ([1_024], [514])
    tick(rig, int(KEPT_S) - 3_580)
    assert (timeline.nodes(), timeline.columns(POOL)["requests"]) == ([], [])


def test_a_slow_and_cold_node_is_named_until_it_is_mended_and_the_event_stays():
    rig = Rig()
    keys = rig.text(1_024)

    def traffic(seconds, broken=None):
        for _ in range(seconds):
            for node in [*rig.nodes] * 2:
                send(rig, node, keys, *((900, 0) if node == broken else (60, 1_024)))
            tick(rig, 1)

    traffic(60)
    assert not outliers(rig)
    began = rig.now
    traffic(30, "n2")
    assert outliers(rig) == {"slow_node": ("n2",), "cold_node": ("n2",)}
    traffic(30)
    assert not outliers(rig)
    (event,) = [each for each in rig.pool.journal.events(rig.now) if each.kind == "slow_node"]
    assert event.message.startswith("Node n2 is slow")
    assert began < event.began_at <= began + 20 < began + 30 < event.ended_at <= began + 50


def test_uneven_requests_on_equal_nodes_name_none():
    rig, chance = Rig(16), random.Random(5)
    keys = rig.text(1_024)
    for _ in range(300):
        for node in chance.choices([*rig.nodes], k=16):
            send(
                rig, node, keys, 300 * chance.lognormvariate(0, 1), chance.choice([0, 1_024, 1_024])
            )
        tick(rig, 1)
    assert not [e for e in rig.pool.journal.events(rig.now) if e.kind in ("slow_node", "cold_node")]


def test_nodes_that_change_together_share_an_event():
    rig = Rig(3)
    tick(rig, 1)
    rig.set_health("n1", down="it refuses connections")
    tick(rig, 1)
    rig.pool.fleet.remove(rig.nodes["n1"])
    tick(rig, 1)
    assert [event.message for event in rig.pool.journal.events(rig.now)] == [
        "Node n1 left the pool.",
        "Node n1 became down: it refuses connections.",
        "3 nodes joined the pool.",
    ]
