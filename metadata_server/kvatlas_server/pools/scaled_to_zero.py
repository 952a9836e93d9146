"""Keeps a pool known after its last node has left, so that requests can wait for the next one.

The pool's home notes its names in the registry, and takes the note back when a node returns. So the
pool stays known across restarts, and its demand can tell an autoscaler to start an engine.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from kvatlas import KvatlasError
from kvatlas.transport.pushed_nodes import Listing
from kvatlas_core.shards import COPIES, HOME_SHARD
from kvatlas_proto.v1.registry_pb2 import ScaledToZero
from kvatlas_proto.v1.types_pb2 import NodeStatus
from kvatlas_server.cluster.commit import Committer
from kvatlas_server.cluster.node_feed import NodeFeed
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.pools.directory import Pools
from kvatlas_server.registry import edits

_REVIEW_S = 0.25
_SETTLE_S = 2.0  # for this long, other servers may still list a node that has left
_KEPT_S = 30 * 86_400
_MOST_POOLS = 256
_MOST_BYTES = 128 << 10  # of the registry, which must keep room for invalidations


@dataclass
class EmptyPools:
    pools: Pools
    servers: Servers
    feed: NodeFeed
    committer: Committer

    async def watch(self) -> None:
        """Start it once the registry is open."""
        while True:
            await asyncio.sleep(_REVIEW_S)
            empty = {model for model, pool in self.pools.items() if not pool.replicas}
            for model in empty | self._notes().keys():
                with contextlib.suppress(KvatlasError):
                    await self._review(model)

    async def _review(self, model: str) -> None:
        if self.servers.address not in self.servers.order(model, HOME_SHARD)[:COPIES]:
            return self.pools.close_if_empty(model)
        pool, stored = self.pools.get(model), self._notes().get(model)
        unstored = pool.unstored_note if pool else None
        note = self._still_true(model, stored or unstored)
        if unstored and not note and time.time() - unstored.since_s < _SETTLE_S:
            return None
        if note != stored:
            await self.committer.commit(model, (), partial(edits.note_scaled_to_zero, note))
        if pool and pool.unstored_note is not unstored:  # a node came or went meanwhile
            return None
        if not note:
            return self.pools.close_if_empty(model)
        self.pools.open(model, self.committer.views.current).unstored_note = None
        return None

    def _still_true(self, model: str, note: ScaledToZero | None) -> ScaledToZero | None:
        """The note, less the names that pools with nodes have taken. None if it is to go."""
        taken = set(_names(self.feed.listing()))
        if not note or model in taken or time.time() - note.since_s > _KEPT_S:
            return None
        others = [other.ByteSize() for name, other in self._notes().items() if name != model]
        if len(others) >= _MOST_POOLS or sum(others) + note.ByteSize() > _MOST_BYTES:
            return None
        return ScaledToZero(
            since_s=note.since_s,
            served_names=[name for name in note.served_names if name not in taken],
            adapters=note.adapters,
            disaggregated=note.disaggregated,
        )

    def _notes(self) -> dict[str, ScaledToZero]:
        records = self.committer.views.current.registry.pools
        return {
            name: r.scaled_to_zero for name, r in records.items() if r.HasField("scaled_to_zero")
        }


def _names(listing: Listing[NodeStatus]) -> Iterable[str]:
    for model, nodes in listing.items():
        if nodes:
            yield model
            yield from next(iter(nodes.values())).engine.served_names
