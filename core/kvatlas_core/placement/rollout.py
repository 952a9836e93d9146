"""Divides conversations among the serving versions, by the shares that an operator has set.

Each conversation draws a ticket that all its turns repeat. So it stays on one version, and when a
version's share grows, the conversations that it already has stay with it.
"""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from math import fsum
from typing import Final

from kvatlas_core.fleet.request import DIGEST_BYTES, Request
from kvatlas_core.keys import stable_hash

_TICKETS: Final = 1_000_000
_REMEMBERED_PROMPTS: Final = 65_536


class Rollout:
    def __init__(self) -> None:
        self._bounds: list[tuple[float, str]] = []  # each version has the tickets below its bound
        self._tickets: OrderedDict[int, int] = OrderedDict()  # by a prompt's last key

    def set_shares(self, serving: Collection[str], shares: Mapping[str, float]) -> None:
        """The serving versions without a share divide the rest evenly."""
        self._bounds = []
        if not shares:
            self._tickets.clear()
            return
        others = sorted(version for version in serving if version not in shares)
        rest = max(1 - fsum(shares.values()), 0.0) / max(len(others), 1)
        bound = 0.0
        for version in sorted([*shares, *others]):
            bound += shares.get(version, rest) * _TICKETS
            self._bounds.append((bound, version))

    def assign(self, request: Request) -> None:
        """Set the request's preferred version, once."""
        if self._bounds and not (request.version or request.preferred_version):
            ticket = self._ticket(request) % _TICKETS
            chosen = [version for bound, version in self._bounds if ticket < bound]
            request.preferred_version = chosen[0] if chosen else self._bounds[-1][1]

    def _ticket(self, request: Request) -> int:
        if request.session:
            return stable_hash(request.session)
        if request.parts and request.parts.messages:
            return stable_hash(request.parts.messages[:DIGEST_BYTES].hex())
        keys: list[int] = memoryview(request.keys).cast("Q").tolist()
        if not keys:
            return stable_hash(request.booking_id)
        # Bare tokens continue a conversation if they begin with all of an earlier prompt. Only one
        # may, or a prompt that is just a common template would hand its ticket to everyone.
        ticket = keys[-1]
        for key in reversed(keys):
            if key in self._tickets:
                ticket = self._tickets.pop(key)
                break
        self._tickets[keys[-1]] = ticket
        self._tickets.move_to_end(keys[-1])
        if len(self._tickets) > _REMEMBERED_PROMPTS:
            self._tickets.popitem(last=False)
        return ticket
