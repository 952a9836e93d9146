"""The log of recent requests follows each booking, and stays bounded."""

from kvatlas_core.accounting import request_log
from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.request import Request
from tests.core.rig import Rig


def test_a_request_that_moves_to_a_fallback_has_passed_over_its_cache():
    rig = Rig(2)
    rig.store("n0", prompt := rig.text(1_600))
    assert rig.place(prompt).miss is None
    moved = Booking(Request(b"", 1_601, booking_id=rig.booking_id), rig.nodes["n1"], rig.now, 0)
    rig.pool.rebook(moved, failed_node="n0")
    (logged,) = rig.pool.requests.recent()
    assert (logged.chosen, logged.node, logged.end) == ("n0", "n1", "open")
    assert logged.miss == ("passed_over", 1_600, "")
    rig.pool.finish(rig.booking_id, rig.now + 2)
    rig.pool.finish(rig.booking_id, rig.now + 3, cancelled=True)  # reports may be repeated
    assert (logged.end, logged.waited_s(rig.now + 9)) == ("served", 2)


def test_only_the_newest_are_kept():
    rig = Rig(1)
    for _ in range(request_log.MAX_LOGGED + 5):
        rig.serve(b"")
    logged = list(rig.pool.requests.recent())
    assert (len(logged), logged[0].id) == (request_log.MAX_LOGGED, rig.booking_id)
