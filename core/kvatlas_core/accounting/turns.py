"""Finds a conversation's last turn, and the first part in which a new prompt differs from it.

It keeps only keyed digests of the parts, and each tenant's turns apart. A turn is filed under
several names, since any one part of the next prompt may be the one that changed.
"""

from collections import OrderedDict
from typing import Final, NamedTuple

from kvatlas_core.fleet.request import DIGEST_BYTES, PromptParts, Request

_NAMES: Final = 65_536  # about 15,000 turns
_NEW_MESSAGES: Final = 8  # the last turn's end is looked for among this many of the last messages


class EarlierTurn(NamedTuple):
    parts: PromptParts | None
    tokens: int


class Turns:
    def __init__(self) -> None:
        self._by_name: OrderedDict[int, EarlierTurn] = OrderedDict()

    def record(self, request: Request) -> None:
        parts, tenant = request.parts, request.tenant
        names: list[str | bytes | int] = [request.session, request.turn]
        if parts:
            names += [_opening(parts.messages), _ending(parts.messages), request.sketch]
        turn = EarlierTurn(parts, request.tokens)
        for name in names:
            if name:
                self._by_name[key := hash((tenant, name))] = turn
                self._by_name.move_to_end(key)
        while len(self._by_name) > _NAMES:
            self._by_name.popitem(last=False)

    def named(self, tenant: str, name: str | bytes | int) -> EarlierTurn | None:
        return self._by_name.get(hash((tenant, name))) if name else None

    def before(self, request: Request) -> EarlierTurn | None:
        """The turn that this request follows: by its messages, its session or its similar text."""
        parts, tenant = request.parts, request.tenant
        if not parts:
            return self.named(tenant, request.session)
        messages = parts.messages
        ends = range(
            len(messages), max(len(messages) - _NEW_MESSAGES * DIGEST_BYTES, 0), -DIGEST_BYTES
        )
        for end in ends:
            turn = self.named(tenant, _ending(messages[:end]))
            if turn and turn.parts and _is_same_conversation(turn.parts.messages, messages):
                return turn
        turn = self.named(tenant, _opening(messages))
        if turn and turn.parts and _is_same_conversation(turn.parts.messages, messages):
            return turn
        if turn := self.named(tenant, request.session):
            return turn
        # Requests of one application, with other questions, differ rightly in their messages.
        turn = self.named(tenant, request.sketch)
        is_changed = turn and turn.parts and turn.parts[:2] != parts[:2]
        return turn if is_changed else None


def first_difference(earlier: PromptParts, parts: PromptParts) -> str:
    """Empty if `parts` only adds messages."""
    if parts.system != earlier.system:
        return "system"
    if parts.tools != earlier.tools:
        return f"tools[{_common(earlier.tools, parts.tools)}]"
    if parts.messages and not parts.messages.startswith(earlier.messages):
        return f"messages[{parts.first_message + _common(earlier.messages, parts.messages)}]"
    return ""


def only_asks_anew(earlier: PromptParts, parts: PromptParts) -> bool:
    """Whether its last message is all that differs, as with questions behind the same examples."""
    before = parts.messages[:-DIGEST_BYTES]
    return parts[:2] == earlier[:2] and earlier.messages.startswith(before)


def _is_same_conversation(earlier: bytes, messages: bytes) -> bool:
    if messages.startswith(earlier):
        return True
    theirs = set(memoryview(earlier).cast("I"))
    return 2 * len(theirs.intersection(memoryview(messages).cast("I"))) >= len(theirs)


def _opening(messages: bytes) -> bytes:
    return messages and b"<" + messages[:DIGEST_BYTES]


def _ending(messages: bytes) -> bytes:
    return messages[-2 * DIGEST_BYTES :]


def _common(earlier: bytes, digests: bytes) -> int:
    """How many leading digests are equal."""
    pairs = zip(memoryview(earlier).cast("I"), memoryview(digests).cast("I"), strict=False)
    shorter = min(len(earlier), len(digests)) // DIGEST_BYTES
    return next((position for position, (a, b) in enumerate(pairs) if a != b), shorter)
