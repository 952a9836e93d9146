"""Prometheus's view of this server. Counters are read when scraped, never pushed.

Labels are pools, fixed sets of words, and the tenants that an operator has set up. Nodes are
labelled by their agents' metrics instead.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import accumulate

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvatlas import KvatlasError
from kvatlas_core.accounting.totals import Bucket
from kvatlas_core.accounting.warnings import Kind, capacity_tokens
from kvatlas_core.admission.tally import WAIT_BOUNDS_S
from kvatlas_core.fleet.node import State
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_server.cluster.homes import Homes
from kvatlas_server.config import Limits
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.pool import ServedPool
from kvatlas_server.queries.meter import BOUNDS_S, QueryMeter
from kvatlas_server.registry.views import Views
from kvatlas_server.status.pool_status import queue_status, tenant_usage


class _Scrape(Collector):
    def __init__(self) -> None:
        self.families: dict[str, Metric] = {}

    def counter(self, name: str, summary: str, value: float, **labels: str) -> None:
        self._add(CounterMetricFamily, name, summary, value, labels)

    def gauge(self, name: str, summary: str, value: float, **labels: str) -> None:
        self._add(GaugeMetricFamily, name, summary, value, labels)

    def histogram(
        self,
        name: str,
        summary: str,
        bounds: Iterable[float],
        counts: list[int],
        total: float,
        **labels: str,
    ) -> None:
        family = self.families.get(name)
        if not isinstance(family, HistogramMetricFamily):
            family = HistogramMetricFamily(f"kvatlas_{name}", summary, labels=list(labels))
            self.families[name] = family
        buckets = zip([*map(str, bounds), "+Inf"], accumulate(counts), strict=True)
        family.add_metric(list(labels.values()), list(buckets), total)

    def collect(self) -> Iterable[Metric]:
        return self.families.values()

    def _add(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        summary: str,
        value: float,
        labels: dict[str, str],
    ) -> None:
        family = self.families.get(name)
        if not isinstance(family, kind):
            family = self.families[name] = kind(f"kvatlas_{name}", summary, labels=list(labels))
        family.add_metric(list(labels.values()), value)


async def exposition(
    pools: Pools,
    homes: Homes,
    views: Views,
    meter: QueryMeter,
    limits: Limits,
    bad_token_lines: Callable[[], dict[str, int]],
) -> bytes:
    scrape = _Scrape()
    _server(scrape, pools, views.current, meter, limits)
    summary = "The first bad line of a token file; 0 if it is sound, -1 if empty or unreadable."
    for role, line in bad_token_lines().items():
        scrape.gauge("token_file_bad_line", summary, line, role=role)
    for pool in list(pools.values()):
        _traffic(scrape, pool)
        if homes.is_here(pool.model):
            _home(scrape, pool)
        await asyncio.sleep(0)
    for family in ProcessCollector(registry=None).collect():
        scrape.families[family.name] = family
    return await asyncio.to_thread(generate_latest, scrape)


def _server(scrape: _Scrape, pools: Pools, view: View, meter: QueryMeter, limits: Limits) -> None:
    scrape.gauge("members", "Live servers that this one knows of.", len(view.members) or 1)
    scrape.gauge(
        "registry_revision", "The registry's revision, as known here.", view.registry.revision
    )
    scrape.gauge("index_bytes", "Memory of the index.", pools.index_bytes)
    scrape.gauge("index_limit_bytes", "The limit of --max-index-mib.", limits.index_bytes)
    scrape.counter("skipped_queries", "Queries that were past their deadline.", meter.skipped)
    for code in dict.fromkeys(error.code for error in KvatlasError.__subclasses__()):
        failures = meter.failures[code.value[0]]
        scrape.counter("query_failures", "Queries that failed.", failures, code=code.name.lower())
    summary = "From reading a query to having its answer, less any time queued."
    for kind, taken in meter.durations.items():
        scrape.histogram(
            "query_duration_seconds", summary, BOUNDS_S, taken.counts, taken.sum_s, kind=kind
        )


def _traffic(scrape: _Scrape, pool: ServedPool) -> None:
    """What this server has counted, whether or not it still is the pool's home."""
    total = pool.accounts.total()
    for bucket in Bucket:
        summary, tokens = "Prompt tokens by what became of them.", total.buckets[bucket]
        scrape.counter(
            "prompt_tokens", summary, tokens, model=pool.model, bucket=bucket.name.lower()
        )
    for name, summary, value in (
        ("placements", "Requests placed.", total.placements),
        ("reported_placements", "Requests with the engine's count of hits.", total.reported),
        ("refused_placements", "Requests that got no node with room.", total.refused),
        ("engine_refusals", "Requests that full engines refused.", total.turned_away),
        ("degraded_placements", "Requests placed by a guess, here or by routers.", total.degraded),
        ("untokenized_placements", "Turns of a session that had no tokens.", total.untokenized),
        ("overloaded_placements", "Requests that the queue refused.", pool.queue.tally.refusals),
        ("ejections", "Times that a node was ejected for failing.", pool.ejection.count),
        ("unpredicted_tokens", "Reported hits beyond the prediction.", total.unpredicted_tokens),
        ("resyncs", "Times that a node's keys were loaded or caught up.", pool.resyncs),
    ):
        scrape.counter(name, summary, value, model=pool.model)
    for usage in (each for each in tenant_usage(pool) if each.tenant in pool.tenancy.quotas):
        for name, summary, amount in (
            ("tenant_refusals", "Requests past a tenant's limits.", usage.refusals),
            ("tenant_node_seconds", "The nodes' time that a tenant has used.", usage.node_s),
            ("tenant_saved_node_seconds", "Prefill time that hits saved.", usage.saved_node_s),
        ):
            scrape.counter(name, summary, amount, model=pool.model, tenant=usage.tenant)
    tally, summary = (
        pool.queue.tally,
        "How long the requests that were queued and placed had waited.",
    )
    scrape.histogram(
        "held_seconds", summary, WAIT_BOUNDS_S, tally.waits, tally.waited_s, model=pool.model
    )


