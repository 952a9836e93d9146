"""A lone server's registry, in RocksDB."""

import asyncio
import contextlib
from pathlib import Path

from rocksdict import Options, Rdict, SstFileWriter

from kvatlas import SetupError, UnavailableError
from kvatlas_proto.v1.registry_pb2 import Registry
from kvatlas_server.registry.format import changed, decode, encode, new_registry
from kvatlas_server.registry.views import Change

_FOLDER = "registry"
_KEY = b"registry"


def holds_registry(data_dir: Path) -> bool:
    return (data_dir / _FOLDER).is_dir()


class LocalRegistry:
    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / _FOLDER
        self._staged = data_dir / "registry.next"
        self._lock = asyncio.Lock()
        self._options = Options(raw_mode=True)
        self._options.set_keep_log_file_num(2)
        try:
            data_dir.mkdir(parents=True, exist_ok=True)
            self._db = Rdict(str(self._path), self._options)
            stored = self._db.get(_KEY)
            self.registry = decode(stored, str(self._path)) if stored else new_registry()
            if not stored:
                self._write(self.registry)
        except SetupError:
            raise
        except Exception as error:  # rocksdict raises nothing more specific
            raise SetupError(self._explain(error)) from None

    async def update(self, change: Change) -> Registry:
        async with self._lock:
            registry = changed(self.registry, change)
            try:
                await asyncio.to_thread(self._write, registry)
            except Exception as error:
                raise UnavailableError(self._explain(error)) from None
            self.registry = registry
            return registry

    def close(self) -> None:
        with contextlib.suppress(Exception):  # every write is on disk already, or was refused
            self._db.close()

    def _write(self, registry: Registry) -> None:
        """A whole table is written aside, and then adopted in one step.

        A plain write that is refused stays in memory, and a later flush would store it after all.
        And RocksDB opens a torn log without a word, whereas it detects damage to a table.
        """
        try:
            table = SstFileWriter(self._options)
            table.open(str(self._staged))
            table[_KEY] = encode(registry)
            table.finish()
            self._adopt_staged()
            # Ingest the table twice, since a partly written manifest loses its last entry.
            with contextlib.suppress(Exception):
                self._db.ingest_external_file([str(self._staged)])
        finally:
            self._staged.unlink(missing_ok=True)

    def _adopt_staged(self) -> None:
        try:
            self._db.ingest_external_file([str(self._staged)])
        except Exception:  # after one failed write, RocksDB refuses all until it is opened again
            self.close()
            self._db = Rdict(str(self._path), self._options)
            self._db.ingest_external_file([str(self._staged)])

    def _explain(self, error: Exception) -> str:
        text = str(error)
        if "lock" in text.lower() and "LOCK" in text:
            return f"{self._path} is in use by another server; give each its own --data-dir"
        if "No space left" in text:
            return f"the disk that holds {self._path} is full"
        if "Corruption" in text or ("MANIFEST" in text and "appending" not in text):
            return f"the registry in {self._path} is damaged; restore it from a backup ({text})"
        return f"cannot use {self._path}: {text}"
