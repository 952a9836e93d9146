"""aiperf sessions. A later turn gives only its new input, and a delay after the last reply."""

from collections import defaultdict
from collections.abc import Iterator

from kvatlas_core.keys import stable_hash
from kvatlas_sim.readers.blocks import HashedRow, block_size_of, chained, whole_blocks
from kvatlas_sim.readers.mooncake import BLOCK_SIZE
from kvatlas_sim.readers.reading import Reading, TimeUnit
from kvatlas_sim.readers.rows import BadRowError, Line, Time, convert
from kvatlas_sim.readers.timestamps import REPLY_S_PER_TOKEN
from kvatlas_sim.trace import Row, Trace, build_trace


class _Turn(HashedRow, kw_only=True):
    session_id: int | str | None = None
    timestamp: Time | None = None
    delay: Time | None = None


Session = list[tuple[Line, _Turn]]


def read(lines: Iterator[Line], reading: Reading) -> Trace:
    reading.format = "aiperf"
    rows = [(line._replace(row=None), convert(line, _Turn)) for line in lines]
    block_size = block_size_of(rows, reading.block_size, BLOCK_SIZE)
    sessions = _sessions(rows)
    times = [turn.timestamp for _, turn in rows if turn.timestamp is not None]
    unit_s = reading.seconds_per_unit(times, TimeUnit.MS, len(rows) / max(len(times), 1))
    # Unix timestamps may be in any unit, so with them the delays stay in aiperf's usual ms.
    delay_s = unit_s if min(times, default=0) * unit_s < 1e9 else 1e-3
    adds = _turns_only_add(sessions, reading)
    if len(sessions) > 1 and len({session[0][1].timestamp for session in sessions}) == 1:
        reading.notes.append(
            f"All {len(sessions):,} sessions start at once; --clients N runs N of them at a time."
        )

    start_s = min(times, default=0) * unit_s

    def requests(number: int, session: Session) -> Iterator[Row]:
        ids: list[int] = []
        replied_s, context_tokens = start_s, 0
        for turn_number, (line, turn) in enumerate(session):
            new_ids = whole_blocks(line, turn.hash_ids, turn.input_length, block_size)
            tokens = context_tokens + turn.input_length
            # The trace has no ids for the previous reply. Fill its blocks with an id that is
            # unique to this turn, since no other session shares that text.
            unnamed = [stable_hash(str(number), str(turn_number))] * (
                tokens // block_size - len(ids) - len(new_ids)
            )
            ids = ids + unnamed + new_ids if context_tokens else new_ids + unnamed
            think_s = None if turn.delay is None else turn.delay * delay_s
            if turn.timestamp is None:
                think_s = think_s or 0.0
                time_s = replied_s + think_s
            else:
                time_s = turn.timestamp * unit_s
            yield Row(time_s, chained(ids), tokens, turn.output_length, number, think_s)
            replied_s = time_s + turn.output_length * REPLY_S_PER_TOKEN
            ids, context_tokens = (ids, tokens + turn.output_length) if adds else ([], 0)

    return build_trace(block_size, (row for each in enumerate(sessions) for row in requests(*each)))


def _sessions(rows: Session) -> list[Session]:
    sessions: dict[str | Line, Session] = defaultdict(list)
    for line, turn in rows:
        sessions[line if turn.session_id is None else str(turn.session_id)].append((line, turn))
    for session in sessions.values():
        timed = [turn.timestamp is not None for _, turn in session]
        if all(timed):
            session.sort(key=lambda each: each[1].timestamp or 0)
        elif any(timed) and not timed[0]:
            cause = "this turn comes before the one with its session's `timestamp`"
            raise BadRowError(session[0][0], f"{cause}; a session's rows must be in order")
    return list(sessions.values())


def _turns_only_add(sessions: list[Session], reading: Reading) -> bool:
    """Whether later turns hold only their new input, as in aiperf's own traces.

    Other traces give each turn's whole prompt. There, later turns start with the same block id
    as the session's first turn.
    """
    later = [(session[0][1], turn) for session in sessions for _, turn in session[1:]]
    repeats = sum(bool(t.hash_ids) and t.hash_ids[:1] == first.hash_ids[:1] for first, t in later)
    if 2 * repeats >= len(later):
        return False
    if all(turn.delay is None for _, turn in later):
        reading.notes.append(
            "Later turns do not repeat their session's first id, so each is read as only its new "
            "input. If the rows are whole prompts, remove `session_id`."
        )
    return True
