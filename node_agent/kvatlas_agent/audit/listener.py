"""An agent's host that has no servers. Its nodes' deltas go to each pool's ledger instead."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from kvatlas_agent.audit.ledger import Ledger
from kvatlas_agent.config import AgentConfig
from kvatlas_agent.host import Host
from kvatlas_agent.node import AgentNode
from kvatlas_agent.storage.checkpoints import Saved
from kvatlas_agent.storage.directory import DataDirectory
from kvatlas_core.keys import GRAIN, stable_hash
from kvatlas_proto.v1.types_pb2 import ROLE_DECODE
from kvatlas_proto.v1.uplink_pb2 import Candidacies, Duties, KeyChange, SyncRequest

_REPLAY_BEGINS_S = 2.0  # by then, a node that has earlier events to read knows so


@dataclass
class AuditedNode:
    node: AgentNode
    met_at: float
    is_counted: bool = False  # what it stores now is work done during the audit
    sequence: int = 0  # the last delta read
    version: str = ""
    has_stored: bool = False

    @property
    def has_caught_up(self) -> bool:
        waited_s = time.monotonic() - self.met_at
        return waited_s > _REPLAY_BEGINS_S and not self.node.sequencer.repairing


class Listener(Host):
    def __init__(self, config: AgentConfig, data: DataDirectory, tasks: asyncio.TaskGroup) -> None:
        super().__init__(config, data, tasks)
        self.ledgers: defaultdict[str, Ledger] = defaultdict(Ledger)  # by model
        self.audited: dict[AgentNode, AuditedNode] = {}  # also those that have left
        self.listed: list[str] = []  # the node ids of the engines that --discover has found

    def serve(self, nodes: Iterable[AgentNode]) -> None:
        """A decode node's blocks are sent to it, and not computed there."""
        for node in (nodes := list(nodes)):
            if node.spec.role != ROLE_DECODE:
                self.audited[node] = AuditedNode(node, time.monotonic())
        super().serve(nodes)

    def dismiss(self, nodes: Iterable[AgentNode]) -> None:
        super().dismiss(nodes := list(nodes))
        for node in nodes:
            self.ledgers[node.spec.model].forget(node.name)

    def stand_for(self, candidacies: Candidacies) -> None:
        self.listed = list(candidacies.engines)

    def duties(self) -> Duties:
        return Duties(report=self.listed)

    def bookings(self, node: AgentNode) -> int:
        return 0

    def _pass_on(self, nodes: set[AgentNode], saves: dict[str, Saved]) -> None:
        """Nothing is saved."""
        for node in nodes & self.audited.keys():
            self._read(self.audited[node])

    def _read(self, audited: AuditedNode) -> None:
        node, ledger = audited.node, self.ledgers[audited.node.spec.model]
        if node.log.reaches(audited.sequence) and audited.version == node.info.version:
            request = SyncRequest.FromString(b"".join(node.log.after(audited.sequence)))
            for delta in (update.delta for update in request.updates):
                # After a clear come the keys that stay, which are no new work.
                is_work = audited.is_counted and not (delta.clear and audited.has_stored)
                if delta.clear:
                    ledger.forget(node.name)
                self._apply(audited, delta.changes, is_work)
        else:
            ledger.forget(node.name)
            audited.version = node.info.version
            for chunk in node.snapshot():
                self._apply(audited, chunk.changes, is_work=False)
        audited.sequence = node.log.sequence

    def _apply(self, audited: AuditedNode, changes: Iterable[KeyChange], is_work: bool) -> None:
        """One attention group stands for all: the first that needs the whole prefix."""
        node, groups = audited.node, audited.node.info.groups
        whole = next((number for number, group in enumerate(groups) if not group.window), 0)
        ledger, tag = self.ledgers[node.spec.model], stable_hash(audited.version)

        def keys(packed: bytes) -> list[int]:
            """Nodes with different weights share none."""
            return [key ^ tag for key in memoryview(packed).cast("Q")]

        for change in changes:
            if groups and change.group == whole:
                audited.has_stored = True
                tokens_each = groups[whole].stride * GRAIN if is_work else 0
                ledger.evict(node.name, change.tier, keys(change.removed))
                ledger.store(node.name, change.tier, keys(change.added), tokens_each)
