"""Tokenizes a text piece by piece, and remembers the pieces: a chat's earlier turns recur."""

import re
import sys
import threading
from array import array
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from kvatlas_core.arc import Arc
from kvatlas_routing.lanes import checkpoint

_ENTRY_BYTES = 400  # about what the objects around a piece's text and ids take
CHARACTERS_PER_S = 4_000_000  # about what a tokenizer gets through
_LONGEST_PIECE = 4_000_000  # that a lane has time for, so a longer one is not worth looking up
_DEPEND_ON_CONTEXT = ("lstrip", "single_word", "normalized")


def safe_cuts(added_tokens: list[dict[str, Any]], is_used: Callable[[str], bool]) -> list[str]:
    """The added tokens before which a text can be cut without changing any id.

    A tokenizer splits a text at its added tokens first, and treats each stretch between them
    alone. That holds for a token that matches whatever precedes it, and that no other can overlap.
    """
    texts = [token["content"] for token in added_tokens]

    def can_overlap(cut: str) -> bool:
        starts = tuple(cut[:length] for length in range(1, len(cut)))
        return any((cut in text and cut != text) or text[1:].endswith(starts) for text in texts)

    return [
        token["content"]
        for token in added_tokens
        if is_used(token["content"])
        and not any(map(token.get, _DEPEND_ON_CONTEXT))
        and not token["content"][:1].isspace()
        and not can_overlap(token["content"])
    ]


class Pieces:
    """Threads may share it."""

    def __init__(
        self, encode: Callable[[str], list[int]], cuts: Iterable[str], capacity_bytes: int
    ) -> None:
        self._encode = encode
        self._cut = re.compile("|".join(map(re.escape, cuts)) or "(?!)")
        self._known: Arc[tuple[Hashable, str], array[int]] = Arc(capacity_bytes, max_ghosts=0)
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._known.weight

    def encode(self, text: str, owner: Hashable) -> "array[int]":
        """An owner finds only its own pieces, so its speed tells nothing of another's text."""
        checkpoint()
        # A piece begins with its token. Some tokenizers treat the very start of a text specially.
        starts = [0, *(match.start() for match in self._cut.finditer(text, 1))]
        tokens = array("I")
        for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
            checkpoint((end - start) / CHARACTERS_PER_S if end - start > _LONGEST_PIECE else 0)
            tokens += self._piece(text[start:end], owner)
        return tokens

    def _piece(self, text: str, owner: Hashable) -> "array[int]":
        with self._lock:
            tokens = self._known.get((owner, text))
        checkpoint(len(text) / CHARACTERS_PER_S if tokens is None else 0)
        if tokens is None:
            tokens = array("I", self._encode(text))
            size = sys.getsizeof(text) + sys.getsizeof(tokens) + _ENTRY_BYTES
            with self._lock:
                self._known.put((owner, text), tokens, size)
        return tokens
