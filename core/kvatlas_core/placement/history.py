"""What a pool remembers of earlier requests."""

from collections import OrderedDict
from typing import Final, NamedTuple

from kvatlas_core.fleet.node import Node
from kvatlas_core.fleet.request import Request
from kvatlas_core.keys import KEY_BYTES, key_at
from kvatlas_core.placement.prefixes import Prefixes

# The limit of each table of last turns. That is about 4 MB, since only hashes are kept as keys.
MAX_TURNS: Final = 16_384
# A chat template may rewrite this many grains at a prompt's end in the next turn.
REWRITTEN_GRAINS: Final = 2


class LastTurn(NamedTuple):
    node_id: str
    tokens: int


class History:
    """Remembers which node served each conversation's last turn.

    Forgetting a conversation is harmless: it is then routed by its cached prefix, like any request.
    """

    def __init__(self, grain: int) -> None:
        self.prefixes = Prefixes(grain)
        self._by_session: OrderedDict[int, LastTurn] = OrderedDict()
        # Prompts that were placed on incomplete nodes, where the index may never show them. Each is
        # filed under one of its last keys.
        self._by_key: OrderedDict[int, LastTurn] = OrderedDict()
        self._keyed_at = 0

    def last_turn(self, request: Request, cached_grains: int) -> LastTurn | None:
        if request.session and (turn := self._by_session.get(hash(request.session))):
            return turn
        if self._by_key:
            for key in memoryview(request.keys).cast("Q")[cached_grains:][::-1]:
                if turn := self._by_key.get(key):
                    return turn
        return None

    def record(self, request: Request, node: Node) -> None:
        if request.session:
            _remember(self._by_session, hash(request.session), LastTurn(node.id, request.tokens))
        if node.health.incomplete and request.keys and not node.info.engine.no_events:
            position = max(len(request.keys) // KEY_BYTES - REWRITTEN_GRAINS, 0)
            turn = LastTurn(node.id, request.tokens)
            _remember(self._by_key, key_at(request.keys, position), turn)
            self._keyed_at = self.prefixes.arrivals
        elif self._by_key and self.prefixes.arrivals - self._keyed_at > MAX_TURNS:
            self._by_key.clear()  # so that a pool that has healed stops paying for the search


def _remember(turns: OrderedDict[int, LastTurn], name: int, turn: LastTurn) -> None:
    turns[name] = turn
    turns.move_to_end(name)
    if len(turns) > MAX_TURNS:
        turns.popitem(last=False)
