"""Moves a lone server's registry to etcd, once.

1. The folder gets the file `moving-to-etcd`. From then on no lone server may start on it, since
   the cluster may have changes that it lacks.
2. The registry is stored in etcd, with `moved_from` naming it. After a crash, that shows whether
   this step was done.
3. The file is renamed to `moved-to-etcd`, and the folder is never read again.

The lone server's registry itself is never changed.
"""

import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from kvatlas import SetupError
from kvatlas_proto.v1.registry_pb2 import PoolRecord, Registry
from kvatlas_server.registry.rocksdb import LocalRegistry, holds_registry

Replace = Callable[[Callable[[Registry | None], Registry | None]], Awaitable[None]]

_MOVING, _MOVED = "moving-to-etcd", "moved-to-etcd"

log = logging.getLogger(__name__)


async def move_to_etcd(data_dir: Path, replace: Replace) -> None:
    """Does nothing unless the folder holds a registry that has yet to move."""
    with _naming_the_folder(data_dir):
        if not holds_registry(data_dir) or (data_dir / _MOVED).exists():
            return
    with contextlib.closing(LocalRegistry(data_dir)) as local:

        def choose(in_etcd: Registry | None) -> Registry | None:
            with _naming_the_folder(data_dir):
                if in_etcd and _has_taken_in(in_etcd, local.registry):
                    (data_dir / _MOVING).touch()
                    return None
                if in_etcd and (models := _conflict(local.registry, in_etcd)):
                    (data_dir / _MOVING).unlink(missing_ok=True)
                    raise SetupError(_explain_conflict(data_dir, models))
                (data_dir / _MOVING).touch()
                _sync(data_dir)
            return _combined(local.registry, in_etcd or Registry())

        await replace(choose)
        with _naming_the_folder(data_dir):
            (data_dir / _MOVING).replace(data_dir / _MOVED)
            _sync(data_dir)
    log.info("the registry in %s has moved to etcd", data_dir)


def refuse_if_moved(data_dir: Path) -> None:
    if any((data_dir / name).exists() for name in (_MOVING, _MOVED)):
        raise SetupError(
            f"the registry in {data_dir} was handed over to etcd, so it lacks any change made "
            "since. Start this server with --etcd; or to run alone, give it an empty --data-dir "
            "and repeat the invalidations, drains and settings"
        )


def _has_taken_in(in_etcd: Registry, lone: Registry) -> bool:
    return (
        in_etcd.moved_from.registry_id == lone.id and in_etcd.moved_from.revision >= lone.revision
    )


def _conflict(lone: Registry, in_etcd: Registry) -> list[str]:
    """What etcd has decisions about, if keeping one registry would lose the other's."""
    ours, theirs = _decisions(lone), _decisions(in_etcd)
    return sorted(theirs) if ours and ours != theirs else []


def _decisions(registry: Registry) -> dict[str, object]:
    """What operators decided. Servers create a registry, and note clocks and empty pools."""
    decided: dict[str, object] = {f"tenant {n}": each for n, each in registry.tenants.items()}
    for model, rules in registry.pools.items():
        record = PoolRecord()
        record.CopyFrom(rules)
        record.retention_clock = 0
        record.ClearField("scaled_to_zero")
        if not record.settings.ByteSize():
            record.ClearField("settings")
        if record.ByteSize():
            decided[model] = record
    return decided


def _combined(lone: Registry, in_etcd: Registry) -> Registry:
    """The lone server's id is kept if possible, so that agents apply no change a second time."""
    combined = Registry()
    combined.CopyFrom(in_etcd if in_etcd.id and not _decisions(lone) else lone)
    if combined.id == lone.id:
        combined.moved_from.registry_id, combined.moved_from.revision = lone.id, lone.revision
    # Running servers would take a lower revision for a restored etcd, and write theirs back.
    combined.revision = max(lone.revision, in_etcd.revision + 1)
    for model, rules in (*lone.pools.items(), *in_etcd.pools.items()):
        if rules.retention_clock:
            record = combined.pools[model]
            record.retention_clock = max(record.retention_clock, rules.retention_clock)
    return combined


def _explain_conflict(data_dir: Path, models: list[str]) -> str:
    return (
        f"{data_dir} holds a lone server's registry, and etcd holds another, with decisions about "
        f"{', '.join(map(repr, models[:5]))}. Neither was changed. To keep the one in etcd, give "
        "this server an empty --data-dir. To keep the lone server's, start every server with a new "
        "--etcd-prefix, this one first. Then repeat the changes that only the other one had"
    )


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _naming_the_folder(data_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"cannot use {data_dir} (--data-dir), from which any registry must move to etcd: "
            f"{error.strerror}"
        ) from None
