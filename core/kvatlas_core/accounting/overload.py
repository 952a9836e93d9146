"""Warnings that a pool is overloaded or thrashing, or cannot use retention priorities."""

from kvatlas_core.accounting.totals import Tally
from kvatlas_core.accounting.warnings import Kind, PoolWarning, node_ids
from kvatlas_core.admission.queue import Queue
from kvatlas_core.admission.tally import GROWTH_S
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Eviction

_BACKLOG_PER_NODE = 4


def overload(fleet: Fleet, queue: Queue, recent: Tally, now: float) -> list[PoolWarning]:
    warnings = []
    recomputation = queue.recomputation
    if recomputation.is_thrashing and queue.tally.backlog > len(fleet.nodes) and recent.placements:
        message = (
            f"The pool thrashes: {recomputation.share:.0%} of its prefill repeats work "
            "that it had done and lost, and requests queue for it."
        )
        warnings.append(PoolWarning(Kind.THRASHING, message))
    if (growth := queue.tally.growth()) and growth[1] >= _BACKLOG_PER_NODE * len(fleet.nodes):
        message = (
            f"The requests that await a first token have grown from {growth[0]:,} to "
            f"{growth[1]:,} in {GROWTH_S:.0f} s."
        )
        warnings.append(PoolWarning(Kind.GROWING_BACKLOG, message))
    nodes = fleet.nodes.values()
    saturated = [node for node in nodes if node.load.is_saturated]
    waiting = len(queue.waiting) + sum(n.load.engine.waiting for n in nodes if n.load.engine)
    if saturated and 2 * len(saturated) >= len(nodes) and waiting >= _BACKLOG_PER_NODE * len(nodes):
        needed = sum(queue.needed_nodes(now).values())
        message = (
            f"Engines have lasting queues, and {waiting:,} requests wait. "
            f"The load needs about {needed:.0f} nodes."
        )
        warnings.append(PoolWarning(Kind.SATURATED, message, node_ids(saturated)))
    if shared := [n for n in nodes if n.info.engine.eviction is Eviction.PRIORITY_SCHEDULED]:
        message = (
            "These engines evict by priority, but also schedule by it, so they are not told "
            "which prompts to keep."
        )
        warnings.append(PoolWarning(Kind.RETENTION_UNUSED, message, node_ids(shared)))
    return warnings
