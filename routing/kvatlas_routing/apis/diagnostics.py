"""What the hosted APIs' cache diagnostics share: an earlier turn, and how this one differs."""

import os
from enum import Enum, auto
from typing import NamedTuple

from kvatlas_core.fleet.miss import NOTABLE_TOKENS, Comparison
from kvatlas_core.keys import stable_hash

TURN_DIGITS = 20
_MODEL_DIGITS = 4


class AskedDiagnostics(NamedTuple):
    # The id of the turn to compare with, out of its response's id. None on a first turn.
    compared_turn: str | None


class Finding(Enum):
    SAME = auto()
    NOT_FOUND = auto()
    UNAVAILABLE = auto()  # no server answered, or the prompt differs outside its parts
    MODEL = auto()
    SYSTEM = auto()
    TOOLS = auto()
    MESSAGES = auto()


class Diagnostics(NamedTuple):
    finding: Finding
    missed_tokens: int = 0
    reusable_tokens: int = 0
    cached_tokens: int = 0


def new_turn_id(pool: str, lora: str | None) -> str:
    """It starts with a mark of the model, since each pool knows only its own turns."""
    mark = f"{stable_hash(pool, lora or ''):016x}"[:_MODEL_DIGITS]
    return mark + os.urandom((TURN_DIGITS - _MODEL_DIGITS) // 2).hex()


def diagnose(
    turn: str, compared_turn: str, comparison: Comparison | None, tokens: int, cached_tokens: int
) -> Diagnostics:
    """`compared_turn` is empty if the caller named an id that is none of ours."""
    if not compared_turn:
        return Diagnostics(Finding.NOT_FOUND)
    if turn[:_MODEL_DIGITS] != compared_turn[:_MODEL_DIGITS]:
        return Diagnostics(Finding.MODEL, max(tokens - cached_tokens, 0))
    if not comparison:
        return Diagnostics(Finding.UNAVAILABLE)
    changed_at, missed, reusable = comparison
    if not reusable:
        return Diagnostics(Finding.NOT_FOUND)
    if changed_at:
        finding = Finding[changed_at.partition("[")[0].upper()]
    else:
        finding = Finding.UNAVAILABLE if is_notable(missed, reusable) else Finding.SAME
    return Diagnostics(finding, missed, reusable, cached_tokens)


def is_notable(missed_tokens: int, reusable_tokens: int) -> bool:
    """Whether more was missed than whole blocks and a sampled prefix explain."""
    return missed_tokens > NOTABLE_TOKENS + reusable_tokens // 8
