"""What the engines that publish no events probably hold, going by the pool's own bookings.

A guess steers placements as a match does. It never enters the index, and is not reported as cached.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import Final

from kvatlas_core.fleet.fleet import Fleet
from kvatlas_core.fleet.node import Node
from kvatlas_core.fleet.request import Request
from kvatlas_core.index import Match

_STRIDE: Final = 4  # only one key in this many is kept, to save memory
_MAX_KEYS: Final = 100_000  # for each node; about 12 MB


class Guesses:
    """Models each such engine as an LRU cache that has seen only this pool's requests."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._keys: dict[tuple[Node, int, str], OrderedDict[int, None]] = {}

    def record(self, request: Request, node: Node) -> None:
        if not node.info.engine.no_events or (cached := self._caches().get(node)) is None:
            return
        # Keys are touched last to first, so that a prefix is evicted from its end.
        for key in _kept(request)[::-1]:
            cached[key] = None
            cached.move_to_end(key)
        room = min(node.load.size_tokens // (self._fleet.grain * _STRIDE), _MAX_KEYS)
        while len(cached) > room:
            cached.popitem(last=False)

    def extend(self, match: Match, request: Request) -> None:
        for node, cached in self._caches().items():
            if known := _known(_kept(request), cached):
                match.guess(node.slot, known * _STRIDE)

    def _caches(self) -> dict[Node, OrderedDict[int, None]]:
        return self._fleet.derived(self, self._still_valid)

    def _still_valid(self) -> dict[Node, OrderedDict[int, None]]:
        """The guessed caches.

        A node's is reset when it is cleared, distrusted or changes version.
        """
        nodes = self._fleet.nodes.values()
        names = [
            (node, node.slot, node.info.version)
            for node in nodes
            if node.info.engine.no_events and node.health.trusted
        ]
        self._keys = {name: self._keys.get(name, OrderedDict()) for name in names}
        return {node: cached for (node, _, _), cached in self._keys.items()}


def _kept(request: Request) -> Sequence[int]:
    return memoryview(request.keys).cast("Q")[_STRIDE - 1 :: _STRIDE]


def _known(keys: Sequence[int], cached: OrderedDict[int, None]) -> int:
    return bisect_left(keys, True, key=lambda key: key not in cached)
