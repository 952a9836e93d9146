"""How busy a node is, from its bookings and its engine's metrics, with nothing counted twice."""

from dataclasses import dataclass, field
from typing import Final, NamedTuple

from kvatlas_core.fleet.rates import DEFAULT_TOKENS_PER_MS, Rate
from kvatlas_core.fleet.running_prompts import RunningPrompts

_ASSUMED_CAPACITY_TOKENS: Final = 250_000
# An engine is saturated once this many more of its scrapes have shown a queue than have not.
_SATURATED: Final = 2
_KV_HAS_ROOM: Final = 0.8  # below this usage, requests do not wait for KV cache
_FEWEST_SLOTS: Final = 8  # a lower peak is more likely that of an engine that is busy prefilling
_SLOT_SCRAPES: Final = 4


class EngineLoad(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    capacity_tokens: int = 0  # 0 if unknown


_UNKNOWN: Final = EngineLoad()


@dataclass(slots=True)
class NodeLoad:
    bookings: int = 0
    queued: int = 0  # of those, the ones that await their first token
    queued_tokens: int = 0  # what they have to prefill
    queued_work: float = 0.0  # the same, with each token weighed by its position
    queued_prompt_tokens: int = 0  # the whole prompts of those bookings
    held_tokens: int = 0  # the whole prompts of all bookings
    shared_tokens: int = 0  # of those, the ones whose KV another booking holds too
    prompts: RunningPrompts = field(default_factory=RunningPrompts)
    engine: EngineLoad | None = None
    slots: int = 0  # the most requests that its engine runs at once; 0 until it has shown that
    recently_ended: int = 0  # the bookings that ended between its last two scrapes
    foreign_running: int = 0  # requests that bypassed kvatlas
    foreign_waiting: int = 0
    # KV cache in use beyond what the bookings explain. It is negative if they take less than that.
    unbooked_tokens: float = 0.0
    # Tokens recently added to its cache. The count decays as the pool's caches turn over.
    stored_tokens: float = 0.0
    recent_arrivals: int = 0
    ready_at: float = 0.0  # when its queue should be done
    # The speed that placement uses. It is the pool's typical speed until the node's is measured.
    prefill_tokens_per_ms: float = DEFAULT_TOKENS_PER_MS
    rate: Rate = field(default_factory=lambda: Rate(memory=64))
    last_first_token: float = float("-inf")
    prefilled_ms: float = 0.0  # the time that all its prefills so far should have taken
    decode_rate: Rate = field(default_factory=lambda: Rate(memory=32))  # of one reply
    decode_slowness: float = 1.0  # its time for an output token, to that of a typical node
    last_decoded: float = float("-inf")
    joined_at: float | None = None  # the time of the first request that could have gone to it
    tag: int = 0  # the hash of the node's id, for rendezvous hashing
    _peak: int = 0  # the most bookings since the last scrape
    _earlier_peak: int = 0  # and in the period before that
    _ended: int = 0  # since the last scrape
    _most_running: int = 0
    _at_most: int = 0  # the scrapes that have shown that many running, and others waiting
    _queue_level: int = 0  # rises with each scrape that shows a queue, and falls with any other

    @property
    def is_saturated(self) -> bool:
        """Whether its engine has a lasting queue, for want of slots, KV cache or prefill time."""
        return self._queue_level >= _SATURATED

    @property
    def size_tokens(self) -> int:
        return (self.engine.capacity_tokens if self.engine else 0) or _ASSUMED_CAPACITY_TOKENS

    @property
    def is_quiet(self) -> bool:
        """No booking has been open for two scrapes, so the same scrape again changes nothing."""
        return not (self.bookings or self._peak or self._earlier_peak or self._is_settling)

    @property
    def _is_settling(self) -> bool:
        """Whether more scrapes like the last would change `is_saturated`."""
        return bool(self.engine and self.engine.waiting) != self.is_saturated

    def could_fit(self, prompt_tokens: int) -> bool:
        return not (self.engine and 0 < self.engine.capacity_tokens < prompt_tokens)

    def book(self, prompt_tokens: int, keys: bytes, grain: int) -> None:
        self.bookings += 1
        self.held_tokens += prompt_tokens
        self.shared_tokens += self.prompts.add(keys) * grain
        if self.bookings > self._peak:
            self._peak = self.bookings

    def enqueue(self, prompt_tokens: int, prefill_tokens: int, work: float, now: float) -> None:
        self.queued += 1
        self.queued_tokens += prefill_tokens
        self.queued_work += work
        self.queued_prompt_tokens += prompt_tokens
        self.ready_at = max(self.ready_at, now) + work / self.prefill_tokens_per_ms / 1000

    def dequeue(self, prompt_tokens: int, prefill_tokens: int, work: float, now: float) -> None:
        self.queued -= 1
        self.queued_tokens -= prefill_tokens
        self.queued_work = self.queued_work - work if self.queued else 0.0
        self.queued_prompt_tokens -= prompt_tokens
        self.prefilled_ms += work / self.prefill_tokens_per_ms
        self.ready_at = now + self.queued_work / self.prefill_tokens_per_ms / 1000

    def release(self, prompt_tokens: int, keys: bytes, grain: int) -> None:
        self.bookings -= 1
        self.held_tokens -= prompt_tokens
        self.shared_tokens -= self.prompts.remove(keys) * grain
        self._ended += 1

    def scraped(self, engine: EngineLoad | None) -> None:
        """Take new engine metrics, and work out the load that bypassed kvatlas.

        Metrics are already old when they arrive, so they are compared with the recent peak of
        bookings and not with the current number.
        """
        self.engine = engine
        running, waiting, usage, capacity = engine or _UNKNOWN
        foreign = max(0, running + waiting - max(self._peak, self._earlier_peak))
        self.foreign_waiting = min(foreign, waiting)
        self.foreign_running = foreign - self.foreign_waiting
        self._earlier_peak, self._peak = self._peak, self.bookings
        self.recently_ended, self._ended = self._ended, 0
        self._queue_level = min(max(self._queue_level + (1 if waiting else -1), 0), _SATURATED + 1)
        self._learn_slots(running, waiting > 0 and usage < _KV_HAS_ROOM)
        # Queued bookings may hold no KV yet, so the bookings explain any usage from `least` to
        # `most`.
        most = self.held_tokens - self.shared_tokens
        least = most - self.queued_prompt_tokens if waiting else most
        used = capacity * min(usage, 1.0) if usage > 0 else 0.0
        self.unbooked_tokens = used - min(max(used, least), most) if capacity else 0.0

    def _learn_slots(self, running: int, waits_despite_room: bool) -> None:
        """The limit is a peak that it keeps reaching, and never passes while others wait."""
        if running > self._most_running:
            self._most_running, self._at_most, self.slots = running, 0, 0
        if waits_despite_room and running == self._most_running >= _FEWEST_SLOTS:
            self._at_most += 1
            if self._at_most >= _SLOT_SCRAPES:
                self.slots = running
