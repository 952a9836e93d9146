"""Keeps old copies of the registry from filling etcd.

etcd keeps every value that a key ever had until someone compacts its history, and by default
nobody does. A compaction takes the history of etcd's other users too, so it is put off for as
long as is safe, and then drops only the older half of what the servers have written.
"""

import logging
import struct

from kvatlas import UnavailableError
from kvatlas_server.registry.etcd_client import EtcdClient, EtcdEntry

HISTORY = "history"

# etcd's revision when the present period began, and the bytes written since. It is kept in etcd,
# so that the writes of all servers count, across restarts.
_RECORD = struct.Struct("<QQ")
# A period ends after this share of etcd's quota, which is 64 MiB by default. Two periods are
# kept at most, which leaves room for other users, and for other clusters.
_PERIOD_SHARE = 1 / 32
_OVERHEAD_BYTES = 1024  # of one write: keys, the record above, and half-empty pages

log = logging.getLogger(__name__)


class EtcdHistory:
    def __init__(self) -> None:
        self._quota_bytes = 0

    def make_room(
        self, etcd: EtcdClient, record: EtcdEntry | None, revision: int, size: int
    ) -> bytes:
        """Compact if it is due. Returns the record to store with a registry of `size` bytes."""
        self._quota_bytes = self._quota_bytes or etcd.quota_bytes()
        began, written = revision, 0
        if record and len(record.value) == _RECORD.size:
            began, written = _RECORD.unpack(record.value)
        if written > self._quota_bytes * _PERIOD_SHARE:
            try:
                # A later `began` means that the keys were copied from another etcd.
                if began <= revision:
                    etcd.compact(began)
                began, written = revision, 0
            except UnavailableError as error:
                log.warning("cannot compact etcd's history; the next change tries again: %s", error)
        return _RECORD.pack(began, written + size + _OVERHEAD_BYTES)
