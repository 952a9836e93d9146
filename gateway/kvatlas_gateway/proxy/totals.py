"""The sum of all workers' metrics."""

import asyncio
import contextlib
from collections.abc import Iterable
from copy import copy

from prometheus_client.core import Metric
from prometheus_client.samples import Sample

from kvatlas_gateway.proxy.lines import Line
from kvatlas_gateway.routing.metrics import page_of

Figures = list[Metric]

_PATIENCE_S = 2.0  # after which a worker counts with what it said last
_MOMENTS = ("_created", "_start_time_seconds")


class Totals:
    """Only the parent has one, so no count falls, whichever worker is scraped or has ended."""

    def __init__(self) -> None:
        self._living: dict[Line[Figures], Figures] = {}
        self._ended: Figures = []

    def add(self, worker: Line[Figures], figures: Figures) -> None:
        self._living[worker] = figures

    def retire(self, worker: Line[Figures]) -> None:
        """Its counts stay. Its gauges, such as the requests in flight, go."""
        last = self._living.pop(worker, [])
        lasting = [f for f in last if f.type != "gauge" or f.name.endswith(_MOMENTS)]
        self._ended = _sum([self._ended, lasting])

    async def refresh(self, worker: Line[Figures]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                if (figures := await worker.ask()) and worker in self._living:
                    self._living[worker] = figures

    async def page(self) -> bytes:
        await asyncio.gather(*map(self.refresh, self._living))
        return page_of(_sum([*self._living.values(), self._ended]))


def _sum(workers: Iterable[Figures]) -> Figures:
    families: dict[str, Metric] = {}
    samples: dict[str, dict[object, Sample]] = {}
    for figures in workers:
        for family in figures:
            families.setdefault(family.name, copy(family))
            known = samples.setdefault(family.name, {})
            for sample in family.samples:
                key = sample.name, *sample.labels.items()
                values = sample.value, *([known[key].value] if key in known else [])
                value = min(values) if sample.name.endswith(_MOMENTS) else sum(values)
                if sample.name.endswith("_bad_line"):  # every worker reads the same file
                    value = max(values, key=abs)
                known[key] = sample._replace(value=value)
    for name, family in families.items():
        family.samples = list(samples[name].values())
    return list(families.values())
