"""Puts one publisher's batches in order: fills gaps from replay, and notices restarts.

Batches name no process, and a restarted engine says nothing. So after any break in the
connection, what we hold is in doubt until replay returns our last batch unchanged.
"""

import zlib
from collections import deque
from enum import Enum, auto
from typing import Protocol

from msgspec import Struct

from kvatlas_agent.events.decode import Batch, decode

_RECENT_BATCHES = 4096
_MAX_BUFFERED = 20_000


class Message(Struct, gc=False):
    sequence: int
    since: int  # The numbers from here up to `sequence` were not lost, but belong to other ranks.
    fingerprint: int
    payload: bytes
    batch: Batch


def read_message(sequence: int, payload: bytes) -> Message:
    fingerprint = len(payload) << 32 | zlib.crc32(payload)
    return Message(sequence, sequence, fingerprint, payload, decode(payload))


class Position(Struct):
    sequence: int | None = None  # of the last batch applied
    fingerprint: int = 0
    process: str | None = None  # whatever the engine's metrics show of its identity


class Trust(Enum):
    """Whether the engine is known to be the process that sent the last applied batch.

    Applying a batch leads from any state to PROVEN. A restart leads from any state but EMPTY to
    UNHEARD. The other transitions are:

        UNHEARD          -> EMPTY     a replay ends with nothing
        EMPTY            -> UNHEARD   the connection breaks
        PROVEN, VOUCHED  -> BROKEN    the connection breaks
        BROKEN          <-> VOUCHED   a scrape shows the same process, or no longer does
        BROKEN, VOUCHED  -> PROVEN    replay returns our last batch unchanged
    """

    UNHEARD = auto()  # there is no position yet
    EMPTY = auto()  # there is no position, and the engine has published nothing
    PROVEN = auto()
    BROKEN = auto()  # the connection broke: nothing is claimed, and the next batch counts as a loss
    # Like BROKEN, but metrics show the same process, so the next batch in order is proof.
    VOUCHED = auto()


_IN_DOUBT = Trust.BROKEN, Trust.VOUCHED


class Sink(Protocol):
    def apply(self, message: Message) -> None: ...

    def lose(self, reason: str) -> None:
        """Events were missed for good."""

    def restart(self) -> None:
        """The engine is a new process, or has never stored anything."""


class _Round(Struct):
    """One request to the replay socket."""

    answered: bool = False
    progressed: bool = False


