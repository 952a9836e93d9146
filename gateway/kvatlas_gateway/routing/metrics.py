"""Prometheus metrics. A label is a pool, a tenant or one of a few words, never a caller's text."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvatlas_gateway.routing.answers import Answer, Layer
from kvatlas_gateway.routing.calls import Call

_PREFIX = "kvatlas_gateway_"
# Each has the label `model`, and then those listed.
_COUNTERS = {
    "requests": ("Requests for engines. Status 499 is a caller who left.", ["status"]),
    "cache_lookups": ("Requests that reached a cache layer.", ["layer", "result"]),
    "prompt_tokens": ("Prompt tokens of the requests that engines answered.", []),
    "cached_tokens": ("Those of them that were in the prefix cache.", []),
    "semantic_checks": ("Semantic hits that were run again to judge them.", ["result"]),
    "retries": ("Moves to a fallback node.", []),
    "degraded": ("Requests placed without knowing the caches.", []),
    "tokenize_failures": ("Requests placed without tokens because tokenizing failed.", []),
    "prestages": ("Pre-staging hints.", ["result"]),
    "tenant_requests": ("Requests with a known API key.", ["tenant", "status"]),
    "tenant_tokens": (
        "Their tokens: `prompt`, of those `cached`, and `output`.",
        ["tenant", "kind"],
    ),
    "token_mismatches": ("Requests whose engine ran more or fewer tokens than were placed.", []),
}
_HISTOGRAMS = {
    "first_token_seconds": "From a stream's arrival to its first token, time held included.",
    "request_seconds": "From the arrival of a request that succeeded to its end.",
    "wait_seconds": "How long a request that was placed had been held.",
}
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)

CALLER_LEFT = 499


class Metrics(Collector):
    def __init__(self, bad_key_line: Callable[[], int]) -> None:
        self._bad_key_line = bad_key_line
        self.in_flight = 0
        self.cache_bytes: dict[Layer, Callable[[], int]] = {}
        self._counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._histograms = {
            name: Histogram(
                _PREFIX + name, summary, ["model"], buckets=_BUCKETS, registry=self._registry
            )
            for name, summary in _HISTOGRAMS.items()
        }

    def count(self, name: str, *labels: str, by: int = 1) -> None:
        self._counts[name][labels] += by

    def observe(self, name: str, pool: str, seconds: float) -> None:
        self._histograms[name].labels(pool).observe(seconds)

    def count_request(self, tenant: str, call: Call | None, status: int) -> None:
        """A door calls this once for each request, with no `call` if it could not be read."""
        pool = call.pool if call else ""
        self.count("requests", pool, str(status))
        if tenant:
            self.count("tenant_requests", pool, tenant, str(status))
        if call and status == 200:
            self.observe("request_seconds", pool, time.monotonic() - call.arrived_at)

    def count_routed(self, call: Call, answer: Answer) -> None:
        pool = call.pool
        if call.tenant:
            self.count("tenant_tokens", pool, call.tenant, "prompt", by=answer.prompt_tokens or 0)
            self.count("tenant_tokens", pool, call.tenant, "cached", by=answer.reused_tokens)
            self.count("tenant_tokens", pool, call.tenant, "output", by=answer.output_tokens)
        self.count("cache_lookups", pool, Layer.PREFIX, "hit" if answer.reused_tokens else "miss")
        self.count("prompt_tokens", pool, by=answer.prompt_tokens or 0)
        self.count("cached_tokens", pool, by=answer.reused_tokens)
        self.count("degraded", pool, by=answer.degraded)

    def figures(self) -> list[Metric]:
        """Without the ratios, so that those of several processes can be added."""
        return list(self._registry.collect())

    def page(self) -> bytes:
        return page_of(self.figures())

    def collect(self) -> Iterator[Metric]:
        for name, (summary, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(_PREFIX + name, summary, labels=["model", *labels])
            for values, count in self._counts[name].items():
                counter.add_metric(values, count)
            yield counter
        yield GaugeMetricFamily(_PREFIX + "in_flight", "Requests being served.", self.in_flight)
        summary = "The first bad line of the API keys: 0 if none, -1 if they cannot be read."
        yield GaugeMetricFamily(_PREFIX + "key_file_bad_line", summary, self._bad_key_line())
        sizes = {layer: size() for layer, size in self.cache_bytes.items()}
        yield _by_layer("cache_bytes", "The size of a response cache.", sizes)


def page_of(figures: list[Metric]) -> bytes:
    return generate_latest(_WithRatios(figures))


class _WithRatios(Collector):
    def __init__(self, figures: list[Metric]) -> None:
        self._figures = {family.name: family for family in figures}

    def collect(self) -> Iterator[Metric]:
        yield from self._figures.values()
        summary = "Since the start: of lookups, or for the prefix layer of prompt tokens."
        yield _by_layer("hit_ratio", summary, self._hit_ratios())
        false, true = (self._sum("semantic_checks", result=word) for word in ("false", "true"))
        if false + true:
            summary = "The share of checked semantic hits whose fresh answer differed."
            name = _PREFIX + "semantic_false_hit_ratio"
            yield GaugeMetricFamily(name, summary, false / (false + true))

    def _hit_ratios(self) -> dict[Layer, float]:
        shares = {Layer.PREFIX: (self._sum("cached_tokens"), self._sum("prompt_tokens"))}
        for layer in (Layer.EXACT, Layer.SEMANTIC):
            hits = self._sum("cache_lookups", layer=layer, result="hit")
            shares[layer] = hits, hits + self._sum("cache_lookups", layer=layer, result="miss")
        return {layer: part / whole for layer, (part, whole) in shares.items() if whole}

    def _sum(self, name: str, **labels: str) -> float:
        """Over all pools."""
        samples = self._figures[_PREFIX + name].samples
        return sum(each.value for each in samples if labels.items() <= each.labels.items())


def _by_layer(name: str, summary: str, values: Mapping[Layer, float]) -> Metric:
    gauge = GaugeMetricFamily(_PREFIX + name, summary, labels=["layer"])
    for layer, value in values.items():
        gauge.add_metric([layer], value)
    return gauge
