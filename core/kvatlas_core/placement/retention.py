"""Tells an engine that evicts by priority how long each prompt is worth keeping.

A prompt's priority is the current time minus a handicap. The engine thus acts as an LRU cache in
which prompts that are unlikely to recur start out older. No priority is ahead of the clock, so a
prompt that is not used again is eventually evicted.
"""

from array import array
from bisect import bisect
from math import log
from typing import Final

_REMEMBERED: Final = 1 << 15  # how many recent requests are remembered
_MOST_USES: Final = 4
_SIZES: Final = (512, 2_048, 8_192)  # the bounds of the size classes of a prompt's new tokens
# A class's counts are halved when it reaches this many requests, so that old traffic fades.
_MEMORY: Final = 2_048
_LONGEST_TURNOVER_S: Final = 3_600.0


class Sighting:
    """How a prompt overlaps earlier prompts. Prompts are numbered in order of arrival."""

    def __init__(self, number: int, seen_tokens: int, earlier: int) -> None:
        self.number = number
        self.seen_tokens = seen_tokens  # its longest prefix that an earlier prompt had
        self.earlier = earlier  # the number of the last prompt that had that prefix


class Retention:
    """Learns how likely a prompt is to recur, from its number of earlier uses and its size."""

    def __init__(self) -> None:
        kinds = (_MOST_USES + 1) * (len(_SIZES) + 1)
        self._placed, self._returned = [2.0] * kinds, [1.0] * kinds
        self._kinds = array("B", [0]) * _REMEMBERED
        # Each remembered prompt's length. It is set to 0 once the prompt has recurred.
        self._tokens = array("I", [0]) * _REMEMBERED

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
