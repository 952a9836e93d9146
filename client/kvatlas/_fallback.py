"""Placing without a server: hashing with bounded load over the last known nodes.

It runs when the router or the server is already in trouble, so it looks at a few nodes only.
"""

import math
from collections.abc import Mapping
from itertools import islice

from kvatlas.node_list import ListedPool
from kvatlas_core.fleet.node import Role
from kvatlas_core.keys import KEY_BYTES, key_at, stable_hash
from kvatlas_core.placement.eligibility import Candidate, Needs, needed_context
from kvatlas_proto.v1.router_pb2 import PlaceRequest, PlaceResponse, Target
from kvatlas_proto.v1.types_pb2 import EVICTION_PRIORITY

_FAMILY_GRAINS = 64  # deep enough to see past most system prompts
_LOAD_BOUND = 1.25
_FAMILY_NODES = 2  # prompts with one prefix go to this many nodes, and spread when those are full
_SPREAD_NODES = 4


def place_by_hashing(
    pool: ListedPool, request: PlaceRequest, load: Mapping[str, int], total: int, retention: int = 0
) -> PlaceResponse | None:
    """None if no node is eligible.

    `load` and its `total` count this router's open placements. `retention` is the priority for
    engines that evict by priority.
    """

    def write(target: Target, node: Candidate) -> None:
        status = pool.nodes[node.id].message
        target.node, target.endpoint, target.version = node.id, status.endpoint, node.version
        target.engine_kind = status.engine.kind
        target.served_names.extend(status.engine.served_names)
        if status.HasField("dp_rank"):
            target.dp_rank, target.local_rank = status.dp_rank, status.engine.local_rank
        if status.engine.eviction == EVICTION_PRIORITY:
            target.retention = retention

    needs = Needs(
        Role.PREFILL if request.pair else Role.BOTH,
        request.version,
        request.prompt.lora,
        frozenset(request.nodes),
        needed_context(pool.context_sizes, request.prompt.length, request.max_tokens),
    )
    if not (nodes := pool.eligible(needs)):
        return None
    response, at = PlaceResponse(degraded=True), _choose(nodes, request, load, total)
    write(response.target, nodes[at])
    others = (nodes[(at + step) % len(nodes)] for step in range(1, len(nodes)))
    if request.pair:
        # The decode node must not be handed KV that other weights computed.
        version = nodes[at].version
        others = (node for node in others if node.version == version)
        decoders = pool.eligible(needs._replace(role=Role.DECODE, version=version))
        write(response.decode, decoders[_choose(decoders, request, load, total)])
    for node in islice(others, request.fallbacks):
        write(response.fallbacks.add(), node)
    return response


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