def _home(scrape: _Scrape, pool: ServedPool) -> None:
    """Only a pool's home has these, so that a sum over servers counts each pool once."""
    nodes, recent = pool.fleet.nodes.values(), pool.accounts.recent()
    states = Counter(node.health.describe()[0] for node in nodes)
    for state in State:
        scrape.gauge(
            "nodes",
            "Nodes in each state.",
            states[state],
            model=pool.model,
            state=state.name.lower(),
        )
    raised = {warning.kind for warning in pool.warnings(time.monotonic())}
    for kind in Kind:
        scrape.gauge(
            "warning", "1 while a warning is raised.", kind in raised, model=pool.model, kind=kind
        )
    busiest = max(recent.by_node.values(), default=0) / max(recent.placements, 1)
    queue = queue_status(pool, time.monotonic())
    queued = sum(node.load.queued_tokens for node in nodes)
    for name, summary, value in (
        ("bookings", "Placements that are not finished.", len(pool.bookings)),
        ("held_requests", "Requests in the pool's queue.", queue.held),
        ("longest_held_seconds", "The longest present wait in the queue.", queue.longest_wait_s),
        ("needed_nodes", "How many nodes the present demand needs.", queue.needed_nodes),
        (
            "needed_prefill_nodes",
            "How many prefill nodes the present demand needs.",
            queue.needed_prefill_nodes,
        ),
        (
            "needed_decode_nodes",
            "How many decode nodes the demand needs.",
            queue.needed_decode_nodes,
        ),
        ("queued_tokens", "Booked tokens that await prefill.", queued),
        ("capacity_tokens", "The size of the GPU caches in use.", capacity_tokens(pool.fleet)),
        ("busiest_node_ratio", "The busiest node's share of the last minute's requests.", busiest),
    ):
        scrape.gauge(name, summary, value, model=pool.model)
