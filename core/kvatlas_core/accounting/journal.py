"""What has happened to a pool: its warnings, and its nodes' changes of state."""

from collections import defaultdict, deque
from dataclasses import dataclass

from kvatlas_core.accounting.timeline import KEPT_S
from kvatlas_core.accounting.warnings import Kind, PoolWarning
from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import State

_MAX_EVENTS = 500  # of each of the two sorts
_MOST_NAMED = 4_096
# Another node under one of these is another event.
_ABOUT_A_NODE = (Kind.SLOW_NODE, Kind.COLD_NODE, Kind.EJECTED_NODE)

_Standing = tuple[State, str, str]  # with the reason for it, and the node's version


@dataclass(slots=True)
class PoolEvent:
    kind: str  # a warning's, or else "state"
    message: str
    nodes: tuple[str, ...]
    began_at: float
    ended_at: float | None  # None while a warning lasts
    outage: bool = False


class Journal:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._standings: dict[str, _Standing] = {}
        self._changes: deque[PoolEvent] = deque(maxlen=_MAX_EVENTS)
        self._lasting: dict[tuple[Kind, tuple[str, ...]], PoolEvent] = {}
        self._ended: deque[PoolEvent] = deque(maxlen=_MAX_EVENTS)

    def events(self, now: float) -> list[PoolEvent]:
        """The newest first."""
        events = [*self._lasting.values(), *self._ended, *self._changes]
        recent = [each for each in events if each.ended_at is None or now - each.ended_at < KEPT_S]
        return sorted(recent, key=lambda each: -each.began_at)

    def follow_nodes(self, now: float) -> None:
        """Nodes that change alike between two calls share one event."""
        standings = self._fleet.derived("standings", self._read_standings)
        if standings is self._standings:
            return
        changed = defaultdict(list)
        for node_id in sorted(standings.keys() | self._standings.keys()):
            if change := _change(self._standings.get(node_id), standings.get(node_id)):
                changed[change].append(node_id)
        self._standings = standings
        for change, nodes in changed.items():
            subject = f"Node {nodes[0]}" if len(nodes) == 1 else f"{len(nodes):,} nodes"
            named = tuple(nodes[:_MOST_NAMED])
            self._changes.append(PoolEvent("state", f"{subject} {change}.", named, now, now))

    def follow_warnings(self, warnings: list[PoolWarning], now: float) -> None:
        lasting = {}
        for kind, message, nodes, _, outage, _ in warnings:
            key = kind, nodes if kind in _ABOUT_A_NODE else ()
            event = self._lasting.pop(key, None) or PoolEvent(kind, message, nodes, now, None)
            event.nodes = tuple(sorted({*event.nodes, *nodes}))[:_MOST_NAMED]
            event.outage |= outage
            lasting[key] = event
        for event in self._lasting.values():
            event.ended_at = now
            self._ended.append(event)
        self._lasting = lasting

    def _read_standings(self) -> dict[str, _Standing]:
        nodes = self._fleet.nodes.values()
        return {node.id: (*node.health.describe(), node.info.version) for node in nodes}


def _change(before: _Standing | None, after: _Standing | None) -> str:
    if not after:
        return "left the pool"
    state, reason, version = after
    if not before:
        return "joined the pool"
    changes = [f"moved to version {version!r}"] if version != before[2] else []
    if state is not before[0]:
        changes.append(f"became {state.name.lower()}" + (reason and f": {reason}"))
    return " and ".join(changes)
