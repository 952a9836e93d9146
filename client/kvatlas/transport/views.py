"""Keeps the newest view of the registry and the servers, out of those that servers send."""

from kvatlas_core.shards import Server
from kvatlas_core.tenants.quota import TenantLimits
from kvatlas_proto.v1.registry_pb2 import Registry, ScaledToZero, View


def newest_view(known: View, heard: View) -> View:
    """`known` itself unless `heard` adds to it. A view of another registry replaces it."""
    if heard.registry.id != known.registry.id:
        return heard
    registry = heard if heard.registry.revision > known.registry.revision else known
    servers = heard if heard.members_revision > known.members_revision else known
    if registry is servers:
        return registry
    return View(
        registry=registry.registry,
        members=servers.members,
        members_revision=servers.members_revision,
    )


def servers_of(view: View) -> list[Server]:
    return [Server(server.address, server.leaving) for server in view.members]


def shard_count(view: View, model: str) -> int:
    record = view.registry.pools.get(model)
    return max(record.settings.shards, 1) if record else 1


def scaled_to_zero(registry: Registry) -> dict[str, ScaledToZero]:
    records = registry.pools.items()
    return {
        model: each.scaled_to_zero for model, each in records if each.HasField("scaled_to_zero")
    }


def tenant_limits(registry: Registry) -> dict[str, TenantLimits]:
    return {
        name: TenantLimits(
            each.requests_per_min,
            each.tokens_per_min,
            each.max_concurrent,
            each.share or 1.0,
            frozenset(each.models),
            each.keep_at_home,
        )
        for name, each in registry.tenants.items()
    }
