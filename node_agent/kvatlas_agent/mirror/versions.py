"""Which weights made a node's cache, and whether the cache may be older than they are."""

import logging
from collections.abc import Callable, Set

from msgspec import Struct

from kvatlas_agent.mirror.mirror import EVERY_ADAPTER, Mirror
from kvatlas_proto.v1.registry_pb2 import Registry

DEFAULT_VERSION = "default"

_log = logging.getLogger(__name__)


class VersionState(Struct):
    version: str = DEFAULT_VERSION
    configured: str | None = None  # --model-version, as last given
    reported: str | None = None  # the version that the engine last reported
    stale_reason: str = ""
    # The engine confirmed a flush over HTTP. Stores from before it may still be on their way,
    # and only the clear event shows where they end.
    awaits_clear: bool = False
    registry_id: int = 0
    revision: int = 0
    # Invalidated adapters whose old blocks a replay may still bring.
    due_bans: frozenset[str] = frozenset()
    last_move: tuple[str, int] | None = None  # the version and revision of the last move
    # Like `stale_reason`, but for a tier that a flush may not clear. An operator must lift it.
    uncleared_reason: str = ""


class Versions:
    """Tracks a node's weight version. `current` says that the mirror has caught up with events."""

    def __init__(
        self, node: str, mirror: Mirror, state: VersionState, lasting: Callable[[], str]
    ) -> None:
        """`lasting()` names what may keep old KV through a flush, if anything."""
        self._node, self._lasting = node, lasting
        self._mirror = mirror
        self.state = state
        # Whether every block in the mirror was stored after a flush and after the engine's last
        # version report, and so may come from new weights. The agent asks for the version at once,
        # so that a later change of weights is not mistaken for one that came with the flush.
        self.just_flushed = False
        if state.due_bans:  # the mirror may have been saved between a store and its ban
            self._ban(state.due_bans)

    @property
    def stale_reason(self) -> str:
        return self.state.uncleared_reason or self.state.stale_reason

    @property
    def credits_stores(self) -> bool:
        return not (
            self.state.stale_reason or self.state.uncleared_reason or self.state.awaits_clear
        )

    def configure(self, version: str | None) -> None:
        """Apply `--model-version` if it changed. An unchanged flag does not undo later moves."""
        changed, self.state.configured = version != self.state.configured, version
        if changed and version and version != self.state.version:
            self._change(version, flushed=False)

    def report(self, version: str, *, current: bool) -> None:
        """Apply the weight version that the engine reports."""
        state = self.state
        before, state.reported = state.reported, version
        if before is None and (state.configured or state.version != DEFAULT_VERSION):
            return
        if version in (before, state.version):
            self.just_flushed = self.just_flushed and self._mirror.is_empty()
        elif self.just_flushed and current and not self._mirror.is_empty():
            # The flush came with the change, so these blocks are new, and traffic may heal them.
            self._note_lasting(version)
            state.version, self.just_flushed = version, False
            self._mirror.withdraw_all("blocks were stored while the version was changing")
            self._mirror.state.gpu_first = True
        else:
            self._change(version, flushed=current and self._is_empty())

    def obey(self, registry: Registry, model: str, agent_id: int, *, current: bool) -> None:
        """Apply the registry's version move and adapter invalidations, if not yet applied."""
        state = self.state
        applied = state.revision if registry.id == state.registry_id else 0
        # The revision may go back if the registry was restored from a backup. Later changes count
        # from there.
        state.registry_id, state.revision = registry.id, registry.revision
        record = registry.pools.get(model)
        if record is None or registry.revision <= applied:
            return
        new = {name for name, at in record.invalidated_adapters.items() if at > applied}
        if record.adapters_forgotten_at > applied:
            new = {EVERY_ADAPTER}
        if new:
            state.due_bans |= new
            self._ban(new)
        self.ban_adapters(caught_up=current)
        move = record.moves.get(self._node)
        if move is None or move.agent_id != agent_id or move.revision <= applied:
            return
        # A registry that is written back to etcd has a new id, and the same moves.
        if state.last_move == (move.version, move.revision):
            return
        state.last_move = move.version, move.revision
        # A move is also the way back to an invalidated version, whose old blocks must not return.
        if move.version != state.version or move.version in record.invalidated_versions:
            flushed = move.flushed or (current and self._is_empty())
            self._change(move.version, flushed=flushed, vouched=move.flushed)
        elif move.flushed and self.stale_reason:
            state.stale_reason = state.uncleared_reason = ""
            self._mirror.clear()

    def ban_adapters(self, *, caught_up: bool) -> None:
        """Ban newly stored blocks of invalidated adapters, until the mirror has caught up.

        Until then, replayed events may be older than the invalidation.
        """
        stored, due = self._mirror.stored_adapters, self.state.due_bans
        if due:
            self._ban(stored if EVERY_ADAPTER in due else stored & due)
        if caught_up:
            self.state.due_bans = frozenset()

    def flush_confirmed(self, version: str) -> None:
        """The engine answered a flush that was asked for while it ran `version`."""
        if self.state.stale_reason and version == self.state.version:
            self.state.stale_reason, self.state.awaits_clear = "", True
            self._mirror.clear()

    def cleared(self) -> None:
        """The engine's stream shows that its cache is empty."""
        self.state.stale_reason, self.state.awaits_clear = "", False
        self.just_flushed = True

    def restarted(self) -> None:
        """The engine restarted, which empties every tier in its own memory."""
        self.cleared()
        if not self._lasting():
            self.state.uncleared_reason = ""

    def lost(self) -> None:
        """Events were missed, perhaps the clear that was awaited."""
        self.state.awaits_clear = self.just_flushed = False

    def _ban(self, adapters: Set[str]) -> None:
        if self._mirror.groups:
            self._mirror.ban(adapters)

    def _is_empty(self) -> bool:
        return not self.state.stale_reason and self._mirror.is_empty()

    def _note_lasting(self, version: str) -> None:
        if lasting := self._lasting():
            self.state.uncleared_reason = (
                f"its weights changed from {self.state.version} to {version}, and {lasting} may "
                "keep the old KV through a flush: clear that, then flush the engine, and run "
                "`kvatlas version move` with --flushed"
            )
            _log.warning("node %s takes no traffic: %s", self._node, self.state.uncleared_reason)

    def _change(self, version: str, *, flushed: bool, vouched: bool = False) -> None:
        state, before = self.state, self.state.version
        if vouched:
            state.uncleared_reason = ""
        else:
            self._note_lasting(version)
        state.version, state.stale_reason, self.just_flushed = version, "", False
        self._mirror.clear()
        self._mirror.state.gpu_first = True
        if flushed:
            _log.info("node %s went from version %s to %s", self._node, before, version)
            return
        state.stale_reason = (
            f"its weights changed from {before} to {version} and its cache may be older: restart "
            "the engine, or flush it and move the node again with --flushed"
        )
        _log.warning("node %s takes no traffic: %s", self._node, state.stale_reason)
