"""Sizes a fleet for prompt families that each share one preamble. Units are decimal."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from kvatlas import SetupError

HOURS_A_MONTH = 730


@dataclass(frozen=True, slots=True)
class Sizing:
    prefix_tokens: int
    kb_per_token: float
    cache_gb: float  # of each node
    families: int
    nodes: int
    hot_share: float  # the hottest family's share of the traffic; 0 if all are alike
    node_hour_cost: float


class Plan(NamedTuple):
    prefix_mb: float
    copies_per_node: int
    families_per_node: int
    least_cache_gb: float
    hit_rate: float  # of preambles, with even traffic and each family kept on one node
    hit_rate_without_affinity: float
    busiest_node_share: float
    copies_paid: int
    copies_paid_without_affinity: int
    monthly_cost: float


def plan(sizing: Sizing) -> Plan:
    families, nodes = sizing.families, sizing.nodes
    prefix_bytes = max(round(sizing.prefix_tokens * sizing.kb_per_token * 1e3), 1)
    copies = round(sizing.cache_gb * 1e9) // prefix_bytes
    per_node = ceil(families / nodes)
    hot_share = max(sizing.hot_share, 1 / families)
    other_share = (1 - hot_share) / max(families - 1, 1)
    return Plan(
        prefix_mb=prefix_bytes / 1e6,
        copies_per_node=copies,
        families_per_node=per_node,
        least_cache_gb=per_node * prefix_bytes / 1e9,
        hit_rate=min(copies * nodes / families, 1.0),
        hit_rate_without_affinity=min(copies / families, 1.0),
        busiest_node_share=hot_share + (per_node - 1) * other_share,
        copies_paid=families,
        copies_paid_without_affinity=families * nodes,
        monthly_cost=nodes * sizing.node_hour_cost * HOURS_A_MONTH,
    )


def split_nodes(nodes: int, traffic: Mapping[str, float]) -> dict[str, int]:
    """Every model gets a node. Each further one goes to the model furthest below its share."""
    if len(traffic) > nodes:
        raise SetupError(f"{len(traffic)} models need a node each, but there are only {nodes}")
    total = sum(traffic.values())
    split = dict.fromkeys(traffic, 1)
    for _ in range(nodes - len(split) if split else 0):
        split[max(split, key=lambda model: nodes * traffic[model] / total - split[model])] += 1
    return split
