from kvatlas_core.fleet.request import GaveWay, Rival
from kvatlas_core.tenants.quota import TenantLimits
from tests.core.rig import Rig
from tests.core.tenants.test_tenancy import admit

WEST = (Rival("west", 0.08, frozenset({"default"})),)


def backlogged(requests):
    rig = Rig(nodes=2)
    for _ in range(20):
        rig.serve(rig.text(4_000), ms=400)
    for _ in range(requests):
        admit(rig, rig.text(4_000))
    return rig


def leaves(rig, keys, rivals=WEST, **fields):
    gave_way = isinstance(admit(rig, keys, rivals=rivals, **fields), GaveWay)
    rig.pool.finish(rig.booking_id, rig.now, failed=not gave_way)
    rig.pool.queue.cancel(rig.booking_id, rig.now)
    return gave_way


def test_a_request_leaves_only_a_backlog_and_only_for_its_own_version():
    idle = backlogged(0)
    assert not leaves(idle, idle.text(50_000))
    rig = backlogged(10)
    assert leaves(rig, rig.text(2_000))
    assert not leaves(rig, rig.text(2_000), (WEST[0]._replace(versions=frozenset({"v2"})),))
    assert not leaves(rig, rig.text(2_000), (WEST[0]._replace(delay_s=5.0),))
    rig.store("n0", history := rig.text(20_000))
    assert not leaves(rig, history + rig.text(100))


def test_a_conversation_stays_at_its_peer_while_that_is_cheaper():
    rig = backlogged(10)
    history = rig.text(8_000)
    assert leaves(rig, history)
    for booking_id in [*rig.pool.queue.waiting, *(b.request.booking_id for b in rig.pool.bookings)]:
        rig.pool.queue.cancel(booking_id, rig.now)
        rig.pool.finish(booking_id, rig.now, failed=True, cancelled=True)
    assert not leaves(rig, rig.text(8_000))
    assert leaves(rig, history + rig.text(500))
    assert not leaves(rig, history + rig.text(500), (WEST[0]._replace(delay_s=4.0),))


def test_an_offer_is_taken_only_if_it_is_beaten_and_is_free_otherwise():
    rig = backlogged(0)
    rig.pool.tenancy.set_limits({"east": TenantLimits(requests_per_min=1, tokens_per_min=600)})
    for _ in range(3):
        assert leaves(rig, rig.text(4_000), (), offer_s=1.0, tenant="east")
    assert not leaves(rig, rig.text(2_000), (), offer_s=1.0, tenant="east")
    for node in rig.nodes:
        rig.set_health(node, down="it died")
    assert leaves(rig, b"", (), offer_s=1e6) and leaves(rig, b"")


def test_two_overloaded_clusters_do_not_swap_a_cached_conversation():
    home, peer = backlogged(60), backlogged(40)
    home.store("n0", history := home.text(4_000))
    turn = history + home.text(500)
    gave_way = admit(home, turn, rivals=WEST)
    score_s = gave_way.score_s if isinstance(gave_way, GaveWay) else 0.0
    assert leaves(peer, turn, (), offer_s=score_s)  # that is, the peer declines
