"""Arrival times from a `timestamp` field, which may be a number, a date, or absent."""

from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from kvatlas_sim.readers.reading import Reading, TimeUnit
from kvatlas_sim.readers.rows import BadRowError, Line, Time, convert
from kvatlas_sim.trace import Row

# An open-loop replay fixes arrival times in advance, so it must estimate when a reply ends.
REPLY_S_PER_TOKEN = 0.01
_UNTIMED_PER_S = 10


class _Turn(msgspec.Struct):
    delay: Time | None = None  # in ms, since the reply to the session's previous turn


def timed(requests: Iterable[tuple[Line, Row]], reading: Reading) -> list[Row]:
    """Sets each row's time from its line's `timestamp`, or spaces the rows evenly if none has one.

    A later turn of a conversation needs no timestamp. It is sent `delay` after the previous reply.
    """
    rows: list[Row] = []
    latest: dict[int | None, int] = {}  # the index of each conversation's last row so far
    follows: dict[int, int] = {}  # for each turn without a timestamp, the index of the one before
    kind = None
    for line, row in requests:
        time = _timestamp(line)
        if time is None and row.conversation is not None and row.conversation in latest:
            follows[len(rows)] = latest[row.conversation]
            row = row._replace(think_s=(convert(line, _Turn).delay or 0) / 1000)
        elif kind not in (None, kind := type(time)):
            cause = "either every row has a `timestamp`, or none does; and all are numbers or dates"
            raise BadRowError(line, cause)
        if isinstance(time, datetime):
            time = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        latest[row.conversation] = len(rows)
        rows.append(row._replace(time_s=len(rows) / _UNTIMED_PER_S if time is None else time))
    if kind is float:
        times = [row.time_s for index, row in enumerate(rows) if index not in follows]
        unit_s = reading.seconds_per_unit(times, TimeUnit.MS, len(rows) / len(times))
        rows = [row._replace(time_s=row.time_s * unit_s) for row in rows]
    else:
        reading.time_unit = None
        if kind is not datetime:
            pace = f"{_UNTIMED_PER_S} requests a second"
            reading.notes.append(f"No row has a `timestamp`, so they are replayed at {pace}.")
    for index, before in follows.items():
        replied_s = rows[before].time_s + rows[before].output_tokens * REPLY_S_PER_TOKEN
        rows[index] = rows[index]._replace(time_s=replied_s + (rows[index].think_s or 0))
    return rows


def _timestamp(line: Line) -> float | datetime | None:
    value = line.row.get("timestamp") if isinstance(line.row, dict) else None
    if value is None:
        return None
    try:
        if isinstance(value, str) and ":" in value:
            return datetime.fromisoformat(value)
        return float(convert(line._replace(row=value), Time))
    except (BadRowError, ValueError):
        cause = f"the `timestamp` {value!r:.40} is no number from 0 up, and no ISO 8601 date"
        raise BadRowError(line, cause) from None
