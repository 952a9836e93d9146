"""How a request would be placed, node by node."""

import time

from kvatlas_core.fleet.node import Node, Role
from kvatlas_core.fleet.request import Request
from kvatlas_core.placement.filters import NoCandidatesError, exclusion_reasons
from kvatlas_proto.v1.admin_pb2 import ExplainResponse
from kvatlas_server.cluster.remote_match import match_everywhere
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.convert import write_node, write_offer, write_overlap
from kvatlas_server.pools.pool import ServedPool


async def explain(pool: ServedPool, request: Request, servers: Servers) -> ExplainResponse:
    match, partial, _ = await match_everywhere(pool, request, servers)
    response = ExplainResponse(prompt_tokens=request.tokens, partial=partial)
    role, eligible = Role.PREFILL if request.pair else Role.BOTH, []
    request.costs = True
    try:
        arrival = pool.placer.cost(request, match, pool.placer.filter(request), time.monotonic())
        placement, eligible = pool.placer.choose(arrival), arrival.cheapest(len(arrival.nodes))
        response.winner, response.reason = placement.chosen.node.id, placement.reason
    except NoCandidatesError as error:
        response.reason = f"no node may take it: {error}"
    for node in eligible:
        candidate = response.candidates.add()
        write_overlap(candidate.overlap, node, match)
        write_offer(candidate.target, arrival.offer(node))
    reasons = exclusion_reasons(pool.fleet, request, role)
    for node in sorted(set(pool.fleet.nodes.values()) - set(eligible), key=lambda node: node.id):
        candidate = response.candidates.add(excluded=reasons[node.id] or _last_resort(pool, node))
        write_overlap(candidate.overlap, node, match)
        write_node(candidate.target, node)
    return response


def _last_resort(pool: ServedPool, node: Node) -> str:
    """Why a node that may take the request is used only when no other is left."""
    if node.health.ejected and not node.health.on_trial:
        return f"ejected: {node.health.ejected}"
    if node in pool.fleet.busy:
        return "its queue was full a moment ago"
    return "silent" if node.health.silent else "no partner for a pair"
