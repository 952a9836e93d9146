"""A node's saved form: a checkpoint in chunks, followed by a log of the blocks that changed."""

from typing import NamedTuple

import msgspec
from msgspec import Struct

from kvatlas_agent.events.sequencer import Position
from kvatlas_agent.mirror.mirror import Mirror
from kvatlas_agent.mirror.state import MirrorState
from kvatlas_agent.mirror.versions import VersionState

_CHUNK_BYTES = 256 << 10
_LOG_FACTOR = 4  # the log may grow to so many times its checkpoint
_SHORTEST_LOG_BYTES = 1 << 20


class Header(Struct):
    """A node's state apart from its blocks.

    Every entry has one, so a log that has lost its last entries is still a valid, older state.
    """

    model: str
    secret_id: int
    position: Position
    weights: VersionState
    mirror: MirrorState
    dp_rank: int | None = None


class _SavedEntry(Struct, array_like=True):
    header: msgspec.Raw
    records: dict[int, bytes]  # a group's blocks under its position, its anchors under ~position


class Saved(NamedTuple):
    entries: list[bytes]
    replaces: bool  # whether these entries replace all earlier ones


_encode = msgspec.msgpack.Encoder().encode


class Checkpoints:
    """Decides whether to write a full checkpoint next, or only the changes."""

    def __init__(self) -> None:
        self._room = 0
        self._header = b""

    def next(self, header: Header, mirror: Mirror) -> Saved | None:
        encoded = _encode(header)
        raw, unchanged, self._header = msgspec.Raw(encoded), encoded == self._header, encoded
        if mirror.needs_checkpoint or self._room <= 0:
            mirror.needs_checkpoint = False
            entries = [
                _encode(_SavedEntry(raw, {position: chunk}))
                for position, blocks in enumerate(mirror.tables)
                for chunk in blocks.all_records(_CHUNK_BYTES)
            ]
            anchors = {~i: each.all_records() for i, each in enumerate(mirror.anchors)}
            entries.append(_encode(_SavedEntry(raw, anchors)))
            self._room = max(_LOG_FACTOR * sum(map(len, entries)), _SHORTEST_LOG_BYTES)
            return Saved(entries, replaces=True)
        records = {i: blocks.changed_records() for i, blocks in enumerate(mirror.tables)}
        for position, each in enumerate(mirror.anchors):
            if changed := each.changed_records():
                records[~position] = changed
        if unchanged and not any(records.values()):
            return None
        entry = _encode(_SavedEntry(raw, records))
        self._room -= len(entry)
        return Saved([entry], replaces=False)


def restore(saved: list[bytes], secret: bytes) -> tuple[Header, Mirror]:
    """Raises ValueError if the entries are damaged."""
    try:
        entries = [msgspec.msgpack.decode(entry, type=_SavedEntry) for entry in saved]
        header = msgspec.msgpack.decode(entries[-1].header, type=Header)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    mirror = Mirror(secret, header.mirror)
    for position, blocks in enumerate(mirror.tables):
        blocks.restore([entry.records.get(position, b"") for entry in entries])
        anchors = b"".join(entry.records.get(~position, b"") for entry in entries)
        mirror.anchors[position].restore(anchors)
    return header, mirror
