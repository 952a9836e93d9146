"""The agent's own HTTP routes: /healthz, /readyz and Prometheus's /metrics."""

from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvatlas_agent.host import Host
from kvatlas_agent.node import AgentNode
from kvatlas_core.index.planes import Tier
from kvatlas_serving.monitoring import monitoring_app

_COUNTERS = {
    "batches": "Event batches applied.",
    "stored_blocks": "Blocks that the engine stored.",
    "removed_blocks": "Blocks that the engine removed.",
    "unreadable": "Events, batches and messages that could not be read.",
    "losses": "Times that all claims were withdrawn because events were missed.",
    "restarts": "Restarts of the engine.",
    "withdrawn_blocks": "Claims withdrawn because the engine missed them.",
}
_FLAGS: dict[str, tuple[str, Callable[[AgentNode], object]]] = {
    "engine_up": ("Whether the engine is alive.", lambda n: not n.down_reason),
    "incomplete": ("Whether the node may hold unknown blocks.", lambda n: n.incomplete_reason),
    "standby": ("Whether another agent reports the node.", lambda n: n.is_standby),
    "stale": ("Whether the cache may be of other weights.", lambda n: n.info.stale_reason),
}


class _Metrics(Collector):
    def __init__(self, host: Host) -> None:
        self._host = host

    def collect(self) -> Iterator[Metric]:
        host = self._host
        for name, summary in _COUNTERS.items():
            counter = CounterMetricFamily(f"kvatlas_agent_{name}", summary, labels=["node"])
            for node in host.nodes:
                counter.add_metric([node.name], node.counts[name])
            yield counter
        for name, (summary, read) in _FLAGS.items():
            flag = GaugeMetricFamily(f"kvatlas_agent_{name}", summary, labels=["node"])
            for node in host.nodes:
                flag.add_metric([node.name], bool(read(node)))
            yield flag
        keys = GaugeMetricFamily("kvatlas_agent_keys", "Cached keys.", labels=["node", "tier"])
        for node in host.nodes:
            for tier in Tier:
                keys.add_metric([node.name, tier.name.lower()], node.mirror.claimed(tier))
        yield keys
        servers = len(host.answering_servers())
        yield GaugeMetricFamily("kvatlas_agent_servers", "Servers that answer.", servers)
        summary = "Whether the store takes writes."
        yield GaugeMetricFamily("kvatlas_agent_store_up", summary, host.directory.is_working)


def agent_app(host: Host, has_engines: Callable[[], bool]) -> web.Application:
    registry = prometheus.CollectorRegistry()
    registry.register(_Metrics(host))
    prometheus.ProcessCollector(registry=registry)

    def why_not_ready() -> str:
        if not has_engines():
            return "waiting for an engine"
        return "" if host.answering_servers() else "waiting for a server"

    async def page() -> bytes:
        return prometheus.generate_latest(registry)

    return monitoring_app(why_not_ready, page)
