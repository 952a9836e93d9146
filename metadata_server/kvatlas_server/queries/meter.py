"""Counts and times the queries that this server answers."""

from bisect import bisect_left
from collections import Counter
from typing import Final

BOUNDS_S: Final = (0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0)


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)  # up to each bound, and beyond the last
        self.sum_s = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.sum_s += seconds


class QueryMeter:
    def __init__(self) -> None:
        self.durations = {kind: Durations() for kind in ("place", "overlap", "match", "renewals")}
        self.failures: Counter[int] = Counter()  # by gRPC status code
        self.skipped = 0  # because their deadline had passed
