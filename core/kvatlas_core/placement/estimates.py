"""What a pool learns from its traffic, and the per-node quotes that the cost function reads."""

from collections import deque
from dataclasses import dataclass
from typing import Final

from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.load import NodeLoad
from kvatlas_core.fleet.node import Node
from kvatlas_core.fleet.rates import DEFAULT_TOKENS_PER_MS, FadingRate, Rate, Slope, plausible
from kvatlas_core.keys import stable_hash
from kvatlas_core.placement.decode_speeds import DecodeSpeeds
from kvatlas_core.placement.quotes import Quotes
from kvatlas_core.placement.reload_speeds import ReloadSpeeds

_SHARE_WINDOW: Final = 100  # a node's share of traffic is measured over this many requests
_UNDER_LOAD: Final = 4  # `max_share` applies only to a node with at least this many bookings
# These three are the numbers of samples that the moving averages in `Averages` span.
_BUSY_MEMORY: Final = 64
_DECODE_MEMORY: Final = 256
_REPORT_MEMORY: Final = 16
_LEAST_DECODE_MS: Final = 500.0
_MOST_DECODE_MS: Final = 60_000.0
# A prefill under both of these limits is not sampled, since its time is mostly network and
# scheduling.
_SAMPLE_MS: Final = 12.0
_SAMPLE_TOKENS: Final = 1_024
# An event may be 100 ms late, so it times only a request that took at least this long.
_EVENT_SAMPLE_MS: Final = 250.0
_ROOMY_KV: Final = 0.6  # the KV usage up to which a request is taken not to have waited for room
_SAME_SPEED: Final = 1.25  # nodes within this factor of the typical rate differ only by noise
_MOST_DIFFERENT: Final = 20.0
# The typical rate is updated only when it is off by this factor, since an update recomputes every
# node's quote.
_DRIFT: Final = 1.1
# A node's measured rates are forgotten after this long without a sample, so that a node that was
# once slow is tried again.
_FORGET_RATE_S: Final = 120.0
_NEWCOMERS: Final = 4
_LEAST_P90_MS: Final = 1.0
_MOST_P90_MS: Final = 600_000.0
_P90_STEP: Final = 0.05


@dataclass(slots=True)
class Averages:
    """What a pool has learned about its nodes as a whole."""

    # A typical node's prefill speed at the start of a prompt.
    tokens_per_ms: float = DEFAULT_TOKENS_PER_MS
    slope: float = 0.0  # the relative extra cost of a token for each token before it
    residual_ms: float = 2_500.0  # how much longer a request that is decoding will hold its KV
    busy: float = 0.0  # the share of nodes that recent arrivals found with a queue
    p90_ms: float = 1_000.0  # the 90th percentile of time to first token
    reported: float = 1.0  # the share of requests whose prefill is seen to end


