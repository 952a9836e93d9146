"""Applies the rule of eligibility to a fleet, and keeps the results until the fleet changes."""

from collections import Counter
from typing import NamedTuple

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Health, Node, Role
from kvatlas_core.fleet.request import Request
from kvatlas_core.placement.eligibility import (
    Candidate,
    Needs,
    context_sizes,
    eligible,
    exclusions,
    needed_context,
)


class NoCandidatesError(Exception):
    """The message counts the nodes by why they were excluded."""


class Eligible(NamedTuple):
    nodes: list[Node]
    mask: bytes  # one byte per slot, 1 if it is eligible
    degraded: bool  # the agents of all these nodes are silent


def eligible_nodes(fleet: Fleet, request: Request, role: Role) -> Eligible:
    context = _needed_context(fleet, request)
    # The cache key is a plain tuple, since building `Needs` would cost more than the lookup.
    version, avoid = request.preferred_version, request.avoid
    name = (role, request.version, request.lora, request.nodes, context, version, avoid)
    found = fleet.derived_for_requests(
        name, lambda: _filter(fleet, Needs(*name[:-2]), version, avoid), len(request.nodes)
    )
    # Nodes are busy for moments, so that is kept out of the many results above.
    if busy := fleet.busy:
        return fleet.derived_for_requests((found.mask, busy), lambda: _not_busy(fleet, found))
    return found


def last_resorts(fleet: Fleet, request: Request, role: Role) -> Eligible:
    """The eligible nodes, including those that have just rejected a request as busy."""
    context = _needed_context(fleet, request)
    needs = Needs(role, request.version, request.lora, request.nodes, context)
    return fleet.derived_for_requests(
        needs, lambda: _masked(fleet, _allowed(fleet, needs)), len(request.nodes)
    )


def exclusion_reasons(fleet: Fleet, request: Request, role: Role) -> dict[str, str]:
    """By node id, the reason why the node is not eligible, or an empty string if it is."""
    context = _needed_context(fleet, request)
    needs = Needs(role, request.version, request.lora, request.nodes, context)
    return dict(zip(fleet.nodes, exclusions(_candidates(fleet), needs), strict=True))


def barred(health: Health) -> str:
    if health.down:
        return "down"
    if health.stale:
        return "stale"
    return "draining" if health.drained else ""


def _candidates(fleet: Fleet) -> list[Candidate]:
    def describe(node: Node) -> Candidate:
        info, health = node.info, node.health
        return Candidate(
            node.id,
            info.role,
            info.version,
            fleet.serves(node, ""),
            info.adapters,
            info.engine.context_tokens,
            barred(health),
            bool(health.ejected) and not health.on_trial,
            health.silent,
        )

    return fleet.derived("candidates", lambda: [describe(node) for node in fleet.nodes.values()])


def _needed_context(fleet: Fleet, request: Request) -> int:
    sizes = fleet.derived("contexts", lambda: context_sizes(_candidates(fleet)))
    return needed_context(sizes, request.tokens, request.max_tokens)


def _filter(fleet: Fleet, needs: Needs, preferred_version: str, avoid: str) -> Eligible:
    candidates = _candidates(fleet)
    if needs.lora and len(_with_adapter(candidates, needs)) == len(candidates):
        # All adapters that every node has share one result.
        name = (*needs._replace(lora=""), preferred_version, avoid)
        return fleet.derived_for_requests(
            name,
            lambda: _filter(fleet, needs._replace(lora=""), preferred_version, avoid),
            len(needs.nodes),
        )
    nodes = _allowed(fleet, needs)
    nodes = [node for node in nodes if node.info.version == preferred_version] or nodes
    # This preference lasts only seconds, so a client without a server does not know it.
    return _masked(fleet, [node for node in nodes if node.id != avoid] or nodes)


def _not_busy(fleet: Fleet, found: Eligible) -> Eligible:
    return _masked(fleet, [node for node in found.nodes if node not in fleet.busy] or found.nodes)


def _allowed(fleet: Fleet, needs: Needs) -> list[Node]:
    candidates = _candidates(fleet)
    nodes = [fleet.nodes[each.id] for each in eligible(_with_adapter(candidates, needs), needs)]
    if not nodes:
        counts = Counter(exclusions(candidates, needs)).most_common(5)
        raise NoCandidatesError(", ".join(f"{n} {reason}" for reason, n in counts) or "no nodes")
    return nodes


def _with_adapter(candidates: list[Candidate], needs: Needs) -> list[Candidate]:
    """A quick first cut, since most adapters of a large pool are on few of its nodes."""
    if not (lora := needs.lora):
        return candidates
    return [each for each in candidates if each.adapters is None or lora in each.adapters]


def _masked(fleet: Fleet, nodes: list[Node]) -> Eligible:
    mask = bytearray(fleet.index.slots)
    for node in nodes:
        mask[node.slot] = 1
    return Eligible(nodes, bytes(mask), degraded=nodes[0].health.silent)
