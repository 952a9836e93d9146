"""Tells an engine that evicts by priority how long each prompt is worth keeping.

A prompt's priority is the current time minus a handicap. The engine thus acts as an LRU cache in
which prompts that are unlikely to recur start out older. No priority is ahead of the clock, so a
prompt that is not used again is eventually evicted.

What it learns fades as the caches turn over, so it follows a change of traffic. It also compares
its hits with those that plain LRU would have had, and gives no handicaps while it is behind.
"""

from array import array
from bisect import bisect
from math import log
from typing import Final

_REMEMBERED: Final = 1 << 15  # how many recent requests are remembered
_MOST_USES: Final = 4
_SIZES: Final = (512, 2_048, 8_192)  # the bounds of the size classes of a prompt's new tokens
# At each turnover of the caches, a class's counts are halved, but not below this many requests.
_LEAST_REQUESTS: Final = 32
# LRU surely keeps a prompt whose reuse distance is within this share of the caches. The rest of
# them goes to copies on several nodes and to replies.
_SURELY_KEPT: Final = 0.8
# Retention pauses once it is behind LRU by this share of the recent prompt tokens. The pause lasts
# this many turnovers, and doubles each time until retention is ahead again.
_BEHIND: Final = 0.01
_SHORTEST_PAUSE: Final = 4
_LONGEST_PAUSE: Final = 32
# After a pause, handicaps start at this share of their size. It doubles with each turnover ahead.
_TRIAL_STRENGTH: Final = 0.125
_LONGEST_TURNOVER_S: Final = 3_600.0


class Sighting:
    """How a prompt overlaps earlier prompts. Prompts are numbered in order of arrival."""

    def __init__(self, number: int, seen_tokens: int, earlier: int, distance: int) -> None:
        self.number = number
        self.seen_tokens = seen_tokens  # its longest prefix that an earlier prompt had
        self.earlier = earlier  # the number of the last prompt that had that prefix
        self.distance = distance  # the distinct tokens since then, if they were counted


class Retention:
    """Learns how likely a prompt is to recur, from its number of earlier uses and its size."""

    def __init__(self) -> None:
        kinds = (_MOST_USES + 1) * (len(_SIZES) + 1)
        self._placed, self._returned = [2.0] * kinds, [1.0] * kinds
        self._kinds = array("B", [0]) * _REMEMBERED
        # Each remembered prompt's length. It is set to 0 once the prompt has recurred.
        self._tokens = array("I", [0]) * _REMEMBERED
        self._stored_tokens = 0  # in this turnover
        self._prompt_tokens = self._lead_tokens = 0.0  # recently, and the hits beyond LRU's
        self._paused_turnovers, self._next_pause = 0, _SHORTEST_PAUSE
        self._strength = 1.0

    def observe(self, tokens: int, cached: int, sighting: Sighting, capacity_tokens: int) -> None:
        """Call it for each placement, with the longest prefix that any node had `cached`."""
        self._prompt_tokens += tokens
        if sighting.distance <= _SURELY_KEPT * capacity_tokens:
            self._lead_tokens -= max(sighting.seen_tokens - cached, 0)
        elif sighting.distance > capacity_tokens and 2 * cached > sighting.seen_tokens:
            self._lead_tokens += cached
        self._stored_tokens += tokens - cached
        if self._stored_tokens >= capacity_tokens:
            self._stored_tokens = 0
            self._fade()
            self._judge()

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
        if self._paused_turnovers:
            return 0.0
        chance = min(max(self._returned[kind], 1.0) / self._placed[kind], 1.0)
        return -weight * self._strength * min(turnover_s, _LONGEST_TURNOVER_S) * log(chance)

    def _fade(self) -> None:
        for kind, placed in enumerate(self._placed):
            kept = min(max(_LEAST_REQUESTS / placed, 0.5), 1.0)
            self._placed[kind] *= kept
            self._returned[kind] *= kept

    def _judge(self) -> None:
        lead = self._lead_tokens / max(self._prompt_tokens, 1.0)
        kept = 0.5
        if self._paused_turnovers:
            self._paused_turnovers, kept = self._paused_turnovers - 1, 0.0
        elif lead < -_BEHIND:
            self._paused_turnovers, self._strength = self._next_pause, _TRIAL_STRENGTH
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        elif lead > _BEHIND:
            self._next_pause, self._strength = _SHORTEST_PAUSE, min(2 * self._strength, 1.0)
        self._lead_tokens *= kept
        self._prompt_tokens *= kept
