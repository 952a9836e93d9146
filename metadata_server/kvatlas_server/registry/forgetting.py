"""Keeps old invalidations from filling the registry, without ever lifting one.

No server can know that the last engine of an old version is gone. So a forgotten version stays in
a Bloom filter of fixed size, which may bar a version wrongly but never admits one wrongly. A
forgotten adapter leaves only a revision: a node that is behind it loses every adapter's blocks.
"""

import hashlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kvatlas_proto.v1.registry_pb2 import Registry

_CROWDED_BYTES = 256 << 10
_ALWAYS_KEPT = 100
_FILTER_BYTES = 256 << 10  # with 100,000 versions in it, it wrongly bars 1 in 7,000


class _Invalidation(NamedTuple):
    revision: int
    model: str
    name: str
    of_version: bool


def forget_old_invalidations(registry: Registry) -> None:
    """Forget the older half of the invalidations if the registry is large. Call it on changes."""
    _recall_moved_versions(registry)
    while registry.ByteSize() - len(registry.forgotten_versions) > _CROWDED_BYTES:
        old = sorted(_forgettable(registry))[:-_ALWAYS_KEPT]
        if not old:
            return
        _forget(registry, old[: (len(old) + 1) // 2])


def is_forgotten(forgotten_versions: bytes, model: str, version: str) -> bool:
    if not forgotten_versions:
        return False
    bits = _bits(model, version, len(forgotten_versions))
    return all(forgotten_versions[byte] & mask for byte, mask in bits)


def _recall_moved_versions(registry: Registry) -> None:
    """List a forgotten invalidation again when a node is moved to that version.

    The agent must see that the version was invalidated, so that it drops its old blocks.
    """
    if not (forgotten := registry.forgotten_versions):
        return
    for model, rules in registry.pools.items():
        new = {move.version for move in rules.moves.values() if move.revision == registry.revision}
        for version in new - rules.invalidated_versions.keys():
            if rules.versions_forgotten_at and is_forgotten(forgotten, model, version):
                rules.invalidated_versions[version] = rules.versions_forgotten_at


def _forgettable(registry: Registry) -> Iterator[_Invalidation]:
    for model, rules in registry.pools.items():
        # These are kept, since it still matters whether the move or the invalidation came first.
        moved_to = {move.version for move in rules.moves.values()}
        for name, revision in rules.invalidated_versions.items():
            if name not in moved_to:
                yield _Invalidation(revision, model, name, of_version=True)
        for name, revision in rules.invalidated_adapters.items():
            yield _Invalidation(revision, model, name, of_version=False)


def _forget(registry: Registry, invalidations: list[_Invalidation]) -> None:
    forgotten = bytearray(registry.forgotten_versions or _FILTER_BYTES)
    for revision, model, name, of_version in invalidations:
        rules = registry.pools[model]
        if of_version:
            del rules.invalidated_versions[name]
            rules.versions_forgotten_at = max(rules.versions_forgotten_at, revision)
            for byte, mask in _bits(model, name, len(forgotten)):
                forgotten[byte] |= mask
        else:
            del rules.invalidated_adapters[name]
            rules.adapters_forgotten_at = max(rules.adapters_forgotten_at, revision)
    if any(forgotten):
        registry.forgotten_versions = bytes(forgotten)


def _bits(model: str, version: str, size: int) -> Iterator[tuple[int, int]]:
    """A version's bits in the Bloom filter. This is part of the stored format."""
    digest = hashlib.sha256(f"{model}\0{version}".encode()).digest()
    for (word,) in struct.iter_unpack("<I", digest):
        yield word // 8 % size, 1 << word % 8
