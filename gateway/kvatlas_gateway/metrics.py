"""Prometheus metrics. A label is a pool, a tenant or one of a few words, never a caller's text."""

import os
import time
from collections.abc import Iterable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from kvatlas_routing.counters import Counters
from kvatlas_routing.request import ApiRequest
from kvatlas_routing.response import CacheLayer

# With this variable set when it starts, a process keeps its metrics in files in that folder, and
# any process can add up those of all.
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"

_PREFIX = "kvatlas_gateway_"
# Each has the label `model`, and then those listed.
COUNTERS = {
    "requests": ("Requests for engines. Status 499 is a caller who left.", ["status"]),
    "cache_lookups": ("Requests that reached a cache layer.", ["layer", "result"]),
    "prompt_tokens": ("Prompt tokens of the requests that engines answered.", []),
    "cached_tokens": ("Prompt tokens that were in the prefix cache.", []),
    "semantic_checks": ("Semantic hits that were run again to judge them.", ["result"]),
    "retries": ("Times that a request was moved to a fallback.", []),
    "continuations": ("Streams that went on from their tokens after their engine failed.", []),
    "peer_offers": ("Requests that were offered to a peer.", ["peer", "result"]),
    "degraded": ("Requests placed without knowing the caches.", []),
    "tokenize_failures": ("Requests placed without tokens because tokenizing failed.", []),
    "pretokenized": ("Requests whose engine is handed their token ids.", []),
    "prestages": ("Hints to warm another node with a popular prefix.", ["result"]),
    "renewals": ("Requests that keep a marked prefix cached.", ["result"]),
    "tenant_requests": ("Requests with a known API key.", ["tenant", "status"]),
    "tenant_tokens": (
        "Each tenant's tokens: `prompt`, of those `cached`, and `output`.",
        ["tenant", "kind"],
    ),
    "token_mismatches": ("Requests whose engine ran more or fewer tokens than were placed.", []),
}
HISTOGRAMS = {
    "first_token_seconds": "From a stream's arrival to its first token, with any time queued.",
    "request_seconds": "From the arrival of a request that succeeded to its end.",
    "wait_seconds": "How long a request that was placed had been queued.",
}
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)

CALLER_LEFT = 499


class GatewayMetrics(Counters):
    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._counters = {
            name: prometheus.Counter(_PREFIX + name, summary, ["model", *labels], registry=registry)
            for name, (summary, labels) in COUNTERS.items()
        }
        self._histograms = {
            name: prometheus.Histogram(
                _PREFIX + name, summary, ["model"], buckets=_BUCKETS, registry=registry
            )
            for name, summary in HISTOGRAMS.items()
        }
        self.in_flight = prometheus.Gauge(
            _PREFIX + "in_flight",
            "Requests being served.",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.cache_bytes = prometheus.Gauge(
            _PREFIX + "cache_bytes",
            "The size of a response cache.",
            ["layer"],
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.bad_key_line = prometheus.Gauge(
            _PREFIX + "key_file_bad_line",
            "The first bad line of the API keys: 0 if none, -1 if they cannot be read.",
            registry=registry,
            multiprocess_mode="livemostrecent",
        )
        self.bad_key_line.set(0)

    def count(self, name: str, pool: str, *labels: str, by: int = 1) -> None:
        self._counters[name].labels(pool, *labels).inc(by)

    def observe(self, name: str, pool: str, seconds: float) -> None:
        self._histograms[name].labels(pool).observe(seconds)

    def count_request(self, tenant: str, request: ApiRequest | None, status: int) -> None:
        """Call this once for each request, with no `request` if it could not be read."""
        pool = request.pool if request else ""
        self.count("requests", pool, str(status))
        if tenant:
            self.count("tenant_requests", pool, tenant, str(status))
        if request and status == 200:
            self.observe("request_seconds", pool, time.monotonic() - request.arrived_at)

    async def page(self) -> bytes:
        shared = SHARED_FOLDER in os.environ
        source = MultiProcessCollector(None) if shared else self._registry  # type: ignore[no-untyped-call]
        return prometheus.generate_latest(_WithRatios(source.collect()))


class _WithRatios(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = {family.name: family for family in families}

    def collect(self) -> Iterator[Metric]:
        yield from self._families.values()
        summary = "Hits since the start, as a share of lookups or else of prompt tokens."
        hit_ratio = GaugeMetricFamily(_PREFIX + "hit_ratio", summary, labels=["layer"])
        for layer, ratio in self._hit_ratios().items():
            hit_ratio.add_metric([layer], ratio)
        yield hit_ratio
        false, true = (self._sum("semantic_checks", result=word) for word in ("false", "true"))
        if false + true:
            summary = "The share of checked semantic hits whose fresh answer differed."
            name = _PREFIX + "semantic_false_hit_ratio"
            yield GaugeMetricFamily(name, summary, false / (false + true))

    def _hit_ratios(self) -> dict[CacheLayer, float]:
        shares = {CacheLayer.PREFIX: (self._sum("cached_tokens"), self._sum("prompt_tokens"))}
        for layer in (CacheLayer.EXACT, CacheLayer.SEMANTIC):
            hits = self._sum("cache_lookups", layer=layer, result="hit")
            shares[layer] = hits, hits + self._sum("cache_lookups", layer=layer, result="miss")
        return {layer: part / whole for layer, (part, whole) in shares.items() if whole}

    def _sum(self, name: str, **labels: str) -> float:
        """Over all pools."""
        samples = family.samples if (family := self._families.get(_PREFIX + name)) else []
        return sum(each.value for each in samples if labels.items() <= each.labels.items())
