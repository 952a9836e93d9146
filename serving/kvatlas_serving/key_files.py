"""Files of accepted API keys or tokens, which may be edited while a program runs."""

import errno
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from kvatlas import SetupError
from kvatlas.transport.files import decode_text, read_file

Keys = TypeVar("Keys")

# These errors mean that this process is short of resources, not that the file is bad.
_OUR_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

log = logging.getLogger(__name__)


class KeyFile(Generic[Keys]):
    """Only the keys on the file's good lines count, so no mistake in it keeps a revoked key alive.

    A file that is empty or cannot be read grants nothing. A faulty file may merely be half
    written, so it takes effect at the second `reload` that finds it faulty.
    """

    def __init__(self, path: Path, parse: Callable[[str], tuple[Keys, dict[int, str]]]) -> None:
        """`parse` returns the keys of the good lines, and what is wrong with each other line."""
        self._path = path
        self._parse = parse
        self._was_faulty = False
        # By line number. Line 0 stands for the whole file. No message shows a key.
        self.faults: dict[int, str] = {}
        self.keys, faults = self._read_text(decode_text(read_file(path)))
        if faults:
            raise SetupError(self._describe(faults))

    def reload(self) -> None:
        try:
            keys, faults = self._read_text(decode_text(self._path.read_bytes()))
        except OSError as error:
            if error.errno in _OUR_OWN_LIMITS:
                return
            keys, faults = self._parse("")[0], {0: f"cannot be read: {error.strerror}"}
        may_be_half_written = faults and not self._was_faulty
        self._was_faulty = bool(faults)
        if may_be_half_written:
            return
        if faults and faults != self.faults:
            log.error("%s; only its good lines are in force", self._describe(faults))
        self.keys, self.faults = keys, faults

    def _read_text(self, text: str) -> tuple[Keys, dict[int, str]]:
        keys, faults = self._parse(text)
        return keys, faults if keys or faults else {0: "is empty, or holds only comments"}

    def _describe(self, faults: dict[int, str]) -> str:
        line, fault = min(faults.items())
        return f"{self._path}, line {line}: {fault}" if line else f"{self._path} {fault}"
