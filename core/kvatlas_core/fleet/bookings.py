"""Open placements. Each counts as load, and as cache that is about to exist, until it ends."""

from collections.abc import Iterator
from itertools import islice
from typing import Final

from sortedcontainers import SortedDict

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.miss import Miss
from kvatlas_core.fleet.node import Node
from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Promise
from kvatlas_core.index.planes import Tier
from kvatlas_core.keys import KEY_BYTES

_TICKS_PER_S: Final = 10  # leases end in batches this often
_TOKENS_PER_WEIGHT: Final = 32_768
_WATCHED: Final = 32  # of a node's unstreamed bookings, how many are looked for in each event
_SCRAPE_AGE_S: Final = 2.0  # how old an engine's metrics usually are, at most


class Booking:
    gpu_tokens: int = 0  # the part of `expected_tokens` that the node claimed on its GPU
    claimed_tokens: int = 0  # the part that it claimed on any tier
    reach: tuple[int, int, int, int] = (0, 0, 0, 0)  # the same in grains, using tiers up to each
    work: float = 0.0  # its prefill, in tokens weighed by their position
    decode_node: Node | None = None
    decoding: bool = False
    prefilled_at: float | None = None  # when its first token or its engine's events showed that
    node_prefilled_ms: float = 0.0  # the `prefilled_ms` of the node that decodes it, at that time
    audited: bool = False
    served: bool = False  # its router finished it without reporting a failure
    timed: bool = True  # its time to first token is a valid sample of the node's speed
    found_tokens: int | None = None  # the cached tokens that the engine reported
    miss: Miss | None = None  # as it was expected on its node
    first_token_at: float | None = None
    number: int = 0  # in the order of placement
    sequence: int = 0  # the node's last delta when the request was placed
    promise: Promise | None = None  # the keys that this request is about to add to the node
    lease_end: int = 0
    origin: Request | None = None  # the request as first placed, if its router has since moved it

    def __init__(
        self, request: Request, node: Node, placed_at: float, expected_tokens: int
    ) -> None:
        self.request, self.node, self.placed_at = request, node, placed_at
        # The tokens that will be cached once the node's earlier bookings have run.
        self.expected_tokens = expected_tokens

    @property
    def prefill_tokens(self) -> int:
        return max(self.request.tokens - self.expected_tokens, 0)

    @property
    def weight(self) -> int:
        """How much the booking counts against limits. A long prompt's keys take more memory."""
        return 1 + self.request.tokens // _TOKENS_PER_WEIGHT

    def note_prefilled(self, now: float) -> None:
        """Call it once the booking has left its node's prefill queue."""
        self.prefilled_at = now
        self.node_prefilled_ms = (self.decode_node or self.node).load.prefilled_ms


