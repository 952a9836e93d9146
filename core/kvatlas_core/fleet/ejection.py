"""Outlier detection: ejects a node whose requests fail or hang, and readmits it once it recovers.

Such a node passes its health check and looks idle, so it would otherwise attract extra traffic.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Final

from kvatlas_core.fleet.backoff import Backoff
from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.hangs import LEAST_SILENCE_S, HangDetector
from kvatlas_core.fleet.node import Node
from kvatlas_core.fleet.outcomes import Ending, Outcomes, RequestOutcome, prompt_id
from kvatlas_core.fleet.request import Request

_FIRST_PAUSE_S: Final = 1.0  # the wait before a probe request; it doubles with each failed probe
_LONGEST_PAUSE_S: Final = 120.0
# A pool with much traffic can afford to probe sooner, and still keep probes under 1% of it.
_SHORTENED_PAUSE_S: Final = 30.0
_PLACEMENTS_PER_PROBE: Final = 300
_GOOD_PROBES: Final = 2
_GOOD_ON_PROBATION: Final = 12
_PROBE_WAIT_S: Final = 10.0
_SLOW: Final = 3  # A request is slow once it has waited this many times the pool's 95th percentile.
_RETRY_S: Final = 10.0
_KEPT_RETRIES: Final = 1024


class EjectionState(Enum):
    # Takes traffic. -> EJECTED when its requests fail or hang much more than the pool's.
    HEALTHY = auto()
    # Takes traffic only as a last resort. -> PROBE_READY after a pause.
    EJECTED = auto()
    # Eligible for one probe request. -> PROBING when it gets one, or PROBATION if none comes.
    PROBE_READY = auto()
    # Runs a probe. -> EJECTED if that fails; else PROBE_READY, or PROBATION after enough good
    # probes.
    PROBING = auto()
    # Takes traffic again. -> EJECTED on one failure, or HEALTHY after enough good requests.
    PROBATION = auto()


@dataclass(slots=True)
class _NodeRecord:
    state: EjectionState = EjectionState.HEALTHY
    since: float = 0.0
    placements_before: int = 0  # the pool's count of placements when the node entered this state
    reason: str = ""
    pause_s: float = 0.0
    good: int = 0  # the requests that it has served since its last ejection
    probe: Booking | None = None
    hangs: HangDetector = field(default_factory=HangDetector)
    was_loaded: bool = False  # its engine has had several requests at once during this state

    def pause_longer(self) -> None:
        self.pause_s = min(2 * self.pause_s or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)


class Ejection:
    """Outlier detection for one pool, which reports each booking's start, first token and end."""

    def __init__(self, fleet: Fleet) -> None:
        self.count = 0  # how many ejections there have been
        self._fleet = fleet
        self._outcomes = Outcomes()
        self._backoff = Backoff(fleet)
        self._records: dict[Node, _NodeRecord] = {}
        self._placements = 0
        # Recent times to first token, or to the end of a request whose first token was not
        # reported.
        self._waits_s: deque[float] = deque(maxlen=256)
        self._slow_s = float("inf")
        # By prompt id, the node on which the prompt last failed, and when.
        self._retries: dict[int, tuple[str, float]] = {}

    def steer(self, request: Request, now: float) -> None:
        """End the backoffs that are over, and make a retry avoid the node that just failed it."""
        if now >= self._backoff.next_end:
            self._backoff.end_pauses(now)
        if self._retries and request.keys:
            node, failed_at = self._retries.get(prompt_id(request), ("", now))
            request.avoid = node if now - failed_at < _RETRY_S else ""

    def opened(self, booking: Booking) -> None:
        self._placements += 1
        self._record(booking.node).hangs.opened(booking)
        for node in (booking.node, booking.decode_node):
            if node and node.health.on_trial:
                self._enter(node, EjectionState.PROBING, booking.placed_at)
                self._record(node).probe = booking

    def answered(self, booking: Booking, now: float) -> None:
        self._record(booking.node).hangs.answered(booking, now)
        self._backoff.answered(booking.node)
        self._outcomes.add(RequestOutcome(Ending.SERVED, booking.node, booking, now))
        if booking.timed:
            self._waits_s.append(now - booking.placed_at)

    def served(self, booking: Booking, now: float) -> None:
        if booking.first_token_at is None:
            self.answered(booking, now)
        self._pass_trial(booking.node, booking, now)
        if node := booking.decode_node:
            self._backoff.answered(node)
            self._outcomes.add(RequestOutcome(Ending.SERVED, node, booking, now))
            self._pass_trial(node, booking, now)

    def failed(self, booking: Booking, failed_node: str, busy: bool, now: float) -> None:
        """Record a failed request.

        `failed_node` is the node that its router blames, if any. `busy` says that this node
        rejected the request because its queue was full.
        """
        nodes = (booking.node, booking.decode_node)
        node = next((node for node in nodes if node and node.id == failed_node), booking.node)
        if failed_node and node.id != failed_node:
            return  # the placement came too late, and the router chose a node by itself
        if busy and failed_node and self._accept_as_busy(node, booking, now):
            return
        if booking in self._record(node).hangs.waiting:
            # After a long wait it may be a timeout, which in a busy pool is no node's fault.
            soon = now - booking.placed_at < LEAST_SILENCE_S
            ending = Ending.BLAMED if failed_node and (soon or busy) else Ending.UNCLEAR
            self._note(Ending.HUNG if self._hung(booking, now) else ending, node, booking, now)
        elif failed_node and (booking.first_token_at is not None or node is not booking.node):
            self._outcomes.take_back(node, booking.placed_at)
            self._note(Ending.BLAMED, node, booking, now)
        self._eject_if_outlier(node, now)

    def closed(self, booking: Booking, now: float) -> None:
        """Record the end of a booking, after any call of `served` or `failed`.

        A booking that ends without either counts against its node only if the request hung.
        """
        waiting = self._record(booking.node).hangs.waiting
        if booking in waiting and self._hung(booking, now):
            self._note(Ending.HUNG, booking.node, booking, now)
            self._eject_if_outlier(booking.node, now)
        waiting.pop(booking, None)
        for node in (booking.node, booking.decode_node):
            if node and node.health.ejected and self._record(node).probe is booking:
                # The caller abandoned the probe, perhaps because it hung.
                if node not in self._fleet.busy:
                    self._record(node).pause_longer()
                self._enter(node, EjectionState.EJECTED, now)

    def scraped(self, node: Node, now: float) -> None:
        record, engine = self._record(node), node.load.engine
        record.hangs.scraped(engine, node.sequence, now)
        if engine and engine.running + engine.waiting > 1:  # more than a probe
            record.was_loaded = True

    def tick(self, now: float) -> None:
        """Call it about once a second, to notice hangs and to offer probes."""
        if waits_s := sorted(self._waits_s):
            self._slow_s = _SLOW * waits_s[len(waits_s) * 95 // 100]
        self._backoff.end_pauses(now)
        hanging = []
        for node, record in list(self._records.items()):
            if self._fleet.nodes.get(node.id) is not node or node.health.down:
                self._forget(node)  # an engine that comes back starts with a clean record
            elif hung := record.hangs.find(self._slow_s, now):
                for booking in hung:
                    self._note(Ending.HUNG, node, booking, now)
                hanging.append(node)
        # Nodes are judged only after all hangs are recorded, so that a stall of the whole pool does
        # not single out the first node.
        for node in hanging:
            self._eject_if_outlier(node, now)
        for node, record in self._records.items():
            if node.health.ejected:
                self._review(node, record, now)

    def _review(self, node: Node, record: _NodeRecord, now: float) -> None:
        waited_s, placements = now - record.since, self._placements - record.placements_before
        was_offered = record.state is EjectionState.PROBE_READY
        if record.state is EjectionState.EJECTED:
            affordable = waited_s >= _SHORTENED_PAUSE_S and placements >= _PLACEMENTS_PER_PROBE
            # The node may have failed only because its queue was full, without its routers saying
            # so. It is therefore probed as soon as its engine has emptied.
            engine = record.hangs.engine(now)
            emptied = record.was_loaded and engine and not (engine.running or engine.waiting)
            if waited_s >= record.pause_s or affordable or emptied:
                self._enter(node, EjectionState.PROBE_READY, now)
        # A node that gets no probe goes on probation, unless it still has bookings: then placement
        # is avoiding it because of the requests that still hang.
        untaken = waited_s >= _PROBE_WAIT_S and placements and not node.load.bookings
        if was_offered and untaken:
            self._enter(node, EjectionState.PROBATION, now)
        if self._ejections_left(node) < 0:
            self._enter(node, EjectionState.HEALTHY, now)

    def _accept_as_busy(self, node: Node, booking: Booking, now: float) -> bool:
        """Whether to treat a rejection as overload and not as a failure.

        A node that keeps reporting a full queue while it does no work is no longer believed.
        """
        hangs = self._record(node).hangs
        idle = not hangs.is_working(now) if hangs.engine(now) else node.load.bookings <= 1
        if credible := self._backoff.refused(node, booking.placed_at, idle, now):
            hangs.answered(booking, now)
        return credible

    def _hung(self, booking: Booking, now: float) -> bool:
        return self._record(booking.node).hangs.ended_hung(booking, self._slow_s, now)

    def _note(self, ending: Ending, node: Node, booking: Booking, now: float) -> None:
        record, outcome = self._record(node), RequestOutcome(ending, node, booking, now)
        record.hangs.waiting.pop(booking, None)
        self._outcomes.add(outcome)
        self._remember_failure(outcome.prompt, node, ending, now)
        excused = ending is Ending.UNCLEAR and record.good >= _GOOD_PROBES
        if record.probe is booking or (record.state is EjectionState.PROBATION and not excused):
            self._eject(node, record.reason, now)

    def _pass_trial(self, node: Node, booking: Booking, now: float) -> None:
        record = self._record(node)
        if record.probe is booking:
            record.good += 1
            passed = record.good >= _GOOD_PROBES
            self._enter(node, EjectionState.PROBATION if passed else EjectionState.PROBE_READY, now)
        elif record.state is EjectionState.PROBATION:
            record.good += 1
            if record.good >= _GOOD_ON_PROBATION:
                self._enter(node, EjectionState.HEALTHY, now)

    def _remember_failure(self, prompt: int, node: Node, ending: Ending, now: float) -> None:
        """Remember where a prompt failed, so that its retry avoids that node.

        A failure that may be the caller's fault counts only the second time, since the retry would
        lose its cached prefix.
        """
        again = self._retries.pop(prompt, None)
        self._retries[prompt] = (node.id if again or ending is not Ending.UNCLEAR else ""), now
        if len(self._retries) > _KEPT_RETRIES:
            del self._retries[next(iter(self._retries))]

    def _eject_if_outlier(self, node: Node, now: float) -> None:
        record = self._record(node)
        open_since = (booking.placed_at for booking in reversed(record.hangs.waiting))
        if not node.health.ejected and (reason := self._outcomes.verdict(node, open_since)):
            self._eject(node, reason, now)

    def _eject(self, node: Node, reason: str, now: float) -> None:
        record = self._record(node)
        if not node.health.ejected:
            if self._ejections_left(node) < 1:
                return
            self.count += 1
        if record.state is EjectionState.HEALTHY and now - record.since > _LONGEST_PAUSE_S:
            record.pause_s = 0.0
        record.pause_longer()
        record.reason, record.good = reason, 0
        self._enter(node, EjectionState.EJECTED, now)

    def _ejections_left(self, node: Node) -> int:
        """How many more nodes of this role may be ejected.

        The limit is half of the working ones.
        """
        role = node.info.role

        def count() -> int:
            peers = [n.health for n in self._fleet.nodes.values() if n.info.role is role]
            working = [h for h in peers if not (h.down or h.stale or h.drained)]
            return len(working) // 2 - sum(bool(health.ejected) for health in working)

        return self._fleet.derived(("room to eject", role), count)

    def _enter(self, node: Node, state: EjectionState, now: float) -> None:
        record = self._record(node)
        record.state, record.since, record.probe = state, now, None
        record.placements_before, record.was_loaded = self._placements, False
        out = state not in (EjectionState.HEALTHY, EjectionState.PROBATION)
        if node.health.ejected and not out:
            self._outcomes.of_node.pop(node, None)
        elif state is EjectionState.PROBE_READY:
            record.hangs.start_over()  # its unanswered requests predate any recovery
        self._mark(node, record.reason if out else "", on_trial=state is EjectionState.PROBE_READY)

    def _mark(self, node: Node, reason: str, on_trial: bool) -> None:
        if self._fleet.nodes.get(node.id) is node:
            health = node.health._replace(ejected=reason, on_trial=on_trial)
            self._fleet.update(node, node.info, health)

    def _forget(self, node: Node) -> None:
        del self._records[node]
        self._backoff.forget(node)
        self._outcomes.of_node.pop(node, None)
        self._mark(node, "", on_trial=False)

    def _record(self, node: Node) -> _NodeRecord:
        return self._records.get(node) or self._records.setdefault(node, _NodeRecord())
