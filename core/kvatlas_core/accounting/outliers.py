"""Names the nodes that are far slower or colder than the rest of their pool.

A node is judged by its latest requests, so a busy one is named and cleared within seconds, and a
quiet one is not named for a few unlucky prompts.
"""

from collections.abc import Collection, Iterator, Mapping
from math import exp, log, sqrt
from statistics import median_high, median_low

from kvatlas_core.accounting.timeline import INTERVAL_S, Interval
from kvatlas_core.accounting.warnings import Kind, PoolWarning

_HALF_LIFE_S = 180.0
_HALF_LIFE_REQUESTS = 16
_SLOW = 3.0  # times the pool's time to a first token
_SLOW_BY_MS = 200.0
# The logarithm of that ratio, times the root of the number of requests, must reach this.
_SURELY_SLOW = 4.0
_LEAST_TIMED = 5
_COLD = 0.25  # of the pool's hit rate
_WARM_POOL = 0.4
_LEAST_REQUESTS = 16


class _RecentMean:
    def __init__(self) -> None:
        self.total = self.count = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, total: float, count: int) -> None:
        kept = 0.5 ** (INTERVAL_S / _HALF_LIFE_S + count / _HALF_LIFE_REQUESTS)
        self.total, self.count = self.total * kept + total, self.count * kept + count


class Outliers:
    def __init__(self) -> None:
        self._log_ms: dict[str, _RecentMean] = {}
        self._hit_rates: dict[str, _RecentMean] = {}

    def observe(self, ended: Mapping[str, Interval], present: Collection[str]) -> None:
        """Call it at the end of each interval."""
        idle = Interval()
        for node_id in self._log_ms.keys() | ended.keys():
            interval = ended.get(node_id, idle)
            log_ms = self._log_ms.setdefault(node_id, _RecentMean())
            hit_rate = self._hit_rates.setdefault(node_id, _RecentMean())
            log_ms.add(interval.log_engine_ms, len(interval.waits_ms))
            hit_rate.add(interval.hit_shares, interval.requests)
            if node_id not in present or log_ms.count + hit_rate.count < 0.5:
                del self._log_ms[node_id], self._hit_rates[node_id]

    def warnings(self) -> list[PoolWarning]:
        return [*self._slow(), *self._cold()]

    def _slow(self) -> Iterator[PoolWarning]:
        timed = {node: each for node, each in self._log_ms.items() if each.count >= _LEAST_TIMED}
        usual = median_low([each.mean for each in timed.values()] or [0.0])
        slow = {
            node: each.mean
            for node, each in timed.items()
            if each.mean - usual >= max(log(_SLOW), _SURELY_SLOW / sqrt(each.count))
            and exp(each.mean) - exp(usual) >= _SLOW_BY_MS
        }
        if slow:
            message = (
                f"{_subject(slow)} slow: a first token takes {exp(max(slow.values())):,.0f} ms "
                f"there, and {exp(usual):,.0f} ms on a typical node."
            )
            yield PoolWarning(Kind.SLOW_NODE, message, tuple(sorted(slow)))

    def _cold(self) -> Iterator[PoolWarning]:
        rates = {
            n: each.mean for n, each in self._hit_rates.items() if each.count >= _LEAST_REQUESTS
        }
        usual = median_high([*rates.values()] or [0.0])
        cold = {node: rate for node, rate in rates.items() if rate < _COLD * usual}
        if cold and usual >= _WARM_POOL:
            message = (
                f"{_subject(cold)} cold: {min(cold.values()):.0%} of a prompt is cached there, "
                f"and {usual:.0%} on a typical node."
            )
            yield PoolWarning(Kind.COLD_NODE, message, tuple(sorted(cold)))


def _subject(nodes: Collection[str]) -> str:
    return f"Node {min(nodes)} is" if len(nodes) == 1 else f"{len(nodes):,} nodes are"
