"""What is particular to vLLM's HTTP interface. Its event encodings are in events/decode.py."""

import re

from msgspec import Struct

KIND = "vllm"  # also the owner in /v1/models, where it lists every adapter
EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq", """
    """"endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5657"}'"""
)
SOURCES_ROUTE = "/kv_event_sources"
RELEASE_ROUTE = "/version"
# Each answers {its name: bool}. A paused engine says that it is sleeping too.
HALT_ROUTES = {"/is_sleeping": "asleep or paused", "/is_paused": "paused"}
VERSION_ROUTES = ("/weight_info",)
FLUSH_ROUTE = "/reset_prefix_cache?reset_external=true"  # answers 200 even when it fails
ASLEEP = re.compile(
    rb'\nvllm:engine_sleep_state\{[^\n]*sleep_state="awake"[^\n]*\} 0(\.0)?\b(?!\.)'
)
RANK_LABEL = b"engine"
GAUGES = {
    b"vllm:num_requests_running": "running",
    b"vllm:num_requests_waiting": "waiting",
    b"vllm:kv_cache_usage_perc": "usage",
    b"vllm:gpu_cache_usage_perc": "usage",
    b"vllm:cache_config_info": "config",
}


class Release(Struct):
    version: str


class Publisher(Struct):
    """One rank's --kv-events-config, a form that SGLang shares."""

    publisher: str | None = None
    enable_kv_cache_events: bool = True
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    bind: bool | None = None


def publishers(sources: dict[int, Publisher]) -> dict[int, Publisher]:
    return {
        rank: publisher
        for rank, publisher in sorted(sources.items())
        if publisher.enable_kv_cache_events and publisher.publisher == "zmq" and rank >= 0
    }


def capacity_tokens(labels: dict[bytes, int]) -> int:
    """From the labels of the `config` gauge."""
    in_blocks = labels.get(b"block_size", 0) * labels.get(b"num_gpu_blocks", 0)
    return labels.get(b"kv_cache_size_tokens", in_blocks)
