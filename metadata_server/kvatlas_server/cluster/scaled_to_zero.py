"""Keeps a pool known after its last node has gone, so that requests can wait for the next one.

Once no agent of a pool is heard, the first server in the pool's order notes its names in the
registry, and it takes the note back when a node returns. So the pool stays known across restarts,
and its demand can tell an autoscaler to start an engine.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from kvatlas import KvatlasError, NoEligibleNodeError, UnavailableError
from kvatlas.transport.views import scaled_to_zero
from kvatlas_core.shards import COPIES, HOME_SHARD
from kvatlas_proto.v1.registry_pb2 import ScaledToZero
from kvatlas_proto.v1.types_pb2 import NODE_STATE_SILENT, ROLE_BOTH, NodeStatus
from kvatlas_server.cluster.commit import Committer
from kvatlas_server.cluster.node_feed import NodeFeed
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.pools.directory import Pools
from kvatlas_server.registry import edits

_REVIEW_S = 0.25
# A server that is not the one to write a note expects it for this long.
_EXPECTED_S = 5.0
_KEPT_S = 30 * 86_400
_MOST_POOLS = 256
_MOST_NAMES = 32  # of the model, and of adapters
_MOST_BYTES = 128 << 10  # of the registry, which must keep room for invalidations

_Notes = dict[str, ScaledToZero]


@dataclass
class EmptyPools:
    pools: Pools
    servers: Servers
    feed: NodeFeed
    committer: Committer
    # By pool, a node that was heard, and when. It is kept until the pool's note is stored.
    _last_heard: dict[str, tuple[NodeStatus, float]] = field(default_factory=dict)

    async def watch(self) -> None:
        """Start it once the registry is open."""
        while True:
            await asyncio.sleep(_REVIEW_S)
            stored = scaled_to_zero(self.committer.views.current.registry)
            listing = self.feed.listing()
            heard = {model: node for model, nodes in listing.items() if (node := _heard(nodes))}
            wanted = self._wanted(stored, heard)
            for model in wanted.keys() | self.pools.keys():
                self._open_or_close(model, model in wanted, model in heard)
            changed = (m for m in stored.keys() | wanted if stored.get(m) != wanted.get(m))
            for model in filter(self._is_writer, changed):
                edit = partial(edits.replace_note, stored.get(model), wanted.get(model))
                with contextlib.suppress(KvatlasError):
                    await self.committer.commit(model, (), edit)

    def _wanted(self, stored: _Notes, heard: Mapping[str, NodeStatus]) -> _Notes:
        """The notes that the registry should have, without the names that live pools have taken."""
        now, notes = time.time(), dict(stored)
        for model, (node, heard_at) in list(self._last_heard.items()):
            if model in stored or now - heard_at > _EXPECTED_S + _REVIEW_S:
                del self._last_heard[model]
            elif model not in heard:
                notes[model] = _note_of(node, heard_at)
        self._last_heard |= {model: (node, now) for model, node in heard.items()}
        taken = {*heard, *(name for node in heard.values() for name in node.engine.served_names)}
        wanted: _Notes = {}
        size = 0
        for model, note in sorted(notes.items(), key=lambda each: -each[1].since_s):
            is_current = model not in taken and now - note.since_s < _KEPT_S
            size += note.ByteSize() * is_current
            if is_current and len(wanted) < _MOST_POOLS and size <= _MOST_BYTES:
                wanted[model] = ScaledToZero(
                    since_s=note.since_s,
                    served_names=[name for name in note.served_names if name not in taken],
                    adapters=note.adapters,
                    disaggregated=note.disaggregated,
                    version=note.version,
                )
        return wanted

    def _open_or_close(self, model: str, is_at_zero: bool, has_nodes_elsewhere: bool) -> None:
        """The servers that may be a pool's home hold it while it is at zero."""
        is_owner = self.servers.address in self.servers.order(model, HOME_SHARD)[:COPIES]
        if is_owner and is_at_zero:
            self.pools.open(model, self.committer.views.current)
        elif is_at_zero or has_nodes_elsewhere:
            self.pools.close_if_empty(model, UnavailableError("another server holds the queue now"))
        else:
            self.pools.close_if_empty(model, NoEligibleNodeError(f"{model!r} has been forgotten"))

    def _is_writer(self, model: str) -> bool:
        order, here = self.servers.order(model, HOME_SHARD), self.servers.address
        return not any(map(self.servers.responsive, order[: order.index(here)]))


def _heard(nodes: Mapping[str, NodeStatus]) -> NodeStatus | None:
    return next((node for node in nodes.values() if node.state != NODE_STATE_SILENT), None)


def _note_of(node: NodeStatus, since_s: float) -> ScaledToZero:
    return ScaledToZero(
        since_s=since_s,
        served_names=node.engine.served_names[:_MOST_NAMES],
        adapters=node.adapters[:_MOST_NAMES],
        disaggregated=node.role != ROLE_BOTH,
        version=node.version,
    )
