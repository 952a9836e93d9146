"""Reads load and capacity from /metrics by regex, since a full parse costs 23 ms a scrape."""

import math
import re
from functools import cache, lru_cache

from kvatlas_engines import EngineAdapter
from kvatlas_engines.discovery import Gauge
from kvatlas_proto.v1.types_pb2 import Load

_STARTED = b"process_start_time_seconds"
_LABEL = re.compile(rb'[{,](\w+)="(\d{1,12})"')


def read_metrics(text: bytes, adapter: EngineAdapter) -> tuple[dict[int, Load], str | None]:
    """The load of each data-parallel rank, and a mark that differs for each start of the engine."""
    ranks: dict[int, dict[Gauge, float]] = {}
    process = None
    for name, label_text, number in _sample_pattern(adapter).findall(b"\n" + text):
        try:
            value = float(number)
        except ValueError:
            continue
        if not math.isfinite(value):
            continue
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


@cache
def _sample_pattern(adapter: EngineAdapter) -> re.Pattern[bytes]:
    names = b"|".join(map(re.escape, (*adapter.gauges, _STARTED)))
    return re.compile(rb"\n(" + names + rb")(\{.*\})? (\S+)")


@lru_cache(maxsize=256)
def _numeric_labels(text: bytes) -> dict[bytes, int]:
    return {label: int(digits) for label, digits in _LABEL.findall(text)}
