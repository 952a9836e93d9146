"""Drains for a shutdown. Each belongs to one engine process, and ends when another replaces it."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

_log = logging.getLogger(__name__)


class Drain(Struct, frozen=True):
    process: str | None = None  # the engine's start time, if its metrics show one
    engine_left: bool = False

    def after(self, *, process: str | None, left: bool, up: bool) -> "Drain | None":
        """The drain after one more look at the engine, or None if a new engine has come.

        Without a start time to compare, an engine that left and is up again counts as new.
        """
        left = left or self.engine_left
        if process and self.process:
            return Drain(process, left) if process == self.process else None
        if left:
            return None if up else Drain(self.process, left)
        return Drain(self.process or process)


class _File(Struct):
    format: Literal[1]
    drains: dict[str, Drain]


class Drains:
    """The drains of an agent's engines, by node id. A file keeps them through its restarts."""

    def __init__(self, data_dir: Path, engines: Collection[str] | None) -> None:
        """Only the saved drains of `engines` are kept, or all if the engines are not known yet."""
        self._path = data_dir / "drains.json"
        saved: dict[str, Drain] = {}
        try:
            saved = msgspec.json.decode(self._path.read_bytes(), type=_File).drains
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError, UnicodeError) as error:
            _log.warning("cannot read %s, so no engine counts as drained: %s", self._path, error)
        self._drains = {
            name: each for name, each in saved.items() if engines is None or name in engines
        }

    def get(self, engine: str) -> Drain | None:
        return self._drains.get(engine)

    def set(self, engine: str, drain: Drain | None) -> None:
        if drain == self.get(engine):
            return
        if drain is None:
            del self._drains[engine]
        else:
            self._drains[engine] = drain
        try:
            draft = self._path.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(_File(1, self._drains)))
            draft.replace(self._path)
        except OSError as error:
            _log.error("cannot save the drains, so a restart would lose this change: %s", error)
