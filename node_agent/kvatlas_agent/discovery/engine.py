"""One engine that a source has listed, and this replica's part in following it."""

import asyncio
import logging
from collections.abc import Callable

from kvatlas import KvatlasError
from kvatlas_agent.discovery.base import FoundEngine
from kvatlas_agent.engine.lifecycle import EngineSupervisor
from kvatlas_agent.host import Host
from kvatlas_agent.node import AgentNode
from kvatlas_proto.v1.uplink_pb2 import Candidacy

_RETRY_S = 10.0
_YIELD_S = 1.0  # after another replica has taken over, until we may take it back
# An engine that is no longer listed stays at least this long, so that a source's blink does not
# cost its mirror, and at most this long for its requests.
_LEAST_LINGER_S, _MOST_LINGER_S = 10.0, 600.0

_log = logging.getLogger(__name__)


class DiscoveredEngine:
    def __init__(
        self,
        found: FoundEngine,
        supervise: Callable[[FoundEngine], EngineSupervisor],
        host: Host,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.found = found
        self.supervisor: EngineSupervisor | None = None  # while this replica follows the engine
        self._supervise, self._host, self._tasks = supervise, host, tasks
        self._task: asyncio.Task[None] | None = None
        self._unlisted_at: float | None = None
        self._yields_until = 0.0

    @property
    def nodes(self) -> list[AgentNode]:
        return self.supervisor.nodes if self.supervisor else []

    @property
    def is_reporting(self) -> bool:
        return any(not (node.is_standby or node.removed) for node in self.nodes)

    @property
    def answers(self) -> bool:
        return any(not node.down_reason for node in self.nodes)

    def candidacy(self) -> Candidacy | None:
        """None for an engine that is leaving, so that no replica takes it over."""
        if self._unlisted_at is not None and not self.is_reporting:
            return None
        nodes = self.nodes
        return Candidacy(
            attached=bool(nodes),
            exact=self.answers and not any(node.incomplete_reason for node in nodes),
            stale=any(node.info.stale_reason for node in nodes),
            reporting=self.is_reporting,
        )

    def listed(self, found: FoundEngine) -> None:
        self.found, self._unlisted_at = found, None
        self._pass_on_readiness()

    def unlisted(self, now: float) -> None:
        if self._unlisted_at is None:
            self._unlisted_at = now
            self._pass_on_readiness()

    def has_left(self, now: float) -> bool:
        if self._unlisted_at is None:
            return False
        bookings = (self._host.bookings(node) for node in self.nodes if not node.is_standby)
        linger_s = _LEAST_LINGER_S if all(count == 0 for count in bookings) else _MOST_LINGER_S
        return not self.answers or now - self._unlisted_at >= linger_s

    def follow(self, *, report: bool, now: float) -> None:
        """Mirror the engine. With `report`, also tell the servers of it."""
        self._task = self._task or self._tasks.create_task(self._run())
        if any(node.removed for node in self.nodes):
            self._yields_until = now + _YIELD_S
        self._host.set_standby(self.nodes, not report or now < self._yields_until)

    def hand_over(self) -> None:
        """Stop following the engine, which stays with other replicas."""
        if self._task and self._unlisted_at is None:
            self._host.set_standby(self.nodes, True)
            self.end()

    def end(self) -> None:
        """Stop following the engine. If we reported it, the servers forget it."""
        self.cancel()
        self._dismiss()

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    async def _run(self) -> None:
        """One engine that is set up wrongly must not end the agent."""
        complaint = ""
        while True:
            try:
                self.supervisor = self._supervise(self.found)
                self._pass_on_readiness()
                await self.supervisor.run()
            except* KvatlasError as errors:
                if (cause := str(errors.exceptions[0])) != complaint:
                    complaint = cause
                    _log.warning("cannot follow the engine %s: %s", self.found.node, cause)
            self._dismiss()
            await asyncio.sleep(_RETRY_S)

    def _dismiss(self) -> None:
        if nodes := self.nodes:
            self._host.dismiss(nodes)
            self._host.directory.forget([node.name for node in nodes])
        self.supervisor = None

    def _pass_on_readiness(self) -> None:
        if self.supervisor:
            self.supervisor.set_wanted(self.found.is_ready and self._unlisted_at is None)
