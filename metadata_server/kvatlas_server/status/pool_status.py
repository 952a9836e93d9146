"""The part of a pool's status that only its home knows: traffic, warnings and hot prefixes."""

import asyncio
import shlex
import time

from kvatlas_core.accounting.totals import Bucket, Tally
from kvatlas_core.accounting.warnings import REMEDIES
from kvatlas_core.fleet.node import Role
from kvatlas_core.placement.prefixes import rank
from kvatlas_proto.v1 import status_pb2 as pb
from kvatlas_server.cluster.remote_match import merged_match, remote_rows
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.pools.pool import ServedPool
from kvatlas_server.status.history import unix_s

_PREFIXES = 10
_CHANGES = 10
_TENANTS = 100


async def home_status(pool: ServedPool, servers: Servers) -> pb.PoolStatus:
    status = pb.PoolStatus(model=pool.model, home=servers.address)
    _write_traffic(status.traffic, pool)
    status.queue.CopyFrom(queue_status(pool, time.monotonic()))
    await asyncio.sleep(0)
    for warning in pool.warnings(time.monotonic()):
        fields = warning._asdict()
        remedy = fields.pop("own_remedy").format(model=shlex.quote(pool.model))
        status.warnings.add(**fields, remedy=remedy or REMEDIES[warning.kind])
    await asyncio.sleep(0)
    for cost in pool.diagnosis.costs(time.monotonic())[:_CHANGES]:
        status.changes.add(**cost._asdict())
    status.tenants.extend(tenant_usage(pool, _TENANTS))
    # Only these few are matched. A whole ranking would keep a large pool's queries waiting.
    prefixes = pool.prefixes.most_valuable(time.monotonic())[:_PREFIXES]
    rows = await remote_rows(pool, [prefix.request for prefix in prefixes], servers)
    for prefix, own_rows in zip(prefixes, rows, strict=True):
        match, _ = merged_match(pool, prefix.request, own_rows)
        (value,) = rank(pool.fleet, [prefix], [match], time.monotonic()).prefixes
        status.prefixes.add(**value._asdict())
        await asyncio.sleep(0)
    return status


def queue_status(pool: ServedPool, now: float) -> pb.QueueStatus:
    queue, needed = pool.queue, pool.needed_nodes(now)
    return pb.QueueStatus(
        admission=pool.placer.settings.admission,
        held=len(queue.waiting),
        longest_wait_s=now - min((each.arrived_at for each in queue.waiting.values()), default=now),
        recent_wait_s=queue.tally.recent_wait_s(now),
        refused=queue.tally.refusals,
        needed_nodes=sum(needed.values()),
        needed_prefill_nodes=needed.get(Role.PREFILL, 0),
        needed_decode_nodes=needed.get(Role.DECODE, 0),
    )


def tenant_usage(pool: ServedPool, most: int | None = None) -> list[pb.TenantUsage]:
    price_per_s, usages = pool.placer.settings.node_price_per_hour / 3600, []
    ranked = sorted(pool.tenancy.totals.items(), key=lambda each: -each[1].node_s)
    for name, totals in sorted(ranked[:most], key=lambda each: each[0]):
        usage = pb.TenantUsage(
            tenant=name,
            requests=totals.requests,
            forwarded=totals.forwarded,
            refusals=totals.refusals,
            prompt_tokens=totals.prompt_tokens,
            cached_tokens=totals.cached_tokens,
            output_tokens=totals.output_tokens,
            node_s=totals.node_s,
            saved_node_s=totals.saved_node_s,
        )
        if price_per_s:
            usage.cost, usage.saved = usage.node_s * price_per_s, usage.saved_node_s * price_per_s
        usages.append(usage)
    return usages


def _write_traffic(out: pb.Traffic, pool: ServedPool) -> None:
    recent = pool.accounts.recent()
    _write_tally(out.total, pool.accounts.total())
    _write_tally(out.recent, recent)
    out.recent_placements.update(recent.by_node)
    if pool.timeline.first_request_at is not None:
        out.since_s = unix_s(pool.timeline.first_request_at)


def _write_tally(out: pb.Tally, tally: Tally) -> None:
    out.placements, out.reported_placements = tally.placements, tally.reported
    out.refused_placements, out.degraded_placements = tally.refused, tally.degraded
    out.untokenized_placements = tally.untokenized
    out.prompt_tokens = tally.prompt_tokens
    if tally.prompt_tokens:
        out.hit_rate = tally.hit_tokens / tally.prompt_tokens
    out.tokens.CopyFrom(pb.Buckets(**{b.name.lower(): tally.buckets[b] for b in Bucket}))
