"""Passes over a node for a moment after it has refused a request because its queue is full."""

from dataclasses import dataclass
from math import inf
from typing import Final

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Node

_FIRST_PAUSE_S: Final = 0.25  # it doubles while the node goes on refusing
_LONGEST_PAUSE_S: Final = 4.0
# A node that has no work is believed to be busy only this many times in a row.
_BELIEVED_PAUSES: Final = 6


@dataclass(slots=True)
class _Pause:
    length_s: float = 0.0
    ends_at: float = -inf
    while_idle: int = 0  # how many pauses in a row began while the node had no work


class Backoff:
    def __init__(self, fleet: Fleet) -> None:
        self.next_end = inf  # when to call `end_pauses`
        self._fleet = fleet
        self._pauses: dict[Node, _Pause] = {}

    def refused(self, node: Node, placed_at: float, idle: bool, now: float) -> bool:
        """Pause a node that rejected a request as busy. Returns whether that is still credible."""
        pause = self._pauses.setdefault(node, _Pause())
        if placed_at >= pause.ends_at:  # A burst of refusals counts once.
            pause.length_s = min(2 * pause.length_s or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
            pause.ends_at = now + pause.length_s
            pause.while_idle = pause.while_idle + 1 if idle else 0
            self.next_end = min(self.next_end, pause.ends_at)
            self._fleet.set_busy(self._fleet.busy | {node})
        return pause.while_idle <= _BELIEVED_PAUSES

    def answered(self, node: Node) -> None:
        """Reset the node's backoff, since it has served a request."""
        if pause := self._pauses.get(node):
            pause.length_s, pause.while_idle = 0.0, 0

    def end_pauses(self, now: float) -> None:
        ends = {node: pause.ends_at for node, pause in self._pauses.items() if pause.ends_at > now}
        self.next_end = min(ends.values(), default=inf)
        self._fleet.set_busy(frozenset(ends))

    def forget(self, node: Node) -> None:
        if self._pauses.pop(node, None):
            self._fleet.set_busy(self._fleet.busy - {node})
