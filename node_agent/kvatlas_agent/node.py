"""One KV cache: the engine's batches go in; deltas, heartbeats and saved entries come out."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from kvatlas_agent.deltas import PIECE_BYTES, DeltaLog, add_changes, in_pieces
from kvatlas_agent.events.decode import Removed, Stored, mentions_removal
from kvatlas_agent.events.sequencer import Message, Position, Sequencer
from kvatlas_agent.events.tiers import Tiers
from kvatlas_agent.mirror.adapters import Reloads
from kvatlas_agent.mirror.adoption import Adoptions
from kvatlas_agent.mirror.mirror import Mirror
from kvatlas_agent.mirror.offloads import AGES
from kvatlas_agent.mirror.versions import DEFAULT_VERSION, Versions, VersionState
from kvatlas_agent.storage.checkpoints import Checkpoints, Header, Saved, restore
from kvatlas_core.index.planes import TIERS, Tier
from kvatlas_core.keys import GRAIN, KEY_BYTES, root_seed, stable_hash
from kvatlas_proto.v1.registry_pb2 import Registry
from kvatlas_proto.v1.types_pb2 import ROLE_BOTH, Engine, Load, Role, Stamp
from kvatlas_proto.v1.uplink_pb2 import Dispute, Hint, NodeInfo, Outcome, SnapshotChunk, SyncRequest

DISPUTE_DELAY_S = 0.25  # how long a dispute or outcome waits for events that are in flight
_MAX_DISPUTES = 64
_FULL_SHARE = 0.98  # a node with this share of its capacity claimed no longer counts as incomplete
_LASTING = "its connector's CPU tier", "its disk tier", "its external store"

_UNPROVEN = "the engine may have restarted, so nothing is claimed until its next batch or a replay"

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    name: str
    model: str
    agent_id: int
    epoch: int
    is_discovered: bool = False
    address: str = ""  # of a discovered engine
    has_replay: bool = False
    endpoint: str = ""
    role: Role = ROLE_BOTH
    zone: str = ""
    configured_version: str | None = None
    reported_version: str | None = None
    secret: bytes = field(default=b"", repr=False)
    engine: Engine = field(default_factory=Engine)
    # The data-parallel ranks at the endpoint, in the order that its rank header counts them.
    ranks: tuple[int, ...] = ()
    tiers: Tiers = field(default_factory=Tiers)
    guesses_parents: bool = False  # see `Mirror.guesses_parents`


class AgentNode:
    """One node's state. Only its own methods change it, and they call `on_change` when they do."""

    def __init__(
        self,
        spec: NodeSpec,
        saved: list[bytes] | None = None,
        on_change: "Callable[[AgentNode], None]" = lambda node: None,
        ask_version: Callable[[], None] = lambda: None,
    ) -> None:
        """`ask_version` makes the poller ask the engine for its weight version at once."""
        self._on_change, self._ask_version = on_change, ask_version
        self.spec, self.name = spec, spec.name
        self._secret_id = stable_hash(str(root_seed(secret=spec.secret)))
        self.dp_rank: int | None = None
        position, state, self.mirror = self._restore(saved or [])
        self.mirror.guesses_parents = spec.guesses_parents
        self.mirror.share(spec.tiers.shared_store, spec.tiers.shared_media)
        self.versions = Versions(self.name, self.mirror, state, self._lasting)
        self.adoptions, self.reloads = Adoptions(self.mirror), Reloads(self.mirror)
        self.sequencer = Sequencer(self, position, has_replay=spec.has_replay)
        self.log = DeltaLog()
        self.counts: defaultdict[str, int] = defaultdict(int)

        # As last observed of the engine.
        self.names: tuple[str, ...] = ()
        self.adapters: tuple[str, ...] | None = None
        self.load: Load | None = None
        self.down_reason = ""
        self.unheard_reason = ""  # why its events do not reach us
        self.stopping = False  # drained for a shutdown
        self.removed = False  # by an operator, or by another replica that has taken it over
        self.is_standby = spec.is_discovered  # it is mirrored, but not sent to the servers

        # As of the last delta.
        self.info = NodeInfo()
        self.digest = 0
        self._engine_sequence: int | None = None
        self._hidden = False
        self._described: tuple[object, ...] = ()

        self._checkpoints = Checkpoints()
        self._disputes: deque[tuple[float, Dispute]] = deque(maxlen=_MAX_DISPUTES)
        self._aged_at: float | None = None
        # While replay catches up, a clear event does not count as a flush: it may predate a change
        # of weights that happened while no agent ran.
        self._catching_up = spec.has_replay
        self.versions.configure(spec.configured_version)
        if spec.reported_version:
            self.versions.report(spec.reported_version, current=self.sequencer.is_current)
        self.publish()

    # What is observed of the engine.

    def set_rank(self, dp_rank: int | None) -> None:
        self.dp_rank = dp_rank
        self._on_change(self)

    def set_health(self, down_reason: str, unheard_reason: str) -> None:
        if (down_reason, unheard_reason) != (self.down_reason, self.unheard_reason):
            self.down_reason, self.unheard_reason = down_reason, unheard_reason
            self._on_change(self)

    def set_stopping(self, stopping: bool) -> None:
        if stopping != self.stopping:
            self.stopping = stopping
            self._on_change(self)

    def scraped(self, load: Load | None, process: str | None) -> None:
        """`process` differs for each start of the engine."""
        self.load = load
        if self.sequencer.identify(process):
            self._on_change(self)

    def list_models(
        self, names: tuple[str, ...], adapters: tuple[str, ...] | None, paths: Mapping[str, str]
    ) -> None:
        reloaded = bool(names) and self.reloads.listed(paths)
        if reloaded or (names, adapters) != (self.names, self.adapters):
            self.names, self.adapters = names, adapters
            self._on_change(self)

    def report_version(self, version: str) -> None:
        is_new = version != self.versions.state.reported
        self.versions.report(version, current=self.sequencer.is_current)
        if is_new:
            self._on_change(self)

    def flush_confirmed(self, version: str) -> None:
        self.versions.flush_confirmed(version)
        self._on_change(self)

    # Its events. The sequencer puts them in order, and calls `apply`, `lose` and `restart`.

    def receive(self, message: Message) -> None:
        self.sequencer.live(message)
        self._on_change(self)

    def replay_from(self) -> int:
        """Begin a replay. Returns the sequence number to ask the engine for."""
        return self.sequencer.ask()

    def replayed(self, message: Message) -> bool:
        """False if the rest of the replay is of no use."""
        self._on_change(self)
        return self.sequencer.replayed(message)

    def replay_ended(self, *, whole: bool) -> None:
        self.sequencer.replay_ended(whole=whole)
        self._on_change(self)

    def disconnected(self) -> None:
        self.sequencer.disconnected()
        self._on_change(self)

    def count_unreadable(self) -> None:
        self.counts["unreadable"] += 1

    def apply(self, message: Message) -> None:
        batch, mirror, counts = message.batch, self.mirror, self.counts
        counts["batches"] += 1
        self._catching_up = self._catching_up and self.sequencer.repairing
        events = batch.events
        if self.spec.tiers.changes_events:
            sizes = {group.index: group.block_size for group in mirror.state.groups}
            events = self.spec.tiers.complete(events, sizes)
        for event in events:
            if isinstance(event, Stored):
                counts["stored_blocks"] += len(event.hashes) // KEY_BYTES
                if self.versions.credits_stores:
                    self._store(event)
            elif isinstance(event, Removed):
                counts["removed_blocks"] += len(event.hashes) // KEY_BYTES
                mirror.remove(event)
            else:
                mirror.clear()
                if not self._catching_up:
                    self.versions.cleared()
        if self.versions.just_flushed:
            self._ask_version()
        if batch.unread_stores:
            mirror.state.pass_over(None, "the agent cannot read their event; its log says why")
        if batch.torn:
            reason = f"batch {message.sequence} could not be read"
            if mentions_removal(message.payload):
                self.lose(reason)
            mirror.state.incomplete_reason = reason

    def lose(self, reason: str) -> None:
        self.counts["losses"] += 1
        if not self.mirror.state.incomplete_reason:
            _log.warning("node %s claims only what traffic proves: %s", self.name, reason)
        self.mirror.withdraw_all(reason)
        self.versions.lost()

    def restart(self) -> None:
        if self.mirror.groups:
            self.counts["restarts"] += 1
            _log.info("node %s: the engine restarted, so its cache is empty", self.name)
        self.mirror.reset()
        self.reloads = Reloads(self.mirror)
        self.versions.restarted()
        self._catching_up = False

    # What the servers say.

    def obey(self, registry: Registry) -> None:
        current = self.sequencer.is_current
        self.versions.obey(registry, self.spec.model, self.spec.agent_id, current=current)
        self._on_change(self)

    def mark_removed(self) -> None:
        self.removed = True

    def stand_by(self) -> None:
        self.is_standby, self.removed = True, False

    def take_over(self, epoch: int) -> None:
        self.spec, self.is_standby = replace(self.spec, epoch=epoch), False

    def dispute(self, dispute: Dispute, now: float) -> None:
        if len(dispute.keys) % KEY_BYTES == len(dispute.slower_keys) % KEY_BYTES == 0:
            self._disputes.append((now + DISPUTE_DELAY_S, dispute))

    def hint(self, hint: Hint, now: float) -> None:
        self.adoptions.hint(hint, now)
        self._on_change(self)

    def outcome(self, outcome: Outcome, now: float) -> None:
        self.adoptions.outcome(outcome, now + DISPUTE_DELAY_S)
        self._on_change(self)

    def tick(self, now: float) -> None:
        """Judge the disputes and adoptions that are due, and age the slower tiers."""
        changed = self.judge_disputes(now)
        changed |= not self.sequencer.repairing and self.adoptions.judge(now)
        self._aged_at = self._aged_at or now
        if now - self._aged_at >= self.spec.tiers.ttl_s / AGES:
            self._aged_at, changed = now, True
            self.mirror.age()
        if changed:
            self._on_change(self)

    def judge_disputes(self, now: float) -> bool:
        """Withdraw the disputed claims that no eviction explains. True if any were judged."""
        judged, mirror = False, self.mirror
        while self._disputes and self._disputes[0][0] <= now and not self.sequencer.repairing:
            _, dispute = self._disputes.popleft()
            judged, since = True, dispute.sequence
            self.publish()
            if dispute.keys and not self.log.may_have_removed(dispute.keys, since):
                self.counts["withdrawn_blocks"] += mirror.withdraw(dispute.keys, since)
            if (keys := dispute.slower_keys) and not self.log.may_have_removed(keys, since):
                tiers = [Tier.EXTERNAL] if dispute.only_shared else list(Tier)[1:]
                self.counts["withdrawn_blocks"] += mirror.offloads.withdraw(keys, since, tiers)
        return judged

    # What is sent and saved.

    @property
    def incomplete_reason(self) -> str:
        if self.unheard_reason or self.sequencer.unproven:
            return self.unheard_reason or _UNPROVEN
        return self._unknown_on_gpu() or self.mirror.state.passed_over

    @property
    def wants_hints(self) -> bool:
        return bool(self._unknown_on_gpu()) or self.mirror.meets_orphans

    def publish(self) -> None:
        """Turn all that changed into deltas."""
        self._catching_up = self._catching_up and self.sequencer.repairing
        if self.versions.state.due_bans:
            self.versions.ban_adapters(caught_up=not self.sequencer.repairing)
        self.adoptions.expects_hints = self.wants_hints
        clear, changes = self.mirror.publish()
        info_changed = self._describe()
        hidden = self.sequencer.unproven
        if hidden:
            clear, changes = not self._hidden, []
        elif self._hidden or (info_changed and sum(len(c.removed) for c in changes) > PIECE_BYTES):
            # New info, such as an applied invalidation, tells the server that the removals it
            # caused are done. If those need several deltas, send a clear and all keys instead, so
            # that the info cannot arrive first.
            clear, changes = True, self.mirror.published()
        before, after = self._engine_sequence, None if hidden else self.sequencer.position.sequence
        if not (clear or changes or info_changed or before != after):
            return
        pieces = in_pieces(changes)
        for piece in pieces:
            request = SyncRequest()
            delta = request.updates.add(node=self.name, epoch=self.spec.epoch).delta
            delta.sequence = self.log.sequence + 1
            if piece is pieces[0]:
                delta.clear = clear
                if info_changed:
                    delta.info.CopyFrom(self.info)
            add_changes(delta, piece)
            if (engine_sequence := after if piece is pieces[-1] else before) is not None:
                delta.engine_sequence = engine_sequence
            self.log.append(request)
        self._engine_sequence, self._hidden = after, hidden
        self.digest = 0 if hidden else self.mirror.digest()
        self.mirror.set_clock(self.log.sequence + 1)

    def snapshot(self) -> list[SnapshotChunk]:
        """Every key, as of the newest delta."""
        self.publish()
        changes = [] if self._hidden else self.mirror.published()
        chunks: list[SnapshotChunk] = []
        for piece in in_pieces(changes):
            chunks.append(SnapshotChunk(sequence=self.log.sequence, first=not chunks))
            add_changes(chunks[-1], piece)
        chunks[-1].MergeFrom(SnapshotChunk(last=True, engine_sequence=self._engine_sequence))
        for chunk in chunks[0], chunks[-1]:
            chunk.info.CopyFrom(self.info)
        return chunks

    def save(self) -> Saved | None:
        """What the data directory must write to be up to date."""
        position, state = self.sequencer.position, self.versions.state
        header = Header(
            self.spec.model, self._secret_id, position, state, self.mirror.state, self.dp_rank
        )
        return self._checkpoints.next(header, self.mirror)

    def save_whole(self) -> None:
        """Have the next save write a full checkpoint, because the data directory lost its copy."""
        self.mirror.needs_checkpoint = True
        self._on_change(self)

    def _store(self, event: Stored) -> None:
        if event.lora:
            self.reloads.stores(event)
        chain = self.mirror.store(event)
        if event.tier is Tier.GPU:
            self.adoptions.stored(event, chain, self.log.sequence + 1)

    def _unknown_on_gpu(self) -> str:
        reason = self.mirror.incomplete_reason
        capacity = self.load.capacity_tokens if reason and self.load else 0
        return "" if capacity and self.mirror.gpu_tokens >= _FULL_SHARE * capacity else reason

    def _lasting(self) -> str:
        tiers, slowest = self.spec.tiers, max(self.mirror.state.lasting_tiers, default=0)
        shared = tiers.shared_store and f"the shared store {tiers.shared_store}"
        return tiers.lasting or shared or (_LASTING[slowest - 1] if slowest else "")

    def _chunk_grains(self) -> list[int]:
        grains = [0] * TIERS
        for group in self.mirror.state.groups:
            for tier, pieces in group.pieces.items():
                tokens = max(pieces * group.size, self.spec.tiers.chunk(group.block_size))
                if tier and tokens > group.block_size and tokens % GRAIN == 0:
                    grains[tier] = max(grains[tier], tokens // GRAIN)
        return grains if any(grains) else []

    def _describe(self) -> bool:
        """Bring `info` up to date. True if it changed."""
        state, groups = self.versions.state, self.mirror.groups
        slack = self.mirror.state.slack_tokens
        versions = state.version, self.versions.stale_reason, state.registry_id, state.revision
        chunks, tiers = self._chunk_grains(), self.spec.tiers
        watched = self.names, self.adapters, self.stopping
        described = versions, groups, chunks, slack, watched, self.dp_rank
        if described == self._described:
            return False
        self._described = described
        self.info = NodeInfo(
            endpoint=self.spec.endpoint,
            dp_rank=self.dp_rank,
            role=self.spec.role,
            zone=self.spec.zone,
            version=state.version,
            adapters=self.adapters,
            adapters_known=self.adapters is not None,
            groups=[group._asdict() for group in groups],
            slack_tokens=slack,
            applied=Stamp(registry_id=state.registry_id, revision=state.revision),
            stale_reason=self.versions.stale_reason,
            chunk_grains=chunks,
            shared_store=tiers.shared_store,
            shared_store_ttl_s=tiers.ttl_s if tiers.shared_store else 0,
            engine=self.spec.engine,
            stopping=self.stopping,
        )
        engine, ranks = self.info.engine, self.spec.ranks
        engine.served_names[:] = dict.fromkeys((*engine.served_names, *self.names))
        if self.dp_rank is not None:
            engine.local_rank = ranks.index(self.dp_rank) if self.dp_rank in ranks else self.dp_rank
        return True

    def _restore(self, saved: list[bytes]) -> tuple[Position, VersionState, Mirror]:
        spec = self.spec
        version = spec.configured_version or spec.reported_version or DEFAULT_VERSION
        state = VersionState(version, spec.configured_version, spec.reported_version)
        if saved:
            try:
                header, mirror = restore(saved, spec.secret)
            except ValueError as error:
                cause = f"it is damaged ({error})"
            else:
                if header.model != spec.model:
                    cause = f"it is of the model {header.model}"
                elif header.secret_id != self._secret_id:
                    cause, state = "the fleet secret changed", header.weights
                else:
                    self.dp_rank = header.dp_rank
                    return header.position, header.weights, mirror
            _log.warning("node %s: the saved mirror is discarded, since %s", self.name, cause)
        return Position(), state, Mirror(spec.secret)
