"""What became of recent requests, and whether one node's went much worse than the pool's."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from itertools import islice, takewhile
from math import comb
from typing import Final

from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.node import Node
from kvatlas_core.fleet.request import Request
from kvatlas_core.keys import KEY_BYTES

_KEPT_OF_POOL: Final = 256
_KEPT_OF_NODE: Final = 32
_SURE_PROMPTS: Final = 5  # different ones must have failed, where the node is known to be the cause
_UNCLEAR_PROMPTS: Final = 10
_MIN_SERVED_ELSEWHERE: Final = 3  # requests that other nodes served meanwhile
_MAX_P_VALUE: Final = 1e-7  # that so many failures would fall on one node by luck


class Ending(Enum):
    SERVED = auto()  # it got its first token, or ended well
    BLAMED = auto()  # its router said that the node was at fault
    HUNG = auto()  # it waited far longer than others do, while its node answered nothing
    UNCLEAR = auto()  # it failed, perhaps by its caller's mistake


class RequestOutcome:
    def __init__(self, ending: Ending, node: Node, booking: Booking, at: float) -> None:
        self.ending, self.node, self.at = ending, node, at
        self.router, self.placed_at = booking.request.router, booking.placed_at
        self.prompt = 0 if ending is Ending.SERVED else prompt_id(booking.origin or booking.request)


def prompt_id(request: Request) -> int:
    """The same for a request and its retries, as far as keys can tell."""
    return hash((request.keys[-KEY_BYTES:], request.tokens) if request.keys else request.booking_id)


class Outcomes:
    def __init__(self) -> None:
        self.of_node: dict[Node, deque[RequestOutcome]] = {}
        self._of_pool: deque[RequestOutcome] = deque(maxlen=_KEPT_OF_POOL)

    def add(self, outcome: RequestOutcome) -> None:
        own = self.of_node.get(outcome.node)
        if own is None:
            own = self.of_node[outcome.node] = deque(maxlen=_KEPT_OF_NODE)
        own.append(outcome)
        self._of_pool.append(outcome)

    def take_back(self, node: Node, placed_at: float) -> None:
        """A request that had begun well has broken off."""
        own = self.of_node.get(node, deque())
        if served := [o for o in own if o.placed_at == placed_at and o.ending is Ending.SERVED]:
            own.remove(served[-1])

    def verdict(self, node: Node, open_since: Iterable[float]) -> str:
        """How the node fails, in an operator's words, or nothing if that is not proven.

        Callers' mistakes can gather on one node, as their prompts do. So a failure that was not
        blamed on the node counts only in a streak that no served request breaks, and only
        if few of the requests since then may yet be served. `open_since` has their times of
        placement, newest first.
        """
        streak = self._streak(node)
        sure = [outcome for outcome in streak if outcome.ending is not Ending.UNCLEAR]
        enough = _prompts(sure) >= _SURE_PROMPTS
        if not enough and _prompts(streak) >= _UNCLEAR_PROMPTS:
            undecided = list(takewhile(lambda at: at >= streak[-1].placed_at, open_since))
            enough = 4 * len(undecided) <= len(streak)
        if enough and self._is_outlier(node, streak, streak, ignored=()):
            hung = sum(outcome.ending is Ending.HUNG for outcome in streak)
            return (
                f"its last {len(streak)} requests {'hung' if 2 * hung > len(streak) else 'failed'}"
            )
        unsure = (Ending.HUNG, Ending.UNCLEAR)
        clear = [outcome for outcome in self.of_node.get(node, ()) if outcome.ending not in unsure]
        blamed = [outcome for outcome in clear if outcome.ending is Ending.BLAMED]
        if _prompts(blamed) >= _SURE_PROMPTS:
            since = clear[clear.index(blamed[0]) :]
            if self._is_outlier(node, blamed, since, ignored=unsure):
                return f"it failed {len(blamed)} of its last {len(since)} requests"
        return ""

    def _streak(self, node: Node) -> list[RequestOutcome]:
        newest_first = reversed(self.of_node.get(node, ()))
        return list(takewhile(lambda outcome: outcome.ending is not Ending.SERVED, newest_first))

    def _is_outlier(
        self,
        node: Node,
        failed: list[RequestOutcome],
        among: list[RequestOutcome],
        ignored: Collection[Ending],
    ) -> bool:
        began = min(outcome.placed_at for outcome in failed)
        # If one router fails where others are served, the fault is on that router's way there.
        complaining = {outcome.router for outcome in failed}
        latest = islice(reversed(self.of_node[node]), _KEPT_OF_NODE // 2)
        content = {o.router for o in latest if o.ending is Ending.SERVED} - complaining
        if len(complaining) == 1 and content:
            return False
        others = [outcome for outcome in self._of_peers(node) if outcome.ending not in ignored]
        meanwhile = [outcome for outcome in others if outcome.at >= began]
        return (
            len(meanwhile) - _failures(meanwhile) >= _MIN_SERVED_ELSEWHERE
            and len(failed) / len(among) >= 2 * _failures(meanwhile) / len(meanwhile) + 0.2
            and _p_value(len(failed), len(among), _failures(others), len(others)) < _MAX_P_VALUE
        )

    def _of_peers(self, node: Node) -> list[RequestOutcome]:
        """Nodes that fail together must not excuse one another, unless they are most nodes."""
        seen = {outcome.node for outcome in self._of_pool} | {node}
        suspects = {other for other in seen if len(self._streak(other)) >= _SURE_PROMPTS} | {node}
        left_out = suspects if 2 * len(suspects) <= len(seen) else {node}
        return [outcome for outcome in self._of_pool if outcome.node not in left_out]


def _prompts(outcomes: Sequence[RequestOutcome]) -> int:
    return len({outcome.prompt for outcome in outcomes})


def _failures(outcomes: Sequence[RequestOutcome]) -> int:
    return sum(outcome.ending is not Ending.SERVED for outcome in outcomes)


def _p_value(failed: int, of: int, others_failed: int, others: int) -> float:
    """Fisher's exact test: the chance of at least this many failures, if all nodes were alike."""
    bad, total = failed + others_failed, of + others
    ways = sum(comb(bad, k) * comb(total - bad, of - k) for k in range(failed, of + 1))
    return ways / comb(total, of)