class Sequencer:
    def __init__(self, sink: Sink, position: Position, *, has_replay: bool) -> None:
        self._sink = sink
        self._has_replay = has_replay
        self.position = position
        self._trust = Trust.UNHEARD if position.sequence is None else Trust.BROKEN
        self.repairing = has_replay  # live batches are buffered until a replay has been tried
        self._buffered: deque[tuple[Message, _Round | None]] = deque()
        self._round: _Round | None = None
        last = position.sequence
        self._recent = {} if last is None else {last: position.fingerprint}
        self._last_live = self._expected - 1
        self._before_gap: int | None = None
        self._torn: int | None = None

    @property
    def unproven(self) -> bool:
        return self._trust in _IN_DOUBT

    @property
    def is_current(self) -> bool:
        """Whether the sink has all that the engine is known to have published."""
        return self._trust in (Trust.EMPTY, Trust.PROVEN) and not self.repairing

    @property
    def is_answered(self) -> bool:
        """Whether the replay under way has returned a batch."""
        return self._round is not None and self._round.answered

    def live(self, message: Message) -> None:
        if not self.repairing:
            self._take_live(message, may_repair=self._has_replay)
            return
        self._buffered.append((message, self._round))
        if len(self._buffered) > _MAX_BUFFERED:
            self._round = None
            self._release(None, "the replay is too slow")

    def disconnected(self) -> None:
        self._trust = Trust.UNHEARD if self.position.sequence is None else Trust.BROKEN
        if not self.unproven:
            self.position.process = None
        self.repairing = self._has_replay
        self._round = None
        self._buffered.clear()

    def identify(self, process: str | None) -> bool:
        """Apply the process identity from the engine's metrics. True if the position changed."""
        known = self.position.process
        if self.unproven:
            self._trust = Trust.VOUCHED if known is not None and process == known else Trust.BROKEN
        if process is not None and process != known:
            if known is not None:
                self._restart()
                self._buffered.clear()
                self.repairing = self._has_replay
            if not self.unproven:
                self.position.process = process
        return self.position.process != known

    def ask(self) -> int:
        """Begin a replay, and return the sequence number to ask for.

        That is the last applied batch, whose content shows whether the engine is still the same
        process.
        """
        self._round = _Round()
        return self.position.sequence or 0

    def replayed(self, message: Message) -> bool:
        """False if the rest of this replay is of no use."""
        current = self._round
        if current is None:
            return False
        current.answered = True
        if message.sequence < self._expected and not self._mends(message):
            known = self._recent.get(message.sequence)
            if known is not None and known != message.fingerprint:
                self._restart_and_ask_again()
            elif message.sequence == self.position.sequence:
                self._trust = Trust.PROVEN
            return self._round is not None
        while self._buffered and self._expected <= self._buffered[0][0].sequence < message.sequence:
            self._take_live(self._buffered.popleft()[0], may_repair=False)
        if message.sequence > self._expected and current.progressed:
            # A long replay can overflow the engine's socket. The next one may have the rest.
            self._round, self.repairing = None, True
            return False
        self._apply(message, "the engine's replay does not have them")
        current.progressed = True
        return True

    def replay_ended(self, *, whole: bool) -> None:
        """Finish a replay. `whole` says that its end marker arrived."""
        current, self._round = self._round, None
        if current is None:
            return
        if whole and not current.answered:
            if self.unproven:
                self._round = current
                self._restart_and_ask_again()
                return
            if self._trust is Trust.UNHEARD and not self._buffered:
                self._trust = Trust.EMPTY
                self._sink.restart()
        if whole:
            self._release(current, "the engine's replay does not have them")
        elif current.progressed:
            self.repairing = True
        elif self._buffered or not self.unproven:
            self._release(None, "the engine's replay socket does not answer")

    @property
    def _expected(self) -> int:
        return 0 if self.position.sequence is None else self.position.sequence + 1

    def _release(self, ended: _Round | None, cause: str) -> None:
        """Apply the buffered batches. One that came during the replay `ended` may start another."""
        buffered, self._buffered, self.repairing = self._buffered, deque(), False
        for message, during in buffered:
            if self.repairing:
                self._buffered.append((message, None))
            else:
                may_repair = ended is not None and during is ended
                self._take_live(message, may_repair=may_repair, cause=cause)

    def _take_live(self, message: Message, *, may_repair: bool, cause: str = "") -> None:
        sequence = message.sequence
        if message.batch.torn and sequence != self._expected:
            return  # an unreadable batch's sequence number cannot be trusted either
        if sequence < self._expected and not self._mends(message):
            if self._was_applied(message):
                self._last_live = max(self._last_live, sequence)
                return
            if self._before_gap is None or sequence <= self._before_gap:
                self._restart()
        if may_repair and (message.batch.torn or self.unproven or message.since > self._expected):
            self._buffered.append((message, self._round))
            self.repairing = True
            return
        if not cause:
            cause = "replay does not have them" if self._has_replay else "there is no replay socket"
        self._apply(message, cause)
        self._last_live = sequence

    def _mends(self, message: Message) -> bool:
        """Whether this is a readable copy of the last batch, which was unreadable."""
        return message.sequence == self._torn and not message.batch.torn

    def _was_applied(self, message: Message) -> bool:
        # A replay delivered it before the live socket did.
        overtaken = message.sequence > self._last_live
        known = self._recent.get(message.sequence)
        if known is None:
            return overtaken and not self.unproven
        return known == message.fingerprint and (overtaken or not self.unproven)

    def _apply(self, message: Message, cause: str) -> None:
        position, sequence, expected = self.position, message.sequence, self._expected
        if message.since > expected:
            self._before_gap = position.sequence
            self._sink.lose(f"batches {expected} to {sequence - 1} were missed, and {cause}")
        elif sequence < expected and not self._mends(message):
            self._before_gap = None
            self._sink.lose(f"the engine's sequence went from {position.sequence} to {sequence}")
        elif self._trust is Trust.BROKEN:
            self._sink.lose("the engine may have restarted: no replay returned the last batch")
        if self._trust is Trust.BROKEN:
            position.process = None
        if position.sequence is None:
            self._last_live = sequence - 1
        position.sequence, position.fingerprint = sequence, message.fingerprint
        self._trust = Trust.PROVEN
        self._torn = sequence if message.batch.torn else None
        self._recent[sequence] = message.fingerprint
        if len(self._recent) > 2 * _RECENT_BATCHES:
            self._recent = dict(list(self._recent.items())[-_RECENT_BATCHES:])
        self._sink.apply(message)

    def _restart_and_ask_again(self) -> None:
        # Batches buffered before the replay began are dropped. They are from the old process, or
        # else the new process will replay them.
        self._buffered = deque((m, None) for m, during in self._buffered if during is self._round)
        self._restart()
        self.repairing = True

    def _restart(self) -> None:
        self.position.sequence = self.position.process = None
        self._trust = Trust.EMPTY if self._trust is Trust.EMPTY else Trust.UNHEARD
        self._round = self._before_gap = self._torn = None
        self._recent.clear()
        self._last_live = -1
        self._sink.restart()
