"""The registry as it is stored, in RocksDB and in etcd alike.

One line names the format. Then come the CRC-32 of the rest, as four little-endian bytes, and a
`kvatlas.v1.Registry` message. Format 1 is the same, but never has forgotten invalidations.
"""

import secrets
import zlib

from kvatlas import LimitError, SetupError
from kvatlas_proto.v1.registry_pb2 import Registry
from kvatlas_server.registry.forgetting import forget_old_invalidations
from kvatlas_server.registry.views import Change

FORMAT_VERSION = 2
_NAME = b"kvatlas registry "
_MAX_BYTES = 1 << 20  # etcd takes 1.5 MiB a request


def new_registry() -> Registry:
    return Registry(id=secrets.randbits(64) or 1, revision=1)


def changed(registry: Registry, change: Change) -> Registry:
    draft = Registry()
    draft.CopyFrom(registry)
    draft.revision += 1
    change(draft)
    for model in [model for model, rules in draft.pools.items() if not rules.ByteSize()]:
        del draft.pools[model]
    forget_old_invalidations(draft)
    if draft.ByteSize() > max(_MAX_BYTES, registry.ByteSize()):
        raise LimitError(f"the registry would be larger than {_MAX_BYTES >> 20} MiB")
    return draft


def encode(registry: Registry) -> bytes:
    body = registry.SerializeToString(deterministic=True)
    return b"%s%d\n%s%s" % (_NAME, FORMAT_VERSION, _checksum(body), body)


def decode(stored: bytes, place: str) -> Registry:
    header, _, rest = stored.partition(b"\n")
    version = header.removeprefix(_NAME)
    if header.startswith(_NAME) and version.isdigit() and int(version) > FORMAT_VERSION:
        raise SetupError(
            f"the registry in {place} has format {int(version)}, and this release reads only up "
            f"to {FORMAT_VERSION}: run a newer kvatlas"
        )
    if header not in (_NAME + b"1", _NAME + b"2") or rest[:4] != _checksum(rest[4:]):
        raise SetupError(f"the registry in {place} is damaged; restore it from a backup")
    return Registry.FromString(rest[4:])


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
