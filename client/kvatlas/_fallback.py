"""Placing without a server: hashing with bounded load over the last known nodes.

It runs when the router or the server is already in trouble, so it looks at a few nodes only.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import islice

from kvatlas_core.fleet.node import Role
from kvatlas_core.keys import KEY_BYTES, key_at, stable_hash
from kvatlas_core.placement.eligibility import (
    Candidate,
    Needs,
    context_sizes,
    eligible,
    needed_context,
)
from kvatlas_proto.v1 import types_pb2 as wire
from kvatlas_proto.v1.router_pb2 import PlaceRequest, PlaceResponse, Target
from kvatlas_proto.v1.types_pb2 import NodeStatus

_BARRED = (wire.NODE_STATE_DRAINING, wire.NODE_STATE_STALE, wire.NODE_STATE_DOWN)
_ROLES = {role.value: role for role in Role}
_FAMILY_GRAINS = 64  # deep enough to see past most system prompts
_LOAD_BOUND = 1.25
_FAMILY_NODES = 2  # when these are full, a family's requests spread over the pool
_SPREAD_NODES = 4
_KEPT_LISTS = 4096


class Fallback:
    """Chooses among the nodes of one listing of a pool."""

    def __init__(self, nodes: Iterable[NodeStatus]) -> None:
        self._statuses = {node.node: node for node in nodes if node.role in _ROLES}
        self._candidates = [_describe(self._statuses[name]) for name in sorted(self._statuses)]
        self._sizes = context_sizes(self._candidates)
        self._lists: dict[Needs, list[Candidate]] = {}

    def place(
        self, request: PlaceRequest, load: Mapping[str, int], total: int
    ) -> PlaceResponse | None:
        """None if no node is eligible. `load` and its `total` are this router's open placements."""
        needs = Needs(
            Role.PREFILL if request.pair else Role.BOTH,
            request.version,
            request.prompt.lora,
            frozenset(request.nodes),
            needed_context(self._sizes, request.prompt.length),
        )
        if not (nodes := self._eligible(needs)):
            return None
        response, at = PlaceResponse(degraded=True), _choose(nodes, request, load, total)
        self._write(response.target, nodes[at])
        others = (nodes[(at + step) % len(nodes)] for step in range(1, len(nodes)))
        if request.pair:
            # The decode node must not be handed KV that other weights computed.
            version = nodes[at].version
            others = (node for node in others if node.version == version)
            decoders = self._eligible(needs._replace(role=Role.DECODE, version=version))
            self._write(response.decode, decoders[_choose(decoders, request, load, total)])
        for node in islice(others, request.fallbacks):
            self._write(response.fallbacks.add(), node)
        return response

    def _eligible(self, needs: Needs) -> list[Candidate]:
        if (found := self._lists.get(needs)) is None:
            if len(self._lists) >= _KEPT_LISTS:
                self._lists.clear()
            found = self._lists[needs] = eligible(self._candidates, needs)
        return found

    def _write(self, target: Target, node: Candidate) -> None:
        status = self._statuses[node.id]
        engine = status.engine
        target.node, target.endpoint, target.version = node.id, status.endpoint, node.version
        target.engine_kind = engine.kind
        target.served_names.extend(engine.served_names)
        if status.HasField("dp_rank"):
            target.dp_rank = status.dp_rank
        if engine.HasField("local_rank"):
            target.local_rank = engine.local_rank


def _describe(status: NodeStatus) -> Candidate:
    barred = status.also_barred or (status.state in _BARRED and not status.ejected)
    return Candidate(
        id=status.node,
        role=_ROLES[status.role],
        version=status.version,
        serving=status.serving,
        adapters=frozenset(status.adapters) if status.adapters or status.adapters_known else None,
        context_tokens=status.engine.context_tokens,
        barred="barred" if barred else "",
        ejected=status.ejected or status.also_ejected,
        silent=status.state == wire.NODE_STATE_SILENT,
    )


def _choose(
    nodes: list[Candidate], request: PlaceRequest, load: Mapping[str, int], total: int
) -> int:
    count = len(nodes)
    bound = math.ceil(_LOAD_BOUND * total / count) + 1
    home = _family(request)
    for at in range(home, home + _FAMILY_NODES):
        if load.get(nodes[at % count].id, 0) < bound:
            return at % count
    start = stable_hash(request.booking_id)
    anywhere = [at % count for at in range(start, start + _SPREAD_NODES)]
    return min(anywhere, key=lambda at: load.get(nodes[at].id, 0))


def _family(request: PlaceRequest) -> int:
    keys = request.prompt.keys
    if request.session or not keys:
        return stable_hash(request.session or request.booking_id)
    return key_at(keys, min(len(keys) // KEY_BYTES, _FAMILY_GRAINS) - 1)
