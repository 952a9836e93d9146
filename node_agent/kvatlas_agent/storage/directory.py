"""The data directory: the agent's identity in `agent.json`, its nodes' entries in RocksDB.

Nothing is synced. A crash of the host takes the engine's cache with it, and entries that lack
their tail are an older state, which replay either brings up to date or leaves unproven.
"""

import errno
import fcntl
import logging
import os
import secrets
import shutil
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated

import msgspec
import rocksdict
from rocksdict import Options, Rdict, RdictIter, WriteBatch

from kvatlas import SetupError
from kvatlas_agent.storage.checkpoints import Saved

FORMAT = 1
_RETRY_S = 10.0
_NOT_DAMAGE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EMFILE

_log = logging.getLogger(__name__)

_Number = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]


class _Format(msgspec.Struct):
    format: int


class _Identity(_Format):
    agent_id: _Number
    epoch: _Number


class DataDirectory:
    """Raises SetupError if the directory is locked, unwritable or of a newer format."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._mirror = folder, folder / "mirror"
        self._db: Rdict | None = None
        self._retry_at = 0.0
        self._serials: dict[str, range] = {}  # the serial numbers of each node's entries
        self._unclaimed: dict[str, list[bytes]] = {}
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("a")
        except OSError as error:
            raise self._unusable(error) from None
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    @property
    def is_working(self) -> bool:
        return self._db is not None

    def next_epoch(self) -> int:
        self._epoch += 1
        return self._epoch

    def epoch_of_now(self) -> int:
        """One that is later than those which other agents took before, going by the clocks."""
        return max(self.next_epoch(), time.time_ns())

    def saved_nodes(self) -> list[str]:
        return list(self._unclaimed)

    def take(self, node: str) -> list[bytes]:
        """What was saved of a node before this start."""
        return self._unclaimed.pop(node, [])

    def drop_unclaimed(self) -> None:
        """Delete the nodes that the agent no longer serves."""
        self.forget(self._unclaimed)
        self._unclaimed.clear()

    def forget(self, nodes: Collection[str]) -> None:
        self.write(dict.fromkeys(nodes, Saved([], replaces=True)))
        for node in nodes:
            self._serials.pop(node, None)

    def write(self, saves: Mapping[str, Saved]) -> None:
        """All or nothing. After a failure nothing is written until `recover` says so."""
        if self._db is None or not saves:
            return
        batch = WriteBatch(raw_mode=True)
        for node, saved in saves.items():
            known = self._serials.get(node, range(0))
            for serial in known if saved.replaces else ():
                batch.delete(_key(node, serial))
            for serial, entry in enumerate(saved.entries, known.stop):
                batch.put(_key(node, serial), entry)
            first = known.stop if saved.replaces else known.start
            self._serials[node] = range(first, known.stop + len(saved.entries))
        try:
            self._db.write(batch)
        except Exception as error:  # rocksdict has no narrower type
            _log.error("cannot write to %s, so a restart would start cold: %s", self._folder, error)
            self._close_db()
            self._retry_at = time.monotonic() + _RETRY_S

    def recover(self, now: float) -> bool:
        """Recreate a failed database, at most every _RETRY_S. If True, save every node in full."""
        if self._db is not None or now < self._retry_at:
            return False
        self._retry_at = now + _RETRY_S
        try:
            self._start_empty()
        except SetupError:
            return False
        return True

    def close(self) -> None:
        self._close_db()
        self._lock.close()

    def _open(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            known = self._read_identity()
            self.agent_id = known.agent_id if known else secrets.randbits(62) + 1
            self._epoch = max(known.epoch + 1 if known else 0, time.time_ns())
            draft = self._folder / "agent.json.new"
            # Reserve epochs for this run, in case the clock is behind at the next start.
            identity = _Identity(FORMAT, self.agent_id, self._epoch + 1_000_000)
            draft.write_bytes(msgspec.json.encode(identity))
            if known is None:
                shutil.rmtree(self._mirror, ignore_errors=True)
            draft.replace(self._folder / "agent.json")
        except BlockingIOError:
            raise SetupError(
                f"{self._folder} is locked by another agent: give each its own --data-dir"
            ) from None
        except OSError as error:
            raise self._unusable(error) from None
        try:
            self._db = self._open_db()
            self._read_entries(self._db.iter())
            return
        except Exception as error:
            if any(os.strerror(number) in str(error) for number in _NOT_DAMAGE):
                raise self._unusable(error) from None
            cause = str(error)
            _log.warning("the mirror in %s is damaged, and starts empty: %s", self._folder, cause)
        # This is outside `except`, because the exception holds a cursor that keeps the database
        # open.
        self._start_empty()

    def _read_identity(self) -> _Identity | None:
        try:
            content = (self._folder / "agent.json").read_bytes()
            found = msgspec.json.decode(content, type=_Format).format
            if found > FORMAT:
                raise SetupError(
                    f"{self._folder} has the newer format {found}, and this agent reads {FORMAT}: "
                    "upgrade kvatlas, or delete the directory to start with an empty mirror"
                )
            return msgspec.json.decode(content, type=_Identity)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeError) as error:
            _log.warning("agent.json in %s is damaged, so all starts anew: %s", self._folder, error)
            return None

    def _read_entries(self, cursor: RdictIter) -> None:
        cursor.seek_to_first()
        while cursor.valid():
            key = cursor.key()
            node, serial = key[:-9].decode(), int.from_bytes(key[-8:], "big")
            known = self._serials.get(node, range(serial, serial))
            if serial != known.stop:
                raise ValueError(f"entry {known.stop} of node {node} is missing")
            self._serials[node] = range(known.start, serial + 1)
            self._unclaimed.setdefault(node, []).append(cursor.value())
            cursor.next()
        cursor.status()

    def _start_empty(self) -> None:
        self._close_db()
        self._serials.clear()
        self._unclaimed.clear()
        shutil.rmtree(self._mirror, ignore_errors=True)
        try:
            self._db = self._open_db()
        except Exception as error:
            raise self._unusable(error) from None

    def _open_db(self) -> Rdict:
        # It may hold tokens, and a data directory that the user made may be open to others.
        self._mirror.mkdir(mode=0o700, exist_ok=True)
        if self._mirror.stat().st_uid == os.geteuid():
            self._mirror.chmod(0o700)
        return Rdict(str(self._mirror), _options())

    def _close_db(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            try:
                db.close()
            except Exception as error:
                _log.debug("closing %s failed: %s", self._mirror, error)

    def _unusable(self, error: Exception) -> SetupError:
        cause = error.strerror if isinstance(error, OSError) else error
        return SetupError(f"cannot use the data directory {self._folder}: {cause}")


def _key(node: str, serial: int) -> bytes:
    return node.encode() + b"\0" + serial.to_bytes(8, "big")


def _options() -> Options:
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_compression_type(rocksdict.DBCompressionType.none())  # hashes do not compress
    options.set_write_buffer_size(8 << 20)
    # Entries are short-lived, and levels would copy each several times on its way down.
    options.set_compaction_style(rocksdict.DBCompactionStyle.universal())
    options.set_level_zero_file_num_compaction_trigger(6)
    options.set_max_manifest_file_size(1 << 20)
    options.set_max_log_file_size(1 << 20)
    options.set_keep_log_file_num(2)
    # A killed process can leave a partial last write. Damage before that should be reported.
    options.set_wal_recovery_mode(rocksdict.DBRecoveryMode.tolerate_corrupted_tail_records())
    return options
