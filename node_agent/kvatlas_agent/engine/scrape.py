"""Load and capacity out of an engine's /metrics. A full parse would cost 23 ms a scrape."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

from kvatlas_agent.engine import sglang, vllm
from kvatlas_proto.v1.types_pb2 import Load

_GAUGES = vllm.GAUGES | sglang.GAUGES | {b"process_start_time_seconds": "started"}
_SAMPLE = re.compile(rb"\n(" + b"|".join(_GAUGES) + rb")(\{.*\})? (\S+)")
_LABEL = re.compile(rb'[{,](\w+)="(\d{1,12})"')


def read_metrics(text: bytes) -> tuple[dict[int, Load], str | None]:
    """The load of each data-parallel rank, and a mark that differs for each start of the engine."""
    ranks: dict[int, dict[str, float]] = {}
    process = None
    for gauge, rank, value in _samples(text):
        if gauge == "started":
            process = repr(value)
        else:
            # SGLang repeats a gauge per tensor-parallel rank, and per priority beside its total.
            gauges = ranks.setdefault(rank, {})
            gauges[gauge] = max(value, gauges.get(gauge, 0.0))
    loads = {
        rank: Load(
            running=int(min(gauges["running"], 2**31)),
            waiting=int(min(gauges.get("waiting", 0), 2**31)),
            kv_usage=min(gauges.get("usage", 0), 1),
            capacity_tokens=int(min(gauges.get("capacity", 0), 2**62)),
        )
        for rank, gauges in ranks.items()
        if "running" in gauges
    }
    return loads, process


def _samples(text: bytes) -> Iterator[tuple[str, int, float]]:
    for name, label_text, number in _SAMPLE.findall(b"\n" + text):
        try:
            gauge, value = _GAUGES[name], float(number)
        except ValueError:
            continue
        labels = _numeric_labels(label_text)
        if gauge == "config":
            gauge, value = "capacity", vllm.capacity_tokens(labels)
        if math.isfinite(value):
            yield gauge, labels.get(vllm.RANK_LABEL, labels.get(sglang.RANK_LABEL, 0)), value


@lru_cache(maxsize=256)
def _numeric_labels(text: bytes) -> dict[bytes, int]:
    return {label: int(digits) for label, digits in _LABEL.findall(text)}
