"""Which servers get which nodes."""

from collections.abc import Collection, Iterable

from kvatlas.transport.views import newest_view, servers_of, shard_count
from kvatlas_agent.node import AgentNode
from kvatlas_core.shards import HOME_SHARD, owners, shard_of
from kvatlas_proto.v1.registry_pb2 import View

SHARD_MOVE_S = 10.0  # how long a shard's former owner still gets updates, while routers move

# By server address: its nodes, and whether it gets each node's keys or only its load.
Plan = dict[str, dict[AgentNode, bool]]


class Assignment:
    def __init__(self, seeds: list[str], discovers: bool = False) -> None:
        self._seeds, self._discovers = seeds, discovers
        self.view = View()
        self._lone: str | None = None
        self._wanted: set[tuple[str, AgentNode, bool]] = set()
        # Assignments to former owners, each with the time at which it ends.
        self._former: dict[tuple[str, AgentNode, bool], float] = {}

    @property
    def is_moving_shards(self) -> bool:
        return bool(self._former)

    def heard(self, address: str, view: View, answering: Collection[str]) -> None:
        if not view.members and address != self._lone and self._lone in answering:
            return
        self.view = newest_view(self.view, view)
        self._lone = None if self.view.members else address

    def arbiters(self) -> list[str]:
        """The servers that share discovered engines among the agents, in order."""
        if not self._discovers:
            return []
        return owners(servers_of(self.view), "", HOME_SHARD) or ([self._lone] if self._lone else [])

    def plan(self, nodes: Collection[AgentNode], answering: Collection[str], now: float) -> Plan:
        wanted = {(address, node, keys) for node in nodes for address, keys in self._of(node)}
        self._former |= dict.fromkeys(self._wanted - wanted, now + SHARD_MOVE_S)
        self._former = {
            target: until
            for target, until in self._former.items()
            if until > now and target not in wanted and target[1] in nodes
        }
        self._wanted = wanted
        plan: Plan = {address: {} for address in self.arbiters()}
        for address, node, with_keys in (*wanted, *self._former):
            served = plan.setdefault(address, {})
            served[node] = with_keys or served.get(node, False)
        if not any(address in answering for address, _, _ in wanted):
            # Any server can tell us the view.
            for address in (*self._seeds, *(server.address for server in self.view.members)):
                plan.setdefault(address, {})
        return plan

    def _of(self, node: AgentNode) -> Iterable[tuple[str, bool]]:
        if not self.view.members:
            return [(self._lone, True)] if self._lone else []
        servers, model = servers_of(self.view), node.spec.model
        shard = shard_of(node.name, shard_count(self.view, model))
        home = dict.fromkeys(owners(servers, model, HOME_SHARD), False)
        return (home | dict.fromkeys(owners(servers, model, shard), True)).items()
