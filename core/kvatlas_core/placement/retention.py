"""Tells an engine that evicts by priority how long each prompt is worth keeping.

A priority is a clock less a handicap, so the engine runs an LRU in which unlikely prompts start
out older. It is never ahead of the clock, so whatever is not used again is overtaken.
"""

from array import array
from bisect import bisect
from math import log
from typing import Final

_REMEMBERED: Final = 1 << 15  # arrivals
_MOST_USES: Final = 4
_SIZES: Final = (512, 2_048, 8_192)  # of a prompt's new part, in tokens
_MEMORY: Final = 2_048  # requests of one kind, at which its counts are halved
_LONGEST_TURNOVER_S: Final = 3_600.0


class Sighting:
    """How a prompt relates to those placed before it, which are known by their numbers."""

    def __init__(self, number: int, seen_tokens: int, earlier: int) -> None:
        self.number = number
        self.seen_tokens = seen_tokens  # its longest prefix that any of them had
        self.earlier = earlier  # the last that had it


class Retention:
    """Learns the share of prompts that come back, by their earlier uses and their size."""

    def __init__(self) -> None:
        kinds = (_MOST_USES + 1) * (len(_SIZES) + 1)
        self._placed, self._returned = [2.0] * kinds, [1.0] * kinds
        self._kinds = array("B", [0]) * _REMEMBERED
        self._tokens = array("I", [0]) * _REMEMBERED  # 0 once it has come back

    def handicap_s(
        self, tokens: int, sighting: Sighting, turnover_s: float, weight: float
    ) -> float:
        uses, earlier = 0, sighting.earlier % _REMEMBERED
        remembered = sighting.seen_tokens and sighting.number - sighting.earlier < _REMEMBERED
        if remembered and 0 < self._tokens[earlier] <= 2 * sighting.seen_tokens:
            self._tokens[earlier] = 0
            self._returned[self._kinds[earlier]] += 1
            uses = min(self._kinds[earlier] // (len(_SIZES) + 1) + 1, _MOST_USES)
        kind = uses * (len(_SIZES) + 1) + bisect(_SIZES, tokens - sighting.seen_tokens)
        self._kinds[sighting.number % _REMEMBERED] = kind
        self._tokens[sighting.number % _REMEMBERED] = tokens
        self._placed[kind] += 1
        if self._placed[kind] > _MEMORY:
            self._placed[kind] /= 2
            self._returned[kind] /= 2
        chance = min(max(self._returned[kind], 1.0) / self._placed[kind], 1.0)
        return -weight * min(turnover_s, _LONGEST_TURNOVER_S) * log(chance)