class Bookings:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._open: dict[str, Booking] = {}
        self._ending: SortedDict[int, dict[str, Booking]] = SortedDict()
        # The bookings that await a first token, each with the time at which that is long overdue.
        self._queued: dict[Booking, float] = {}
        # By node, those of them whose replies are not streamed, oldest first. Each has the key that
        # the node will store last, or an empty one if its prefill completes no block.
        self._unstreamed: dict[Node, dict[Booking, bytes]] = {}
        self.queues = 0  # nodes with prefill booked
        self._opened = 0
        self.weight = 0
        self.weight_by_router: dict[str, int] = {}
        self.count_by_tenant: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Booking]:
        return iter(list(self._open.values()))

    @property
    def queued(self) -> int:
        """How many await their first token."""
        return len(self._queued)

    def get(self, booking_id: str) -> Booking | None:
        return self._open.get(booking_id)

    def open(self, booking: Booking) -> None:
        request, node = booking.request, booking.node
        assert request.booking_id not in self._open
        self._open[request.booking_id] = booking
        self._weigh(request.router, booking.weight)
        self._count(request.tenant, 1)
        self._lease(booking, booking.placed_at)
        self._opened += 1
        booking.sequence, booking.number = node.sequence, self._opened
        if booking.decode_node:
            booking.decode_node.load.book(request.tokens, request.keys, self._fleet.grain)
        node.load.book(request.tokens, request.keys, self._fleet.grain)
        self.queues += not node.load.queued_tokens and booking.prefill_tokens > 0
        node.load.enqueue(request.tokens, booking.prefill_tokens, booking.work, booking.placed_at)
        due_in_s = node.load.ready_at - booking.placed_at
        self._queued[booking] = booking.placed_at + 2 * due_in_s + _SCRAPE_AGE_S
        if not request.stream:
            self._unstreamed.setdefault(node, {})[booking] = self._last_key(booking)
        start = booking.expected_tokens // self._fleet.grain
        booking.promise = self._fleet.index.promise(node.slot, request.keys, start)

    def start_decoding(self, booking: Booking, now: float) -> None:
        self.extend_lease(booking, now)
        self._end_prefill(booking, now)

    def extend_lease(self, booking: Booking, now: float) -> None:
        self._unlease(booking)
        self._lease(booking, now)

    def close(self, booking: Booking, now: float) -> None:
        request = booking.request
        del self._open[request.booking_id]
        self._weigh(request.router, -booking.weight)
        self._count(request.tenant, -1)
        self._unlease(booking)
        self._end_prefill(booking, now)
        (booking.decode_node or booking.node).load.release(
            request.tokens, request.keys, self._fleet.grain
        )
        if booking.promise:
            self._fleet.index.retract(booking.promise)

    def first_expired(self, now: float) -> Booking | None:
        if self._ending:
            lease_end, ending = self._ending.peekitem(0)
            if lease_end <= now * _TICKS_PER_S:
                return ending[next(reversed(ending))]
        return None

    def dequeue_stored(self, node: Node, now: float) -> list[Booking]:
        """End the prefill of the node's unstreamed bookings, as far as its events show it.

        An engine announces a prompt's last block when it has computed it, and prefills in order.
        """
        if not (unstreamed := self._unstreamed.get(node)):
            return []
        watched = list(islice(unstreamed.items(), _WATCHED))
        keys = b"".join([key for _, key in watched])
        stored, _ = self._fleet.index.partition([node.slot], Tier.GPU, 0, keys)
        while watched and not (watched[-1][1] and watched[-1][1] in stored):
            watched.pop()
        return self._dequeue_prefilled([booking for booking, _ in watched], now)

    def dequeue_before(self, booking: Booking, now: float) -> list[Booking]:
        """End the prefill of the unstreamed bookings that were ahead of this one on its node."""
        ahead = []
        for other in self._unstreamed.get(booking.node, ()):
            if other.number >= booking.number:
                break
            ahead.append(other)
        return self._dequeue_prefilled(ahead, now)

    def dequeue_overdue(self, now: float) -> set[Node]:
        """Stop counting overdue bookings as queued if their engine reports an empty queue.

        Their first tokens may never be reported, because the router died or the response is not
        streamed. Returns the nodes whose load changed.
        """
        nodes = set()
        for booking, overdue_at in list(self._queued.items()):
            engine = booking.node.load.engine
            if now > overdue_at and engine and not engine.waiting:
                self._dequeue(booking, now)
                nodes.add(booking.node)
        return nodes

    def _last_key(self, booking: Booking) -> bytes:
        keys = booking.request.keys
        grains = len(keys) // KEY_BYTES
        grains -= grains % booking.node.block_grains
        is_new = grains * self._fleet.grain > booking.gpu_tokens
        return keys[(grains - 1) * KEY_BYTES : grains * KEY_BYTES] if is_new else b""

    def _dequeue_prefilled(self, bookings: list[Booking], now: float) -> list[Booking]:
        for booking in bookings:
            self._dequeue(booking, now)
        for booking in bookings:
            booking.note_prefilled(now)
        return bookings

    def _end_prefill(self, booking: Booking, now: float) -> None:
        if not booking.decoding:
            booking.decoding = True
            self._dequeue(booking, now)
            if booking.decode_node:
                request = booking.request
                booking.node.load.release(request.tokens, request.keys, self._fleet.grain)

    def _dequeue(self, booking: Booking, now: float) -> None:
        if self._queued.pop(booking, None) is not None:
            load, prefill_tokens = booking.node.load, booking.prefill_tokens
            load.dequeue(booking.request.tokens, prefill_tokens, booking.work, now)
            self.queues -= not load.queued_tokens and prefill_tokens > 0
            if not booking.request.stream:
                unstreamed = self._unstreamed[booking.node]
                del unstreamed[booking]
                if not unstreamed:
                    del self._unstreamed[booking.node]

    def _count(self, tenant: str, change: int) -> None:
        if tenant and (count := self.count_by_tenant.pop(tenant, 0) + change):
            self.count_by_tenant[tenant] = count

    def _weigh(self, router: str, weight: int) -> None:
        self.weight += weight
        if total := self.weight_by_router.get(router, 0) + weight:
            self.weight_by_router[router] = total
        else:
            del self.weight_by_router[router]

    def _lease(self, booking: Booking, now: float) -> None:
        booking.lease_end = int((now + booking.request.lease_s) * _TICKS_PER_S) + 1
        if (ending := self._ending.get(booking.lease_end)) is None:
            ending = self._ending[booking.lease_end] = {}
        ending[booking.request.booking_id] = booking

    def _unlease(self, booking: Booking) -> None:
        ending: dict[str, Booking] = self._ending[booking.lease_end]
        del ending[booking.request.booking_id]
        if not ending:
            del self._ending[booking.lease_end]
