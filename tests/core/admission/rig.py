"""A pool whose nodes are all busy, so that requests queue."""

from kvatlas_core.placement.offers import PlacementResult
from kvatlas_core.placement.settings import Admission, Settings
from tests.core.rig import Rig, only


class Queued(Rig):
    """Its nodes prefill 10,000 tokens a second, and each has one second of that booked."""

    def __init__(self, mode=Admission.FAIR, nodes=1, capacity_tokens=0, taught=False):
        super().__init__(nodes, capacity_tokens)
        self._ids = (f"own {number}" for number in self._ids)
        self.pool.placer.settings = Settings(admission=mode)
        self.queue, self.running, self.refused = self.pool.queue, [], {}
        for _ in range(8 * taught):
            self.serve(self.text(10_000), ms=1_000)
        for name in self.nodes:
            self.book(self.text(10_000), **only(name))
            self.running.append(self.booking_id)

    def ask(self, name, keys=None, wait_s=3_600, **fields):
        request = self.request(keys or self.text(10_000), wait_s=wait_s, **fields)
        request.booking_id = name

        def match():
            return self.pool.fleet.match(request)

        return self.pool.admit(request, match(), match, self.now)

    def release(self):
        placed = {}
        for queued, result in self.queue.release(self.now):
            found = placed if isinstance(result, PlacementResult) else self.refused
            found[queued.request.booking_id] = result
        self.running += placed
        return placed

    def step(self):
        """Run the oldest booking to its end, and return what that lets go."""
        booking = self.pool.bookings.get(self.running.pop(0))
        self.now += booking.prefill_tokens / 10_000
        self.pool.first_token(booking.request.booking_id, self.now)
        self.store(booking.node.id, booking.request.keys)
        self.pool.finish(booking.request.booking_id, self.now)
        return list(self.release())

    def drain(self):
        order = []
        while self.queue.waiting:
            order += self.step()
        return order


def backlog_that_the_gate_now_stops(count):
    """Its node could start a request, but has no room for a cold one."""
    rig = Queued(Admission.AGENTS, capacity_tokens=100_000)
    for number in range(count):
        rig.ask(str(number), rig.text(6_000))
    rig.book(rig.text(30_000))
    for booking_id in (rig.running[0], rig.booking_id):
        rig.pool.first_token(booking_id, rig.now)
    rig.queue.recomputation.observe(300_000, 300_000, 100_000)
    return rig
