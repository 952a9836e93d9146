"""Warnings that a pool is not serving its requests, which matter more than any hit rate."""

from collections import Counter
from collections.abc import Iterator

from kvatlas_core.accounting.totals import Tally
from kvatlas_core.accounting.warnings import Kind, PoolWarning, node_ids
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Node, Role, State

_REFUSING = (State.DOWN, State.STALE, State.DRAINING)
_LOST = (State.DOWN, State.STALE, State.SILENT, State.EJECTED)
_MUCH_CAPACITY = 1 / 3
_ENOUGH_REQUESTS = 5
_WARNING_SHARE = 0.01  # the share of requests that must be affected
_REMEDIES = {
    State.STALE: (
        "Load the right weights on each engine and flush its cache. Then run "
        "`kvatlas version move NEW_VERSION --flushed --model {model}`, with `--node` if only some "
        "are ready."
    ),
    State.DOWN: "Restart the engines, or let their agents reach them. They rejoin by themselves.",
    State.DRAINING: "Run `kvatlas node undrain NODE` for each node that is to serve again.",
}


def outages(fleet: Fleet, recent: Tally, queued: int) -> list[PoolWarning]:
    """The pool's outage warnings, the most serious first."""
    if all(node.health.silent and node.health.drained for node in fleet.nodes.values()):
        return list(_no_nodes(queued + recent.refused))
    states = {n: n.health.describe()[0] for n in fleet.nodes.values() if fleet.serves(n, "")}
    warnings = [
        *(_cannot_serve(fleet, states) or _capacity_lost(states)),
        *_refused(recent),
        *_degraded(recent),
        *_ejected([node for node in fleet.nodes.values() if node.health.ejected]),
    ]
    return sorted(warnings, key=lambda warning: not warning.outage)


def _no_nodes(requests: int) -> Iterator[PoolWarning]:
    """A pool that nobody asks for may well be meant to have none."""
    if requests:
        message = f"The pool has no nodes, and {requests:,} requests wait or were just refused."
        yield PoolWarning(Kind.NO_NODES, message, outage=True)


def _cannot_serve(fleet: Fleet, states: dict[Node, State]) -> list[PoolWarning]:
    # A silent node's state hides what else is wrong with it.
    out = {node: node.health._replace(silent=False).describe()[0] for node in states}
    out = {node: state for node, state in out.items() if state in _REFUSING}
    roles = {node.info.role for node in states.keys() - out.keys()}
    if Role.BOTH in roles or roles == {Role.PREFILL, Role.DECODE}:
        return []
    if not states:
        cause = "no node runs a serving version"
    elif roles:
        cause = f"its only working nodes are for {roles.pop().name.lower()}"
    else:
        cause = _counted(out)
    message = f"The pool cannot serve: {cause}."
    remedy = "" if roles else _remedy(out)
    return [PoolWarning(Kind.CANNOT_SERVE, message, node_ids(out), outage=True, own_remedy=remedy)]


def _capacity_lost(states: dict[Node, State]) -> list[PoolWarning]:
    """Warn if many nodes are lost. Drained nodes are left out, since a drain is intended."""
    wanted = {node: state for node, state in states.items() if not node.health.drained}
    lost = {node: state for node, state in wanted.items() if state in _LOST}
    if not lost or len(lost) < _MUCH_CAPACITY * len(wanted):
        return []
    message = f"The pool has lost {len(lost):,} of {len(wanted):,} nodes: {_counted(lost)}."
    nodes, remedy = node_ids(lost), _remedy(lost)
    return [PoolWarning(Kind.CAPACITY_LOST, message, nodes, outage=True, own_remedy=remedy)]


def _refused(recent: Tally) -> Iterator[PoolWarning]:
    """Refusals during an outage have a warning of their own, which ends with it."""
    requests = max(recent.refused + recent.placements - recent.turned_away, 1)
    share = recent.refused / requests
    if recent.refused >= _ENOUGH_REQUESTS and share >= _WARNING_SHARE:
        message = (
            f"{recent.refused:,} requests were refused in the last minute, {share:.0%} of all."
        )
        is_outage = 2 * (recent.refused - recent.refused_in_outage) > requests
        yield PoolWarning(Kind.REFUSED_REQUESTS, message, outage=is_outage)


def _degraded(recent: Tally) -> Iterator[PoolWarning]:
    if recent.degraded >= max(_ENOUGH_REQUESTS, _WARNING_SHARE * recent.placements):
        message = f"{recent.degraded:,} requests were placed by a guess in the last minute."
        yield PoolWarning(Kind.DEGRADED_REQUESTS, message)


def _ejected(nodes: list[Node]) -> Iterator[PoolWarning]:
    if len(nodes) == 1:
        message = f"One node is ejected: {nodes[0].health.ejected}."
    else:
        message = f"{len(nodes):,} nodes are ejected, because their requests fail or hang."
    if nodes:
        yield PoolWarning(Kind.EJECTED_NODE, message, node_ids(nodes))


def _counted(states: dict[Node, State]) -> str:
    """Such as "3 stale (version 'v1' is invalidated), 1 down (...)", with each usual reason."""
    parts = []
    for state, count in Counter(states.values()).most_common():
        reasons = Counter(_reason(node, state) for node in states if states[node] is state)
        parts.append(f"{count:,} {state.name.lower()} ({reasons.most_common(1)[0][0]})")
    return ", ".join(parts)


def _reason(node: Node, state: State) -> str:
    """Without the advice that may follow it."""
    return node.health._replace(silent=state is State.SILENT).describe()[1].partition("; ")[0]


def _remedy(states: dict[Node, State]) -> str:
    counts = Counter(states.values()).most_common()
    return " ".join(_REMEDIES[state] for state, _ in counts if state in _REMEDIES)
