"""Writes a trace of the requests that ran, for `kvatlas simulate` and `kvatlas tune`.

A request only leaves a note in a queue. A thread of its own hashes and writes it, and when that
thread or the disk cannot keep up, notes are dropped.
"""

import asyncio
import fcntl
import hashlib
import hmac
import logging
import os
import queue
import stat
import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import msgspec

from kvatlas import NodeStatus, SetupError
from kvatlas_core.keys import KEY_BYTES, chain_keys, pack_tokens, root_seed
from kvatlas_routing.apis import Work
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import ApiResponse
from kvatlas_routing.tokenize.prompt import Prompt

_MARK, _VERSION = "kvatlas_trace", 1
_ID_BYTES = 4  # enough, since an id only has to tell apart the blocks that follow the same ones
_PIECE_BYTES = 32 * KEY_BYTES
_REMEMBERED_PIECES = 16_384  # of 512 tokens; about 10 MB
_WAITING_TOKENS = 4_000_000
_NOTE_TOKENS = 256  # what a note itself counts for
_CLOSE_S = 3.0
_WARN_EVERY_S = 60.0

log = logging.getLogger("kvatlas.gateway")


class _Note(NamedTuple):
    prompt: Prompt
    lora: str | None
    salt: str | None
    session: str | None
    nodes: Sequence[NodeStatus]
    fields: dict[str, object]  # written as they are


class Recorder:
    def __init__(self, path: Path, max_bytes: int, secret: bytes) -> None:
        """Recordings that are made under the same `secret` have the same ids."""
        self._path, self._max_bytes = path, max_bytes
        self._secret = hmac.digest(secret, b"kvatlas recording", "sha256")
        self._ids_of_piece = lru_cache(_REMEMBERED_PIECES)(self._hash_piece)
        self._file = _open(path)
        self._notes: queue.SimpleQueue[_Note | None] = queue.SimpleQueue()
        # One for each thread to change.
        self._queued_tokens = self._taken_tokens = 0
        self._full = False
        self._warned_at = -_WARN_EVERY_S
        self._writer = threading.Thread(target=self._write_notes, name="recorder", daemon=True)
        self._writer.start()
        log.info("recording to %s", path)

    def note(
        self,
        request: ApiRequest,
        prompt: Prompt,
        response: ApiResponse,
        nodes: Sequence[NodeStatus],
    ) -> None:
        if self._full or request.api.work is Work.COUNTS:
            return
        if self._queued_tokens - self._taken_tokens > _WAITING_TOKENS:
            self._warn("it cannot be written as fast as they come")
            return
        duration_s = time.monotonic() - request.arrived_at
        fields: dict[str, object] = {
            _MARK: _VERSION,
            "time_s": round(time.time() - duration_s, 4),
            "duration_s": round(duration_s, 4),
            "model": request.pool,
            "input_length": response.prompt_tokens or len(prompt.tokens),
            "output_length": response.output_tokens
            or (1 if request.api.work is Work.RUNS_ONCE else None),
            "cached_tokens": response.cached_tokens,
        }
        session = request.session and request.session_id()
        self._queued_tokens += len(prompt.tokens) + _NOTE_TOKENS
        self._notes.put(_Note(prompt, request.lora, request.salt, session, nodes, fields))

    async def close(self) -> None:
        self._notes.put(None)
        await asyncio.to_thread(self._writer.join, _CLOSE_S)

    def _write_notes(self) -> None:
        while note := self._notes.get():
            try:
                self._append(self._line(note))
            except (OSError, ValueError, TypeError) as error:
                self._warn(getattr(error, "strerror", None) or type(error).__name__)
            self._taken_tokens += len(note.prompt.tokens) + _NOTE_TOKENS
        os.close(self._file)

    def _line(self, note: _Note) -> bytes:
        seed = root_seed(note.lora, note.salt, self._secret)
        keys = chain_keys(pack_tokens(note.prompt.tokens), seed, note.prompt.media)
        pieces = (keys[at : at + _PIECE_BYTES] for at in range(0, len(keys), _PIECE_BYTES))
        capacities = [node.capacity_tokens for node in note.nodes if node.capacity_tokens]
        fields = note.fields | {
            "session": note.session and self._hash(note.session.encode(), 8).hex(),
            "nodes": len(note.nodes),
            "cache_tokens": median_low(capacities) if capacities else None,
            "blocks": b"".join(map(self._ids_of_piece, pieces)),
        }
        return msgspec.json.encode({name: v for name, v in fields.items() if v is not None}) + b"\n"

    def _hash_piece(self, keys: bytes) -> bytes:
        """Keys will not do as ids: whoever has one can test guesses at the next block's text."""
        time.sleep(0)  # lets the event loop run at once
        starts = range(0, len(keys), KEY_BYTES)
        return b"".join([self._hash(keys[at : at + KEY_BYTES], _ID_BYTES) for at in starts])

    def _hash(self, content: bytes, size: int) -> bytes:
        return hashlib.blake2s(content, key=self._secret, digest_size=size).digest()

    def _append(self, line: bytes) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)  # a gateway's workers share the file
        try:
            self._append_alone(line)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _append_alone(self, line: bytes) -> None:
        size = os.fstat(self._file).st_size
        if size and os.pread(self._file, 1, size - 1) != b"\n":  # after a kill, or a full disk
            line = b"\n" + line
        if size + len(line) > self._max_bytes and not self._full:
            self._full = True
            log.warning("%s has reached --record-mib, so recording has stopped", self._path)
        if not self._full:
            os.write(self._file, line)

    def _warn(self, cause: str) -> None:
        if (now := time.monotonic()) - self._warned_at >= _WARN_EVERY_S:
            self._warned_at = now
            log.warning("requests are missing from %s: %s", self._path, cause)


def _open(path: Path) -> int:
    """To append to, if it is new or a recording."""
    try:
        file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC, 0o600)
    except OSError as error:
        raise SetupError(f"cannot record to {path}: {error.strerror}") from None
    opening = f'{{"{_MARK}":{_VERSION},'.encode()
    if stat.S_ISREG(os.fstat(file).st_mode) and opening.startswith(os.pread(file, len(opening), 0)):
        return file
    os.close(file)
    raise SetupError(f"cannot record to {path}: it exists, and is not a recording of this format")