class Estimates:
    """Learns speeds and averages from traffic. Call `requote` whenever a node's load changes."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._quotes = Quotes()
        self._rate = Rate(memory=512)
        self._slope = Slope()
        self._stored = FadingRate(memory_s=60.0)
        self.capacity_tokens = 0
        self._arrivals: deque[NodeLoad] = deque()
        self._tokens_until_fading = 0.0
        self.averages = Averages()
        self.decoding, self.reloads = DecodeSpeeds(), ReloadSpeeds()
        self._decode_ms = 2 * self.averages.residual_ms  # the mean time from first token to end
        self.newcomers: deque[Node] = deque(maxlen=_NEWCOMERS)

    def quotes(self, now: float) -> Quotes:
        return self._fleet.derived("quotes", lambda: self._enrol(now))

    def requote(self, node: Node) -> None:
        if self._fleet.by_slot.get(node.slot) is node:
            self._quotes.set(node.slot, node.load)

    def work(self, tokens: int, cached_tokens: int) -> float:
        """A prompt's prefill, in tokens weighed by their position."""
        middle = (tokens + cached_tokens) / 2
        return max(tokens - cached_tokens, 0) * (1 + self.averages.slope * middle)

    @property
    def knows_speed(self) -> bool:
        return self._rate.tokens_per_ms() is not None

    def finished(self, booking: Booking, output_tokens: int, now: float) -> None:
        """`output_tokens` is 0 if the router did not report them."""
        was_seen = booking.prefilled_at is not None
        self.averages.reported += (was_seen - self.averages.reported) / _REPORT_MEMORY
        if output_tokens:
            self.decoding.observe(booking, output_tokens, now)

    def turnover_s(self, now: float) -> float:
        """How long the pool takes to overwrite all of its caches at the recent rate."""
        return self.capacity_tokens / max(self._stored.per_s(now), 1.0)

    def over_share(self, node: Node, max_share: float) -> bool:
        """Whether one more request would give a loaded node too many of the recent arrivals."""
        load, arrivals = node.load, len(self._arrivals) + 1
        return load.bookings >= _UNDER_LOAD and load.recent_arrivals + 1 > max_share * arrivals

    def arrived(self, booking: Booking, queues: int) -> None:
        """Record a placement. `queues` is the number of nodes that already had prefill booked."""
        load, averages = booking.node.load, self.averages
        averages.busy += (queues / len(self._fleet.nodes) - averages.busy) / _BUSY_MEMORY
        self._arrivals.append(load)
        load.recent_arrivals += 1
        if len(self._arrivals) > _SHARE_WINDOW:
            self._arrivals.popleft().recent_arrivals -= 1
        tokens = booking.prefill_tokens
        self._tokens_until_fading -= tokens
        if self._tokens_until_fading < 0:
            self._fade_stores()
        load.stored_tokens += tokens
        self._stored.add(tokens, booking.placed_at)

    def prefilled(
        self, bookings: list[Booking], elapsed_ms: float, now: float, by_event: bool = False
    ) -> None:
        """Learn prefill speed from requests of one node whose prefill is now known to be over.

        `elapsed_ms` is since the last of them was placed. Engines serve in order, so the first of
        them began no earlier than the node's previous prefill ended.
        """
        booking = bookings[-1]
        load, typical = booking.node.load, self.averages.tokens_per_ms
        if not booking.timed:
            return
        since_first_ms = elapsed_ms + (booking.placed_at - bookings[0].placed_at) * 1000
        ms = min(since_first_ms, (now - load.last_first_token) * 1000)
        load.last_first_token = now
        self._follow_p90(elapsed_ms)
        found = booking.found_tokens
        tokens = booking.prefill_tokens if found is None else booking.request.tokens - found
        if booking.claimed_tokens - booking.gpu_tokens >= _SAMPLE_TOKENS:
            if len(bookings) == 1 and found in (None, booking.expected_tokens):
                self._reloaded(booking, ms, now)
            return  # its time says little of prefill
        if tokens < _SAMPLE_TOKENS and tokens < _SAMPLE_MS * typical:
            return
        if by_event and elapsed_ms < _EVENT_SAMPLE_MS:
            return
        if plausible(tokens, elapsed_ms):
            self._sample(bookings, tokens, ms)
        else:
            load.rate.doubt()
            self._rate.doubt()
        measured = self._rate.tokens_per_ms(self.averages.slope) or typical
        if 1 / _DRIFT < measured / typical < _DRIFT:
            self._set_rate(load)
        else:
            self.averages.tokens_per_ms = measured
            self._requote_all()

    def decoded(self, ms: float) -> None:
        """Learn from a request's decode time how long a running request has left, on average.

        A new request is more likely to meet a long one, so samples are weighted by their length. It
        meets that request halfway through, on average.
        """
        ms, averages = min(max(ms, _LEAST_DECODE_MS), _MOST_DECODE_MS), self.averages
        self._decode_ms += (ms - self._decode_ms) / _DECODE_MEMORY
        averages.residual_ms += (
            (ms / 2 - averages.residual_ms) * ms / self._decode_ms / _DECODE_MEMORY
        )

    def resized(self) -> None:
        """Call it when the size of a node's cache has become known, or has changed."""
        self.capacity_tokens = sum([node.load.size_tokens for node in self._fleet.nodes.values()])
        self._tokens_until_fading = min(self._tokens_until_fading, self.capacity_tokens / 2)

    def age(self, load: NodeLoad, now: float) -> None:
        if now - load.last_first_token > _FORGET_RATE_S:
            load.rate.forget()
            self._set_rate(load)
        if now - load.last_decoded > _FORGET_RATE_S:
            load.decode_rate.forget()
            load.decode_slowness = 1.0

    def _sample(self, bookings: list[Booking], last_tokens: int, ms: float) -> None:
        """These prefills took `ms` together. The last of them computed `last_tokens`."""
        load, averages = bookings[-1].node.load, self.averages
        tokens, positions = 0, 0.0
        for booking in bookings:
            computed = last_tokens if booking is bookings[-1] else booking.prefill_tokens
            tokens += computed
            positions += computed * (booking.request.tokens - computed / 2)
        work, rate = tokens + averages.slope * positions, load.prefill_tokens_per_ms
        load.rate.add(tokens, ms, work / rate, positions)
        self._rate.add(tokens, ms, work / rate, positions)
        # On a full node, long prompts wait longest for room, which would pass for a steep slope.
        is_full = load.engine is not None and load.engine.kv_usage > _ROOMY_KV
        if self.knows_speed and len(bookings) == 1 and not is_full:
            time = min(ms * rate, 4 * work) / averages.tokens_per_ms
            self._slope.add(tokens, positions / tokens, time)
            averages.slope = self._slope.value

    def _reloaded(self, booking: Booking, ms: float, now: float) -> None:
        if self.knows_speed:
            prefill_ms = booking.work / booking.node.load.prefill_tokens_per_ms
            reach_tokens = [grains * self._fleet.grain for grains in booking.reach]
            self.reloads.observe(reach_tokens, ms - prefill_ms, now)

    def _follow_p90(self, ms: float) -> None:
        """Track the 90th percentile without storing samples.

        Nine steps down undo one step up, so the estimate settles where a tenth of the times are
        longer.
        """
        p90_ms = self.averages.p90_ms
        p90_ms *= 1 + _P90_STEP * (0.9 if ms > p90_ms else -0.1)
        self.averages.p90_ms = min(max(p90_ms, _LEAST_P90_MS), _MOST_P90_MS)

    def _set_rate(self, load: NodeLoad) -> None:
        typical = self.averages.tokens_per_ms
        speed = (load.rate.tokens_per_ms(self.averages.slope) or typical) / typical
        if 1 / _SAME_SPEED < speed < _SAME_SPEED:
            load.prefill_tokens_per_ms = typical
        else:
            speed = min(max(speed, 1 / _MOST_DIFFERENT), _MOST_DIFFERENT)
            load.prefill_tokens_per_ms = typical * speed

    def _fade_stores(self) -> None:
        """Halve each node's `stored_tokens`, whenever half of the pool's cache has been written."""
        for node in self._fleet.nodes.values():
            node.load.stored_tokens /= 2
        self._tokens_until_fading = self.capacity_tokens / 2
        self._requote_all()

    def _enrol(self, now: float) -> Quotes:
        for node in self._fleet.nodes.values():
            if node.load.joined_at is None:
                node.load.joined_at, node.load.tag = now, stable_hash(node.id)
                self.newcomers.append(node)
        self.resized()
        self._requote_all()
        return self._quotes

    def _requote_all(self) -> None:
        self._quotes.forget_speeds()
        for node in self._fleet.nodes.values():
            self._set_rate(node.load)
            self.requote(node)
