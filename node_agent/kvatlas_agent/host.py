"""All the nodes of one agent, and the pace at which their changes are saved and sent."""

import asyncio
import time
from collections.abc import Callable, Iterable

from kvatlas_agent.config import AgentConfig
from kvatlas_agent.node import AgentNode
from kvatlas_agent.pace import RoundPacer, next_tick
from kvatlas_agent.storage.checkpoints import Saved
from kvatlas_agent.storage.directory import DataDirectory
from kvatlas_agent.uplink.assignment import Assignment
from kvatlas_agent.uplink.link import ServerLink
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_proto.v1.uplink_pb2 import Candidacies, Duties

_TICK_S = 0.2
_LAST_SEND_S = 0.5


class Host:
    def __init__(self, config: AgentConfig, data: DataDirectory, tasks: asyncio.TaskGroup) -> None:
        self._credentials = config.credentials
        self.directory = data
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self.nodes: list[AgentNode] = []  # those that are attached to their engines
        self._links: dict[str, ServerLink] = {}
        self._link_tasks: set[asyncio.Task[None]] = set()
        self._assignment = Assignment(config.servers, discovers=bool(config.discover))
        self._answering: list[str] = []
        self._changed: set[AgentNode] = set()
        # The sockets' read functions for the next round, and whether each has a backlog.
        self._readers: dict[Callable[[], int], bool] = {}
        self._round: asyncio.Handle | None = None
        self._pacer = RoundPacer()
        self._stopping = False

    def serve(self, nodes: Iterable[AgentNode]) -> None:
        self.nodes += nodes
        self._follow_view()

    def dismiss(self, nodes: Iterable[AgentNode]) -> None:
        """Have the servers forget these nodes."""
        self.flush()
        gone = set(nodes)
        self.nodes = [node for node in self.nodes if node not in gone]
        self._plan()

    def set_standby(self, nodes: Iterable[AgentNode], is_standby: bool) -> None:
        """The servers keep a node that goes on standby, for the replica that takes it over."""
        changing = [node for node in nodes if node.is_standby != is_standby]
        for node in changing:
            if is_standby:
                node.stand_by()
            else:
                node.take_over(self.directory.epoch_of_now())
        if changing:
            self._plan()

    def stand_for(self, candidacies: Candidacies) -> None:
        for address in self._assignment.arbiters() & self._links.keys():
            self._links[address].sender.candidacies = candidacies
            self._links[address].wake()

    def duties(self) -> Duties | None:
        """What this agent is to do with its discovered engines. None while no server says."""
        links = filter(None, map(self._links.get, self._assignment.arbiters()))
        return next((link.sender.duties for link in links if link.is_answering), None)

    def save_soon(self, node: AgentNode) -> None:
        """Have the next round save and send a node. Nodes call this whenever they change."""
        self._changed.add(node)
        self._schedule_round()

    def read_soon(self, read: Callable[[], int], *, backlog: bool = False) -> None:
        """Have the next round call `read`, which returns how many batches it handled."""
        self._readers[read] = backlog
        self._schedule_round()

    def flush(self) -> None:
        nodes, self._changed = self._changed, set()
        saves = {}
        for node in nodes:
            node.publish()
            if saved := node.save():
                saves[node.name] = saved
        self._pass_on(nodes, saves)

    def _pass_on(self, nodes: set[AgentNode], saves: dict[str, Saved]) -> None:
        # Saved before it is sent, so that a kill cannot lose what a server has shown.
        self.directory.write(saves)
        for link in self._links.values():
            link.wake()

    async def run(self) -> None:
        self._plan()
        while True:
            await next_tick(_TICK_S)
            now = time.monotonic()
            recovered = self.directory.recover(now)
            for node in self.nodes:
                node.tick(now)
                if recovered:
                    node.save_whole()
            if self._assignment.is_moving_shards or self._answering != self.answering_servers():
                self._plan()
            for link in self._links.values():
                link.wake()

    async def stop(self) -> None:
        """Save and send what is left. No Goodbye, so that the servers keep the nodes."""
        self._stopping = True
        if self._round:
            self._round.cancel()
        self.flush()
        for link in self._links.values():
            link.end()
        if self.answering_servers():
            await asyncio.wait(self._link_tasks, timeout=_LAST_SEND_S)
        for task in self._link_tasks:
            task.cancel()

    def _schedule_round(self) -> None:
        if self._round is None and not self._stopping:
            wait = 0 if any(self._readers.values()) else self._pacer.wait(time.monotonic())
            self._round = self._loop.call_later(wait, self._run_round)

    def _run_round(self) -> None:
        readers, self._readers = self._readers, {}
        try:
            batches = sum(read() for read in readers)
            self.flush()
            if not any(self._readers.values()):
                self._pacer.handled(batches, time.monotonic())
        finally:
            self._round = None
        if self._readers:
            self._schedule_round()

    def _heard(self, address: str, view: View) -> None:
        self._assignment.heard(address, view, self.answering_servers())
        self._follow_view()

    def _follow_view(self) -> None:
        if self._assignment.view.registry.id:
            for node in self.nodes:
                node.obey(self._assignment.view.registry)
        self._changed.update(self.nodes)  # those that are new have yet to be published
        self.flush()
        self._plan()

    def answering_servers(self) -> list[str]:
        return [address for address, link in self._links.items() if link.is_answering]

    def bookings(self, node: AgentNode) -> int | None:
        """A stopping node's open bookings, or None until each of its servers has drained it."""
        if node.removed:
            return 0
        links = [link for link in self._links.values() if link.sender.serves(node)]
        counts = [link.sender.bookings(node) if link.is_answering else None for link in links]
        return None if not counts or None in counts else max(count or 0 for count in counts)

    def _plan(self) -> None:
        if self._stopping:
            return
        self._answering = self.answering_servers()
        reported = {node: None for node in self.nodes if not node.is_standby}
        plan = self._assignment.plan(reported, self._answering, time.monotonic())
        for address in plan.keys() - self._links.keys():
            self._links[address] = ServerLink(address, self._credentials, self._heard)
            task = self._tasks.create_task(self._links[address].run())
            self._link_tasks.add(task)
            task.add_done_callback(self._link_tasks.discard)
        for address, link in list(self._links.items()):
            link.sender.serve(plan.get(address, {}))
            link.wake()
            if address not in plan:
                self._links.pop(address).end()
