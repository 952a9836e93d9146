"""The series of vLLM's /metrics that tell of load and of the cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvatlas_sim.engine.rank import Rank
from kvatlas_sim.engine.settings import EngineSettings

_SERIES: dict[str, Callable[[Rank], float]] = {
    "vllm:num_requests_running": lambda rank: rank.counts.running,
    "vllm:num_requests_waiting": lambda rank: rank.counts.waiting,
    "vllm:kv_cache_usage_perc": lambda rank: rank.pool.usage,
    "vllm:prefix_cache_queries_total": lambda rank: rank.counts.prompt_tokens,
    "vllm:prefix_cache_hits_total": lambda rank: rank.counts.cached_tokens,
    "vllm:prompt_tokens_total": lambda rank: rank.counts.prompt_tokens,
    "vllm:generation_tokens_total": lambda rank: rank.counts.generated_tokens,
}


@dataclass
class Metrics(Collector):
    settings: EngineSettings
    ranks: list[Rank]
    started: float

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("process_start_time_seconds", "Simulated.", self.started)
        for name, read in _SERIES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, "Simulated.", labels=["engine", "model_name"])
            for number, rank in enumerate(self.ranks):
                family.add_metric([str(number), self.settings.model], read(rank))
            yield family

        cache = {
            "block_size": str(self.settings.block_size),
            "enable_prefix_caching": "True",
            "kv_cache_size_tokens": str(self.settings.blocks * self.settings.block_size),
            "num_gpu_blocks": str(self.settings.blocks),
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "Simulated.", labels=["engine", *cache])
        for number in range(len(self.ranks)):
            info.add_metric([str(number), *cache.values()], 1)
        yield info
