"""Records how recent requests ended, and tests whether a node is an outlier in its pool."""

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
# How many different prompts must have failed before a node is ejected. More are needed if it is
# unclear whether the node was the cause.
_SURE_PROMPTS: Final = 5
_UNCLEAR_PROMPTS: Final = 10
_MIN_SERVED_ELSEWHERE: Final = 3  # other nodes must have served this many requests meanwhile
_MAX_P_VALUE: Final = 1e-7  # the chance that so many failures fall on one node by luck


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
    """An id that a request shares with its retries, as far as its keys can tell."""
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
        """Undo a request's success, because it failed after its first token."""
        own = self.of_node.get(node, deque())
        if served := [o for o in own if o.placed_at == placed_at and o.ending is Ending.SERVED]:
            own.remove(served[-1])

    def verdict(self, node: Node, open_since: Iterable[float]) -> str:
        """The reason to eject the node, for an operator to read, or an empty string.

        Callers' bad requests can gather on one node, since similar prompts are routed together. So
        a failure that was not blamed on the node counts only in an unbroken streak of failures, and
        only if few requests that were placed since are still open. `open_since` has the placement
        times of the open requests, newest first.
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
        # If only one router fails where others succeed, the fault is in its path to the node.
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
        """The recent outcomes of the nodes that this node is compared with.

        Other failing nodes are left out, so that they do not excuse one another, unless most nodes
        are failing.
        """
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
