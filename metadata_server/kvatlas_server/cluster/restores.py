"""Notices that the registry was restored from a backup, and takes its revision forward again.

Clients refuse a revision below one that they have seen, and agents skip the changes up to theirs.
A backup cannot know how far its registry went on, but agents say which revision they have applied.
"""

import asyncio
import contextlib
import logging
from functools import partial

from kvatlas import KvatlasError
from kvatlas_proto.v1.registry_pb2 import Registry
from kvatlas_proto.v1.types_pb2 import Stamp
from kvatlas_server.cluster.commit import Committer
from kvatlas_server.registry.views import Views

_CHECK_S = 0.25
_MOST_MISSED = 1 << 32  # a larger gap is ignored, so that no agent can make the revision overflow

log = logging.getLogger(__name__)


class _NotRestoredError(Exception):
    """The store already has the agent's revision. This server had merely not seen it yet."""


class Restores:
    def __init__(self, views: Views, committer: Committer) -> None:
        self._views, self._committer = views, committer
        self._ahead = Stamp()  # the highest revision that an agent reports beyond this server's

    def hear(self, applied: Stamp) -> None:
        if self._is_ahead(applied) and not (
            self._is_ahead(self._ahead) and self._ahead.revision >= applied.revision
        ):
            self._ahead.CopyFrom(applied)

    async def watch(self) -> None:
        """Start it once the registry is open."""
        opened_at = self._views.stamp.revision
        while True:
            await asyncio.sleep(_CHECK_S)
            if not self._is_ahead(self._ahead):
                continue
            seen = self._ahead.revision
            with contextlib.suppress(KvatlasError, _NotRestoredError):
                registry = await self._committer.store.update(partial(_overtake, seen, opened_at))
                self._views.adopt_registry(registry)
                log.warning(
                    "an agent knows revision %d, so the registry was restored from a backup; "
                    "repeat the changes that were made after that backup",
                    seen,
                )

    def _is_ahead(self, applied: Stamp) -> bool:
        ours = self._views.stamp
        missed = applied.revision - ours.revision
        return applied.registry_id == ours.registry_id and 0 < missed < _MOST_MISSED


def _overtake(seen: int, opened_at: int, registry: Registry) -> None:
    """Move the revision past `seen`, the one that an agent has applied.

    Changes made since `opened_at` move forward too, or that agent would skip them.
    """
    if registry.revision > seen:
        raise _NotRestoredError

    def moved(revision: int) -> int:
        return revision + seen - opened_at if revision > opened_at else revision

    registry.revision = max(moved(registry.revision), seen + 1)
    for rules in registry.pools.values():
        for invalidations in (rules.invalidated_versions, rules.invalidated_adapters):
            invalidations.update({name: moved(at) for name, at in invalidations.items()})
        for move in rules.moves.values():
            move.revision = moved(move.revision)
        rules.invalidated_at = moved(rules.invalidated_at)
        rules.versions_forgotten_at = moved(rules.versions_forgotten_at)
        rules.adapters_forgotten_at = moved(rules.adapters_forgotten_at)
