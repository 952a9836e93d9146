"""What is particular to SGLang's HTTP interface. Its event encodings are in events/decode.py."""

import contextlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvatlas_agent.engine import vllm
from kvatlas_agent.engine.connectors import store_name, with_own_host
from kvatlas_agent.events.decode import MAX_RANKS
from kvatlas_agent.events.tiers import Tiers
from kvatlas_proto.v1.types_pb2 import EVICTION_PRIORITY, EVICTION_PRIORITY_SCHEDULED, Engine

KIND = "sglang"
EVENTS_FLAG = vllm.EVENTS_FLAG.replace('"enable_kv_cache_events": true, ', "")
INFO_ROUTE, OLD_INFO_ROUTE = "/server_info", "/get_server_info"
VERSION_ROUTES = "/model_info", "/get_model_info"
READY_ROUTE = "/ready"  # answers 503 while it is paused
FLUSH_ROUTE = "/flush_cache"
RANK_LABEL = b"dp_rank"
GAUGES = {
    b"sglang:num_running_reqs": "running",
    b"sglang:num_queue_reqs": "waiting",
    b"sglang:token_usage": "usage",
    b"sglang:max_total_num_tokens": "capacity",
}


class _Descriptor(Struct):
    endpoint_port_base: int
    endpoint_host: str = "*"
    replay_endpoint_port_base: int | None = None
    dp_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1


class ServerInfo(Struct):
    version: str | None = None  # of SGLang itself
    kv_events: _Descriptor | None = None
    kv_events_config: str | vllm.Publisher | None = None
    dp_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1
    attn_dp_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: Annotated[int, Meta(ge=0, le=65_535)] | None = None
    served_model_name: str | None = None  # as at its start; a weight update renames the model
    max_req_len: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    radix_eviction_policy: str | None = None
    enable_priority_scheduling: bool | None = None
    hicache_storage_backend: str | None = None
    hicache_storage_backend_extra_config: Any = None
    enable_lmcache: bool | None = None


def tiers(info: ServerInfo, host: str) -> Tiers:
    """HiCache writes its CPU tier on to its storage, and sends no event of that."""
    backend, options = info.hicache_storage_backend, info.hicache_storage_backend_extra_config
    if not backend:
        return Tiers(lasting="LMCache" if info.enable_lmcache else "")
    with contextlib.suppress(msgspec.DecodeError):  # it may name a file instead
        options = msgspec.json.decode(options) if isinstance(options, str) else options
    address = options.get("master_server_address") if isinstance(options, dict) else None
    return Tiers(
        shared_store=store_name(backend, with_own_host(str(address), host)) if address else "",
        backs_up_cpu=True,
        lasting=f"HiCache's {backend} storage (POST /hicache/storage-backend/clear)",
    )


def describe(info: ServerInfo, engine: Engine) -> None:
    """Add what only the server info tells."""
    engine.kind, engine.release = KIND, info.version or ""
    if info.served_model_name:
        engine.served_names[:] = [info.served_model_name]
    # A cache that is smaller than the model's context is a limit too.
    if info.max_req_len and info.max_req_len < engine.context_tokens:
        engine.context_tokens = info.max_req_len
    if info.radix_eviction_policy == "priority":
        scheduled = info.enable_priority_scheduling
        engine.eviction = EVICTION_PRIORITY_SCHEDULED if scheduled else EVICTION_PRIORITY
    if info.disaggregation_mode == "prefill":
        engine.bootstrap_port = info.disaggregation_bootstrap_port or 0


def publishers(info: ServerInfo) -> dict[int, vllm.Publisher]:
    base, described = info.kv_events_config, info.kv_events
    if isinstance(base, str):
        try:
            base = msgspec.json.decode(base, type=vllm.Publisher)
        except msgspec.DecodeError:
            base = None
    if base is None and described:
        address, replay = f"tcp://{described.endpoint_host}", described.replay_endpoint_port_base
        base = vllm.Publisher("zmq", True, f"{address}:{described.endpoint_port_base}", None, True)
        base.replay_endpoint = f"{address}:{replay}" if replay else None
    if base is None or base.publisher != "zmq":
        return {}
    # Only the versions that describe their publisher take 0.0.0.0 for a wildcard.
    bind = True if base.bind is None and described and "0.0.0.0" in base.endpoint else base.bind
    ranks = {}
    count = described.dp_size if described else info.dp_size * (info.attn_dp_size or 1)
    for rank in range(min(count, MAX_RANKS)):
        replay_at = base.replay_endpoint and _of_rank(base.replay_endpoint, rank)
        ranks[rank] = vllm.Publisher("zmq", True, _of_rank(base.endpoint, rank), replay_at, bind)
    return ranks


def _of_rank(endpoint: str, rank: int) -> str:
    address, _, port = endpoint.rpartition(":")
    if endpoint.startswith("tcp://") and port.isdecimal():
        return f"{address}:{int(port) + rank}"
    return f"{endpoint}_dp{rank}" if rank else endpoint
