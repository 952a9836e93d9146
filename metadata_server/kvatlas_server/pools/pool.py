"""One pool that this server holds: the core's state, with the registry applied to it."""

import logging
import secrets
import time
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Final

from kvatlas import KvatlasError
from kvatlas.policy import Policy
from kvatlas.transport.errors import forbidden_model
from kvatlas.transport.tracing import spanning, start_span
from kvatlas.transport.views import shard_count, tenant_limits
from kvatlas_core.fleet.audit import Dispute
from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.node import Health, Role
from kvatlas_core.fleet.request import Request
from kvatlas_core.keys import stable_hash
from kvatlas_core.pool import Pool
from kvatlas_core.shards import shard_of
from kvatlas_proto.v1 import peer_pb2, types_pb2
from kvatlas_proto.v1.registry_pb2 import PoolRecord, View
from kvatlas_server.pools.replica import Keys, Replica
from kvatlas_server.pools.rules import core_settings, invalidated_at, rules_of, stale_by_rule

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_FAULT_LOG_S: Final = 60.0
_MAX_HINT_BYTES: Final = 1 << 20  # the keys of two million tokens

log = logging.getLogger(__name__)


class ServedPool(Pool):
    def __init__(self, model: str, view: View, policy: Policy) -> None:
        super().__init__(policy=policy)
        self.placer.on_fault = self._log_fault
        self._fault_logged_at = float("-inf")
        self.clock.hear(time.time() * 1000, time.monotonic())
        self.model = model
        self.replicas: dict[str, Replica] = {}
        self._resyncing: dict[Replica, Span | None] = {}
        self._hinted: dict[Booking, Replica] = {}
        self.resyncs = 0
        self.rules = rules_of(view.registry, model)
        self.closed_with: KvatlasError | None = None  # once the server holds it no longer
        self.term = 0
        self.placed_at = float("-inf")
        self.start_term()
        self.apply_view(view)

    def start_term(self) -> None:
        """Drop all bookings and start a new term.

        Routers see the new term in their next answer, and book their open requests again.
        """
        self.drop_bookings()
        self.term = secrets.randbits(64) or 1

    def apply_view(self, view: View) -> None:
        before, self.rules = self.rules, rules_of(view.registry, self.model)
        self._note_invalidations(before)
        if self.rules.invalidated_at == before.invalidated_at:
            return self._apply(view)
        revision = view.registry.revision
        with spanning(
            "kvatlas.invalidate", {"kvatlas.model": self.model, "kvatlas.revision": revision}
        ):
            return self._apply(view)

    def apply_rules(self, request: Request) -> None:
        """Raise if its tenant may not use the model, and drop its rivals if it must stay here."""
        quota = self.tenancy.quotas.get(request.tenant)
        if (
            quota
            and quota.limits.models
            and not quota.limits.allows({self.model, *self.served_names}, request.lora)
        ):
            raise forbidden_model(request.tenant, request.lora or self.model)
        if request.rivals and (
            self.rules.settings.keep_at_home or (quota and quota.limits.keep_at_home)
        ):
            request.rivals = ()

    def last_version(self, request: Request) -> str:
        version = super().last_version(request) or self.rules.scaled_to_zero.version
        return "" if self._invalidated_at(version) else version

    def join(self, node_id: str) -> Replica:
        replica = self.replicas[node_id] = Replica(self.model, self, node_id, self.refresh)
        return replica

    def leave(self, replica: Replica) -> None:
        del self.replicas[replica.node.id]
        self._resyncing.pop(replica, None)
        self.fleet.remove(replica.node)

    def refresh(self, replica: Replica) -> None:
        """Bring the fleet in line with a replica."""
        node = replica.node
        info = replica.read_info(self._registry_id)
        barred_at = self._invalidated_at(info.version)
        stale = stale_by_rule(self.rules, node.id, replica.agent_id, info, barred_at)
        health = Health(
            synced=replica.keys is Keys.SYNCED,
            remote=replica.keys is Keys.ELSEWHERE,
            silent=replica.silent,
            drained=node.id in self._drained or replica.info.stopping,
            stopping=replica.info.stopping,
            down=replica.down_reason,
            stale=stale or replica.info.stale_reason,
            incomplete=replica.incomplete_reason,
            ejected=node.health.ejected,
            on_trial=node.health.on_trial,
        )
        # A node without groups has stored nothing yet, so a change of its version loses nothing.
        if node.info.groups and (
            info.version != node.info.version or (health.stale and not node.health.stale)
        ):
            self.accounts.invalidate()
        self.fleet.update(node, info, health)
        if (replica in self._resyncing) == (health.synced or health.remote):
            self._note_resync(replica)

    def dispute(self, dispute: Dispute) -> None:
        """Send a dispute to the node's agent, and to other owners of the keys in a shared store."""
        node, sequence, keys, slower_keys = dispute
        if self.fleet.nodes.get(node.id) is not node:
            return
        missed = {"sequence": sequence, "keys": keys, "slower_keys": slower_keys}
        self.replicas[node.id].tell(dispute=missed)
        stores = [s for s in self.fleet.stores if slower_keys and s.is_read_by(node)]
        for owner in (o for store in stores for o in store.missed(slower_keys) if o is not node):
            missed = {"sequence": owner.sequence, "slower_keys": slower_keys, "only_shared": True}
            self.replicas[owner.id].tell(dispute=missed)

    @property
    def served_names(self) -> set[str]:
        def collect() -> set[str]:
            nodes = self.fleet.nodes.values()
            return {name for node in nodes for name in node.info.engine.served_names}

        if not self.replicas:
            return set(self.rules.scaled_to_zero.served_names)
        return self.fleet.derived("served names", collect)

    def needed_nodes(self, now: float) -> dict[Role, float]:
        needed = self.queue.needed_nodes(now)
        if not self.replicas and self.rules.scaled_to_zero.disaggregated:
            return {Role.PREFILL: needed[Role.BOTH], Role.DECODE: min(needed[Role.BOTH], 1.0)}
        return needed

    def listing(self) -> dict[str, types_pb2.NodeStatus]:
        """For the pushed node list. It is the same object until a node's info or health changes."""
        return self.fleet.derived(
            "listing", lambda: {name: replica.listing() for name, replica in self.replicas.items()}
        )

    def slots_by_shard(self, shards: int, synced: bool) -> dict[int, dict[int, int]]:
        """By shard and tag, the slots of trusted nodes whose keys are here (`synced`) or are not.

        The tag covers the version, so a server that lags cannot credit old keys to new weights.
        """

        def group() -> dict[int, dict[int, int]]:
            grouped: dict[int, dict[int, int]] = {}
            for node in self.fleet.nodes.values():
                if node.health.trusted and node.health.synced == synced:
                    tag = _tag(node.id, node.info.version, node.info.applied_revision)
                    grouped.setdefault(shard_of(node.id, shards), {})[tag] = node.slot
            return grouped

        return self.fleet.derived(("shards", shards, synced), group)

    def holdings(self) -> Iterator[peer_pb2.Holding]:
        for replica in list(self.replicas.values()):
            # The caller may pause between nodes, and this one may have gone meanwhile.
            if self.replicas.get(replica.node.id) is replica:
                yield peer_pb2.Holding(
                    status=self._status(replica),
                    synced=replica.keys is Keys.SYNCED,
                    agent_id=replica.agent_id,
                    epoch=replica.epoch,
                )

    def _open(self, booking: Booking) -> None:
        super()._open(booking)
        replica, request = self.replicas[booking.node.id], booking.request
        if replica.wants_hints and 0 < len(request.keys) <= _MAX_HINT_BYTES:
            self._hinted[booking] = replica
            prompt = {"keys": request.keys, "tokens": request.tokens, "lora": request.lora}
            seen = booking.sequence if replica.keys in (Keys.SYNCED, Keys.ELSEWHERE) else 0
            replica.tell(hint={"booking_id": request.booking_id, "sequence": seen, **prompt})

    def _close(self, booking: Booking, now: float) -> None:
        if self._hinted and (replica := self._hinted.pop(booking, None)):
            ran = booking.served or booking.audited or booking.first_token_at is not None
            outcome = {"ran": ran, "cached_tokens": booking.found_tokens}
            replica.tell(outcome={"booking_id": booking.request.booking_id, **outcome})
        super()._close(booking, now)

    def _apply(self, view: View) -> None:
        self._registry_id, rules = view.registry.id, self.rules
        self._invalidated_at = lru_cache(partial(invalidated_at, view.registry, self.model))
        self.shards = shard_count(view, self.model)
        self.fleet.sharded = self.shards > 1
        self._drained = frozenset(rules.drained_nodes)
        self.placer.settings = core_settings(rules.settings)
        self.clock.hear(rules.retention_clock, time.monotonic())
        serving, adapters = frozenset(rules.serving_versions), dict(rules.invalidated_adapters)
        self.tenancy.set_limits(tenant_limits(view.registry))
        self.placer.rollout.set_shares(serving, dict(rules.version_shares))
        self.fleet.set_versions(serving, adapters, rules.adapters_forgotten_at)
        for replica in self.replicas.values():
            self.refresh(replica)

    def _log_fault(self, error: Exception) -> None:
        if time.monotonic() - self._fault_logged_at > _FAULT_LOG_S:
            self._fault_logged_at = time.monotonic()
            log.error("the policy of %s failed; the default one chose", self.model, exc_info=error)

    def _note_invalidations(self, before: PoolRecord) -> None:
        """Tell the accounts of new invalidations. `refresh` does that for a version's nodes."""
        if self.rules.serving_versions and self.rules.serving_versions != before.serving_versions:
            self.accounts.invalidate()
        for adapter, revision in self.rules.invalidated_adapters.items():
            if revision != before.invalidated_adapters.get(adapter):
                self.accounts.invalidate(adapter)

    def _note_resync(self, replica: Replica) -> None:
        if replica not in self._resyncing:
            self.resyncs += 1
            attributes = {"kvatlas.model": self.model, "kvatlas.node": replica.node.id}
            self._resyncing[replica] = start_span("kvatlas.resync", attributes)
        elif span := self._resyncing.pop(replica):
            span.set_attribute("kvatlas.keys", self.fleet.key_count(replica.node))
            span.end()

    def _status(self, replica: Replica) -> types_pb2.NodeStatus:
        """The node's listing, with the counts that change with every request."""
        node, load = replica.node, replica.node.load
        status = types_pb2.NodeStatus(
            blocks=self.fleet.key_count(node),
            cached_tokens=self.fleet.gpu_tokens(node),
            engine_sequence=replica.engine_sequence if node.health.synced else None,
            orphan_blocks=replica.orphan_blocks,
            load=load.engine._asdict() if load.engine else None,
            bookings=load.bookings,
            queued_tokens=load.queued_tokens,
            prefill_tokens_per_s=load.prefill_tokens_per_ms * 1000,
            shard=shard_of(node.id, self.shards),
        )
        status.MergeFrom(replica.listing())
        return status


def _tag(node_id: str, version: str, applied_revision: int) -> int:
    return stable_hash(node_id, version, str(applied_revision))
