"""Decides when a request is better served by a peer, which is another cluster.

Both clusters give a request a score: its wait, plus its prefill weighed by what that costs others.
Ours gives way if a peer seems to beat our score. Its router then offers it to that peer, which
takes it only if its own score really is lower. So no peer is asked while we are idle.
"""

from collections import Counter, OrderedDict
from math import inf
from typing import Final, NamedTuple

from kvatlas_core.admission.queue import Queue
from kvatlas_core.fleet.request import MARK_TOKENS, GaveWay, Request, Rival, sampled_keys
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.estimates import Estimates

# A second of prefill counts as at least this many of waiting, or conversations would lose their
# caches to every small difference between two queues.
_PREFILL_WEIGHT: Final = 4.0
_REMEMBERED_KEYS: Final = 262_144  # for all peers; 67M tokens
_OUT_S: Final = 3_600.0  # the score that is reported for a pool that cannot serve


class _Away(NamedTuple):
    """A request that has given way to a peer, and has not ended."""

    request: Request
    rival: str
    lease_ends_at: float


class Overflow:
    def __init__(self, queue: Queue, estimates: Estimates) -> None:
        self._queue, self._estimates = queue, estimates
        self._sent: OrderedDict[int, str] = OrderedDict()  # a sample of keys, and who has each
        self._away: dict[str, _Away] = {}  # by booking id
        self.away_by_tenant: Counter[str] = Counter()

    def compare(self, arrival: Arrival) -> GaveWay | None:
        """None if the request is best served here."""
        node = arrival.cheapest(1)[0]
        cost = arrival.cost(node)
        wait_s = self._queue.expected_wait_s(arrival, cost.queue_ms / 1000)
        # Its prefill also delays all that are queued. So two overloaded clusters do not swap
        # conversations, which would only make both compute them again.
        weight = _PREFILL_WEIGHT + len(self._queue.waiting) / len(arrival.nodes)
        score_s = wait_s + weight * (cost.prefill_ms + cost.reload_ms) / 1000
        ours = GaveWay("", node.info.version, score_s, wait_s)
        per_s = node.load.prefill_tokens_per_ms * 1000
        return self._give_way(arrival.request, ours, score_s, per_s, arrival.now)

    def while_out(self, request: Request, version: str, now: float) -> GaveWay | None:
        """For a pool that cannot serve, whose nodes have or last had this version."""
        ours = GaveWay("", request.version or version, _OUT_S, _OUT_S)
        per_s = self._estimates.averages.tokens_per_ms * 1000
        return self._give_way(request, ours, inf, per_s, now)

    def extend_lease(self, booking_id: str, now: float) -> None:
        if away := self._away.get(booking_id):
            self._away[booking_id] = _Away(away.request, away.rival, now + away.request.lease_s)

    def end(self, booking_id: str, was_served: bool) -> Request | None:
        """Returns the request, if it was one that had given way."""
        if not (away := self._away.pop(booking_id, None)):
            return None
        request, rival, _ = away
        self.away_by_tenant[request.tenant] -= 1
        if not self.away_by_tenant[request.tenant]:
            del self.away_by_tenant[request.tenant]
        for key in sampled_keys(request.keys) if was_served else ():
            self._sent[key] = rival
            self._sent.move_to_end(key)
        while len(self._sent) > _REMEMBERED_KEYS:
            self._sent.popitem(last=False)
        return request

    def expire(self, now: float) -> None:
        for booking_id in [each for each, (_, _, ends_at) in self._away.items() if ends_at <= now]:
            self.end(booking_id, was_served=False)

    def _give_way(
        self, request: Request, ours: GaveWay, to_beat_s: float, per_s: float, now: float
    ) -> GaveWay | None:
        if request.offer_s is not None:
            return ours if request.offer_s < to_beat_s else None
        best = ""
        for rival in request.rivals:
            if ours.version in rival.versions and rival.delay_s < to_beat_s:
                score_s = self._score_s(request, rival, per_s)
                if score_s < to_beat_s:
                    best, to_beat_s = rival.name, score_s
        if not best:
            return None
        self._away[request.booking_id] = _Away(request, best, now + request.lease_s)
        self.away_by_tenant[request.tenant] += 1
        return GaveWay(best, ours.version, ours.score_s, ours.wait_s)

    def _score_s(self, request: Request, rival: Rival, per_s: float) -> float:
        """A peer is taken to be as fast as we are, and to have what we have sent it."""
        keys = sampled_keys(request.keys)
        known = [n for n, key in enumerate(keys, 1) if self._sent.get(key) == rival.name]
        cached_tokens = known[-1] * MARK_TOKENS if known else 0
        prefill_s = self._estimates.work(request.tokens, cached_tokens) / per_s
        return rival.delay_s + _PREFILL_WEIGHT * prefill_s
