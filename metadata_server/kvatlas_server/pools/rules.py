"""What the registry means for a pool and for each of its nodes."""

from collections.abc import Iterable
from dataclasses import fields

from kvatlas_core.fleet.node import NodeInfo
from kvatlas_core.placement.settings import Admission, Settings
from kvatlas_core.placement.weights import WEIGHTS, Weights
from kvatlas_proto.v1.admin_pb2 import Version
from kvatlas_proto.v1.registry_pb2 import PoolRecord, PoolSettings, Registry
from kvatlas_proto.v1.types_pb2 import NODE_STATE_STALE, NodeStatus
from kvatlas_server.registry.forgetting import is_forgotten

_NUMBERS = [field.name for field in fields(Settings) if field.type is float]


def rules_of(registry: Registry, model: str) -> PoolRecord:
    """A pool's record. Unlike indexing the map, this adds no entry to the registry."""
    return registry.pools.get(model) or PoolRecord()


def core_settings(settings: PoolSettings) -> Settings:
    chosen = settings_in_force(settings)
    weights = {name: chosen.weights[name] for name in WEIGHTS}
    return Settings(
        admission=Admission(chosen.admission),
        weights=Weights(recompute_price=chosen.recompute_price, **weights),
        zone_latencies={frozenset((z.zone, z.other_zone)): z.ms for z in chosen.zone_latencies},
        **{name: getattr(chosen, name) for name in _NUMBERS},
    )


def settings_in_force(settings: PoolSettings) -> PoolSettings:
    defaults = Settings()
    in_force = PoolSettings(
        shards=1,
        keep_at_home=False,
        admission=defaults.admission,
        recompute_price=defaults.weights.recompute_price,
        weights={name: getattr(defaults.weights, name) for name in WEIGHTS},
        **{name: getattr(defaults, name) for name in _NUMBERS},
    )
    in_force.MergeFrom(settings)
    return in_force


def invalidated_at(registry: Registry, model: str, version: str) -> int:
    """The revision of a version's last invalidation, or 0.

    For a forgotten invalidation this is an upper bound.
    """
    rules = rules_of(registry, model)
    if version in rules.invalidated_versions or not rules.versions_forgotten_at:
        return rules.invalidated_versions.get(version, 0)
    return rules.versions_forgotten_at * is_forgotten(registry.forgotten_versions, model, version)


def stale_by_rule(
    rules: PoolRecord, node_id: str, agent_id: int, info: NodeInfo, invalidated_at: int
) -> str:
    """Why the registry bars a node's cache, or nothing if it does not."""
    moved_at = 0
    move = rules.moves.get(node_id)
    if move and move.agent_id == agent_id:
        if info.applied_revision < move.revision:
            return f"its agent has yet to move it to version {move.version!r}"
        if move.version == info.version:
            moved_at = move.revision
    # A move drops every claim, so it is also the way back to a version that was invalidated.
    if invalidated_at > moved_at:
        return f"version {info.version!r} is invalidated; move the node with `kvatlas version move`"
    return ""


def is_removed(rules: PoolRecord, node_id: str, epoch: int) -> bool:
    return node_id in rules.removed_nodes and epoch <= rules.removed_nodes[node_id]


def versions_of(
    registry: Registry, nodes: Iterable[NodeStatus], also: Iterable[tuple[str, str]] = ()
) -> list[Version]:
    """The versions that these nodes run, plus the (model, version) pairs in `also`."""
    running: dict[tuple[str, str], list[NodeStatus]] = {name: [] for name in also}
    for node in nodes:
        running.setdefault((node.model, node.version), []).append(node)
    versions = []
    for (model, name), on_it in sorted(running.items()):
        rules = rules_of(registry, model)
        version = Version(model=model, version=name, nodes=[node.node for node in on_it])
        valid = [node for node in on_it if node.state != NODE_STATE_STALE]
        version.blocks = sum(node.blocks for node in valid)
        version.invalidated = bool(invalidated_at(registry, model, name))
        # An invalidated version serves again once a node is moved back to it.
        usable = bool(valid) or not version.invalidated
        version.serving = usable and name in (rules.serving_versions or [name])
        if name in rules.version_shares:
            version.share = rules.version_shares[name]
        versions.append(version)
    return versions
