"""Operators' edits to the registry."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set

from kvatlas import InvalidRequestError
from kvatlas_core.placement.settings import Admission
from kvatlas_core.placement.weights import MAX_WEIGHT, WEIGHTS
from kvatlas_proto.v1.admin_pb2 import (
    ConfigurePoolRequest,
    ConfigureTenantRequest,
    InvalidateRequest,
    MoveVersionRequest,
)
from kvatlas_proto.v1.peer_pb2 import Holding
from kvatlas_proto.v1.registry_pb2 import Move, PoolRecord, PoolSettings, Registry, ScaledToZero
from kvatlas_server.convert import required_name

MAX_SHARDS = 256
# How many moves, drains and removals of absent nodes are kept, of each kind. Pods come and go, and
# a full registry would refuse an invalidation.
_KEPT_ABSENT_NODES = 1_000

# The lowest and the highest value of each setting.
_RANGES = {
    "shards": (1, MAX_SHARDS),
    "max_share": (0.01, 1),
    "keep_share": (0, 1),
    "cached_token_fraction": (0, 1),
    "node_price_per_hour": (0, 1e12),
    "requests_per_min": (0, 1e12),
    "tokens_per_min": (0, 1e15),
    "share": (0.001, 1e6),
    "recompute_price": (0, 1e6),
    "cpu_tokens_per_s": (1, 1e12),
    "disk_tokens_per_s": (1, 1e12),
    "external_tokens_per_s": (1, 1e12),
    "cross_zone_ms": (0, 1e6),
}


def move(
    rules: PoolRecord,
    revision: int,
    request: MoveVersionRequest,
    nodes: Sequence[Holding],
    present: Set[str],
) -> None:
    """`present` names all of the pool's nodes, here and below."""
    for holding in nodes:
        order = Move(
            version=request.version,
            revision=revision,
            agent_id=holding.agent_id,
            flushed=request.flushed,
        )
        rules.moves[holding.status.node].CopyFrom(order)
    for node in _long_gone(sorted(rules.moves, key=lambda n: rules.moves[n].revision), present):
        del rules.moves[node]
    # When a whole pool moves, its new version must serve, or the pool would take no traffic.
    if not request.nodes and rules.serving_versions:
        rules.serving_versions[:] = sorted({*rules.serving_versions, request.version})
    rules.invalidated_at = revision


def serve(rules: PoolRecord, versions: Iterable[str], shares: Mapping[str, float]) -> None:
    serving = {required_name(name, "a version") for name in versions}
    for name, share in shares.items():
        if name not in serving:
            raise InvalidRequestError(f"{name[:80]!r} has a share, but is no serving version")
        _check_range(f"the share of {name!r}", share, 0, 1)
    total = round(sum(shares.values()), 6)
    if total > 1 or (total < 1 and shares and shares.keys() == serving):
        raise InvalidRequestError(f"the shares add up to {total:g}, not to 1")
    rules.serving_versions[:] = sorted(serving)
    rules.version_shares.clear()
    rules.version_shares.update(shares)


def invalidate(rules: PoolRecord, revision: int, request: InvalidateRequest) -> None:
    if request.HasField("adapter"):
        rules.invalidated_adapters[required_name(request.adapter, "the adapter")] = revision
    else:
        rules.invalidated_versions[required_name(request.version, "the version")] = revision
    rules.invalidated_at = revision


def drain(rules: PoolRecord, node: str, present: Set[str]) -> None:
    dropped = {node, *_long_gone(rules.drained_nodes, present)}
    rules.drained_nodes[:] = [*(n for n in rules.drained_nodes if n not in dropped), node]


def undrain(rules: PoolRecord, node: str) -> None:
    rules.drained_nodes[:] = [other for other in rules.drained_nodes if other != node]


def remove(rules: PoolRecord, holding: Holding) -> None:
    removed = rules.removed_nodes
    for node in sorted(removed, key=lambda node: -removed[node])[_KEPT_ABSENT_NODES:]:
        del removed[node]
    removed[holding.status.node] = holding.epoch
    undrain(rules, holding.status.node)


def configure(rules: PoolRecord, request: ConfigurePoolRequest) -> None:
    _check(request.settings)
    settings = rules.settings
    if request.restore_defaults:
        settings.Clear()
    settings.MergeFrom(request.settings)
    latest = {
        frozenset((pair.zone, pair.other_zone)): (pair.zone, pair.other_zone, pair.ms)
        for pair in settings.zone_latencies
    }
    del settings.zone_latencies[:]
    for zone, other_zone, ms in latest.values():
        settings.zone_latencies.add(zone=zone, other_zone=other_zone, ms=ms)


def configure_tenant(request: ConfigureTenantRequest, registry: Registry) -> None:
    for field, value in request.settings.ListFields():
        if field.name in _RANGES:
            _check_range(field.name, value, *_RANGES[field.name])
    for model in request.settings.models:
        required_name(model, "a model's name")
    settings = registry.tenants[required_name(request.tenant, "the tenant's name")]
    if request.restore_defaults:
        settings.Clear()
    if request.replaces_models:
        settings.ClearField("models")
    settings.MergeFrom(request.settings)
    if not settings.ByteSize():
        del registry.tenants[request.tenant]


def store_clock(reading: int, rules: PoolRecord, revision: int) -> None:
    rules.retention_clock = max(rules.retention_clock, reading)


def replace_note(
    old: ScaledToZero | None, new: ScaledToZero | None, rules: PoolRecord, revision: int
) -> None:
    """Only if it still is `old`, so that a late write does not bring back a forgotten pool."""
    if rules.scaled_to_zero == (old or ScaledToZero()):
        rules.ClearField("scaled_to_zero")
        if new:
            rules.scaled_to_zero.CopyFrom(new)


def forget(silent: Iterable[Holding], rules: PoolRecord, revision: int) -> None:
    rules.ClearField("scaled_to_zero")
    for holding in silent:
        remove(rules, holding)


def _long_gone(oldest_first: Iterable[str], present: Set[str]) -> list[str]:
    return [node for node in oldest_first if node not in present][:-_KEPT_ABSENT_NODES]


def _check(settings: PoolSettings) -> None:
    for field, value in settings.ListFields():
        if field.name in _RANGES:
            _check_range(field.name, value, *_RANGES[field.name])
    if settings.HasField("admission") and settings.admission not in [*Admission]:
        modes = ", ".join(Admission)
        raise InvalidRequestError(f"admission is {settings.admission[:40]!r}; it may be {modes}")
    for name, value in settings.weights.items():
        if name not in WEIGHTS:
            raise InvalidRequestError(f"no weight {name[:40]!r}; there are {', '.join(WEIGHTS)}")
        _check_range(name, value, 0, MAX_WEIGHT)
    for latency in settings.zone_latencies:
        if required_name(latency.zone, "a zone") == required_name(latency.other_zone, "a zone"):
            raise InvalidRequestError(f"a latency needs two zones, not {latency.zone!r} twice")
        _check_range("a zone latency", latency.ms, *_RANGES["cross_zone_ms"])


def _check_range(name: str, value: float, lowest: float, highest: float) -> None:
    if math.isnan(value) or not lowest <= value <= highest:
        raise InvalidRequestError(f"{name} is {value:g}; it must be from {lowest:g} to {highest:g}")
