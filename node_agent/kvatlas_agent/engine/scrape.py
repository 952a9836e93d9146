"""Reads load and capacity from /metrics by regex, since a full parse costs 23 ms a scrape."""

import math
import re
from collections.abc import Iterator
from functools import cache, lru_cache

from kvatlas_engines import EngineAdapter
from kvatlas_engines.discovery import Gauge, Total
from kvatlas_proto.v1.types_pb2 import Load

_STARTED = b"process_start_time_seconds"
_LABEL = re.compile(rb'[{,](\w+)="(\d{1,12})"')


def read_metrics(text: bytes, adapter: EngineAdapter) -> tuple[dict[int, Load], str | None]:
    """The load of each data-parallel rank, and a mark that differs for each start of the engine."""
    ranks: dict[int, dict[Gauge, float]] = {}
    process = None
    for name, label_text, value in _samples(text, (*adapter.gauges, _STARTED)):
        if name == _STARTED:
            process = repr(value)
            continue
        gauge, labels = adapter.gauges[name], _numeric_labels(label_text)
        # A gauge may repeat for each tensor-parallel rank, and for each priority beside its total.
        gauges = ranks.setdefault(labels.get(adapter.rank_label, 0), {})
        gauges[gauge] = max(adapter.gauge_value(gauge, value, labels), gauges.get(gauge, 0.0))
    loads = {
        rank: Load(
            running=int(min(gauges[Gauge.RUNNING], 2**31)),
            waiting=int(min(gauges.get(Gauge.WAITING, 0), 2**31)),
            kv_usage=min(gauges.get(Gauge.KV_USAGE, 0), 1),
            capacity_tokens=int(min(gauges.get(Gauge.CAPACITY, 0), 2**62)),
        )
        for rank, gauges in ranks.items()
        if Gauge.RUNNING in gauges
    }
    return loads, process


def read_totals(text: bytes, adapter: EngineAdapter) -> dict[Total, float]:
    """Those that the engine has, each summed over its ranks."""
    sums: dict[bytes, float] = {}
    wanted = tuple(name for names in adapter.totals.values() for name in names)
    for name, _, value in _samples(text, wanted):
        sums[name] = sums.get(name, 0.0) + value
    found = {
        total: [sums[n] for n in names if n in sums] for total, names in adapter.totals.items()
    }
    return {total: values[0] for total, values in found.items() if values}


def _samples(text: bytes, names: tuple[bytes, ...]) -> Iterator[tuple[bytes, bytes, float]]:
    """The name, the labels and the value of each."""
    for name, label_text, number in _sample_pattern(names).findall(b"\n" + text):
        try:
            value = float(number)
        except ValueError:
            continue
        if math.isfinite(value):
            yield name, label_text, value


@cache
def _sample_pattern(names: tuple[bytes, ...]) -> re.Pattern[bytes]:
    return re.compile(rb"\n(" + b"|".join(map(re.escape, names)) + rb")(\{.*\})? (\S+)")


@lru_cache(maxsize=256)
def _numeric_labels(text: bytes) -> dict[bytes, int]:
    return {label: int(digits) for label, digits in _LABEL.findall(text)}
