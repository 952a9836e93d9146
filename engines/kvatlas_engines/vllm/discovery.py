"""The routes and metrics that the agent reads of vLLM. Several exist only in development mode."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from kvatlas_engines.discovery import (
    Description,
    EngineError,
    EngineReader,
    Gauge,
    LiveSettings,
    Offloading,
    Publisher,
    Total,
)
from kvatlas_engines.vllm import connectors

ASLEEP = re.compile(
    rb'\nvllm:engine_sleep_state\{[^\n]*sleep_state="awake"[^\n]*\} 0(\.0)?\b(?!\.)'
)
GAUGES = {
    b"vllm:num_requests_running": Gauge.RUNNING,
    b"vllm:num_requests_waiting": Gauge.WAITING,
    b"vllm:kv_cache_usage_perc": Gauge.KV_USAGE,
    b"vllm:gpu_cache_usage_perc": Gauge.KV_USAGE,
    b"vllm:cache_config_info": Gauge.CAPACITY,
}
TOTALS = {
    Total.PROMPT_TOKENS: (b"vllm:prompt_tokens_total",),
    Total.CACHED_TOKENS: (b"vllm:prompt_tokens_cached_total", b"vllm:prefix_cache_hits_total"),
    Total.PREFILL_SECONDS: (b"vllm:request_prefill_time_seconds_sum",),
    Total.TIMED_TOKENS: (b"vllm:request_prefill_kv_computed_tokens_sum",),
}
# Each route answers {its name: bool}. A paused engine says that it is sleeping too.
_HALTS = {"is_sleeping": "asleep or paused", "is_paused": "paused"}


class _Release(Struct):
    version: str


class _Weights(Struct):
    weight_version: str | int


class _Flushed(Struct):
    success: bool


async def describe(engine: EngineReader, listed: Description) -> Description:
    sources = await engine.read("/kv_event_sources", dict[int, Publisher])
    publishers = sources and {
        rank: publisher
        for rank, publisher in sorted(sources.items())
        if publisher.enable_kv_cache_events and publisher.publisher == "zmq" and rank >= 0
    }
    release = await engine.read("/version", _Release, optional=True)
    # vLLM surveys its whole system for the first answer, and starts over for each that is given up.
    info = await engine.read(
        "/server_info?config_format=json", connectors.VllmInfo, optional=True, slow=True
    )
    return listed._replace(
        release=release.version if release else "",
        publishers=publishers,
        offloading=connectors.offloading(info, engine.host) if info else Offloading(),
    )


async def live_settings(engine: EngineReader) -> LiveSettings:
    weights = await engine.read("/weight_info", _Weights)
    return LiveSettings(weight_version=str(weights.weight_version) if weights else None)


async def why_halted(engine: EngineReader) -> str:
    for name, words in _HALTS.items():
        answer = await engine.read(f"/{name}", dict[str, Any], optional=True)
        if answer and answer.get(name):
            return words
    return ""


async def flush(engine: EngineReader) -> None:
    reply = await engine.post_as_admin("/reset_prefix_cache?reset_external=true")
    if reply is None:
        raise EngineError("it has no route for that; vLLM needs VLLM_SERVER_DEV_MODE=1")
    try:
        flushed = msgspec.json.decode(reply, type=_Flushed).success
    except ValueError:
        flushed = False
    if not flushed:  # the status is 200 all the same
        raise EngineError("it did not report success; blocks may still be in use")
