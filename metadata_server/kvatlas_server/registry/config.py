"""The operators' decisions in the registry, as the one document of `kvatlas config`.

Moves, removals and invalidations of adapters are left out. Each is an event in the life of one
engine, and would mean nothing if it were applied again.
"""

from kvatlas import InvalidRequestError
from kvatlas_proto.v1.admin_pb2 import (
    ApplyConfigRequest,
    ConfigurePoolRequest,
    ConfigureTenantRequest,
    FleetConfig,
    InvalidateRequest,
    PoolConfig,
)
from kvatlas_proto.v1.registry_pb2 import PoolRecord, Registry
from kvatlas_server.convert import required_name
from kvatlas_server.registry import edits


def export(registry: Registry) -> FleetConfig:
    pools = {model: _pool_config(rules) for model, rules in registry.pools.items()}
    decided = {model: pool for model, pool in pools.items() if pool.ByteSize()}
    return FleetConfig(pools=decided, tenants=registry.tenants)


def apply(request: ApplyConfigRequest, registry: Registry) -> None:
    for model, pool in request.config.pools.items():
        rules = registry.pools[required_name(model, "a pool's name")]
        try:
            _apply_pool(pool, rules, registry.revision)
            if model in request.pools_with_drains:
                nodes = {required_name(node, "a drained node") for node in pool.drained_nodes}
                rules.drained_nodes[:] = sorted(nodes)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"in the pool {model!r}, {error}") from None
    for name, settings in request.config.tenants.items():
        try:
            edit = ConfigureTenantRequest(tenant=name, settings=settings, restore_defaults=True)
            edits.configure_tenant(edit, registry)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"for the tenant {name!r}, {error}") from None


def _apply_pool(pool: PoolConfig, rules: PoolRecord, revision: int) -> None:
    edits.configure(rules, ConfigurePoolRequest(settings=pool.settings, restore_defaults=True))
    if not rules.settings.ByteSize():
        rules.ClearField("settings")
    edits.serve(rules, pool.serving_versions, pool.version_shares)
    for version in set(pool.invalidated_versions) - rules.invalidated_versions.keys():
        edits.invalidate(rules, revision, InvalidateRequest(version=version))


def _pool_config(rules: PoolRecord) -> PoolConfig:
    return PoolConfig(
        settings=rules.settings if rules.settings.ByteSize() else None,
        serving_versions=rules.serving_versions,
        version_shares=rules.version_shares,
        invalidated_versions=sorted(rules.invalidated_versions),
        drained_nodes=sorted(rules.drained_nodes),
    )
