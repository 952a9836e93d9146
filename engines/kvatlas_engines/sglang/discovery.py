"""The routes and metrics that the agent reads of SGLang."""

import contextlib
from http import HTTPStatus
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvatlas_core.fleet.node import Eviction
from kvatlas_engines.discovery import (
    MAX_RANKS,
    Description,
    EngineError,
    EngineReader,
    EngineRefusalError,
    Gauge,
    LiveSettings,
    Offloading,
    Publisher,
    Total,
    store_name,
    with_own_host,
)

GAUGES = {
    b"sglang:num_running_reqs": Gauge.RUNNING,
    b"sglang:num_queue_reqs": Gauge.WAITING,
    b"sglang:token_usage": Gauge.KV_USAGE,
    b"sglang:max_total_num_tokens": Gauge.CAPACITY,
}
TOTALS: dict[Total, tuple[bytes, ...]] = {
    Total.PROMPT_TOKENS: (b"sglang:prompt_tokens_total",),
    Total.CACHED_TOKENS: (b"sglang:cached_tokens_total",),
}
_NEEDS_TEXT = "MossVLForConditionalGeneration"  # its processor cannot start from token ids
_HIDDEN_STORE = (
    "it hides the settings of its HiCache storage, so other nodes get no credit for what it writes "
    "there: run `kvatlas agent` with --engine-admin-key-file, or with --shared-store"
)
_NO_PRIORITIES = (
    "it refuses requests with a priority, so kvatlas cannot tell it which prompts to keep: start "
    "it without --abort-on-priority-when-disabled"
)


class _Descriptor(Struct):
    endpoint_port_base: int
    endpoint_host: str = "*"
    replay_endpoint_port_base: int | None = None
    dp_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1


class _ServerInfo(Struct):
    version: str | None = None  # of SGLang itself
    kv_events: _Descriptor | None = None
    kv_events_config: str | Publisher | None = None
    dp_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1
    attn_dp_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: Annotated[int, Meta(ge=0, le=65_535)] | None = None
    served_model_name: str | None = None  # as at its start; a weight update renames the model
    tokenizer_path: str | None = None
    max_req_len: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    radix_eviction_policy: str | None = None
    enable_priority_scheduling: bool | None = None
    abort_on_priority_when_disabled: bool | None = None
    hicache_storage_backend: str | None = None
    hicache_storage_backend_extra_config: Any = None
    enable_lmcache: bool | None = None
    enable_unified_cache_external_linker: bool | None = None
    unified_cache_external_linker_backend: str | None = None


class _ModelInfo(Struct):
    weight_version: str | int | None = None
    disaggregation_mode: str | None = None
    architectures: list[str] | None = None


class _Storage(Struct):
    hicache_storage_backend_extra_config: Any = None


async def describe(engine: EngineReader, listed: Description) -> Description:
    info = await engine.read("/server_info", _ServerInfo)
    if not (info := info or await engine.read("/get_server_info", _ServerInfo)):
        return listed
    role = (await live_settings(engine)).role or _role(info.disaggregation_mode)
    model = await engine.read("/model_info", _ModelInfo) or _ModelInfo()
    warnings = []
    storage = info.hicache_storage_backend_extra_config
    if info.hicache_storage_backend and storage == "<redacted>":
        if shown := await engine.read_as_admin("/hicache/storage-backend", _Storage):
            storage = shown.hicache_storage_backend_extra_config
        else:
            warnings.append(_HIDDEN_STORE)
    eviction = Eviction.LRU
    if info.radix_eviction_policy == "priority":
        if info.enable_priority_scheduling:
            eviction = Eviction.PRIORITY_SCHEDULED
        elif info.abort_on_priority_when_disabled:
            warnings.append(_NO_PRIORITIES)
        else:
            eviction = Eviction.PRIORITY
    return Description(
        served_names=(info.served_model_name,) if info.served_model_name else listed.served_names,
        # A cache that is smaller than the model's context is a limit too.
        context_tokens=min(listed.context_tokens, info.max_req_len or listed.context_tokens),
        tokenizer=info.tokenizer_path or "",
        takes_prompt_ids=_NEEDS_TEXT not in (model.architectures or ()),
        release=info.version or "",
        role=role,
        publishers=_publishers(info),
        offloading=_offloading(info, storage, engine.host),
        eviction=eviction,
        bootstrap_port=(info.disaggregation_bootstrap_port or 0) if role == "prefill" else 0,
        warnings=tuple(warnings),
    )


async def live_settings(engine: EngineReader) -> LiveSettings:
    """/server_info keeps the settings from its start, even after a switch of roles."""
    info = await engine.read("/model_info", _ModelInfo)
    if not (info := info or await engine.read("/get_model_info", _ModelInfo)):
        return LiveSettings()
    version, mode = info.weight_version, info.disaggregation_mode
    return LiveSettings(None if version is None else str(version), mode and _role(mode))


async def why_halted(engine: EngineReader) -> str:
    try:
        await engine.read("/ready", object)
    except EngineRefusalError as refusal:
        if refusal.status == HTTPStatus.SERVICE_UNAVAILABLE:
            return "paused, or not ready"
    return ""


async def flush(engine: EngineReader) -> None:
    if await engine.post_as_admin("/flush_cache") is None:
        raise EngineError("it has no route for that")


def _role(mode: str | None) -> str:
    return mode if mode in ("prefill", "decode") else "both"


def _offloading(info: _ServerInfo, storage: Any, host: str) -> Offloading:
    """HiCache writes its CPU tier on to its storage, and sends no event of that."""
    if not (backend := info.hicache_storage_backend):
        if info.enable_unified_cache_external_linker:
            linked = info.unified_cache_external_linker_backend or "external"
            return Offloading(lasting=f"its linked {linked} store")
        return Offloading(lasting="LMCache" if info.enable_lmcache else "")
    with contextlib.suppress(msgspec.DecodeError):  # it may name a file instead
        storage = msgspec.json.decode(storage) if isinstance(storage, str) else storage
    address = storage.get("master_server_address") if isinstance(storage, dict) else None
    return Offloading(
        shared_store=store_name(backend, with_own_host(str(address), host)) if address else "",
        backs_up_cpu=True,
        lasting=f"HiCache's {backend} storage (POST /hicache/storage-backend/clear)",
    )


def _publishers(info: _ServerInfo) -> dict[int, Publisher]:
    base, described = info.kv_events_config, info.kv_events
    if isinstance(base, str):
        try:
            base = msgspec.json.decode(base, type=Publisher)
        except msgspec.DecodeError:
            base = None
    if base is None and described:
        address, replay = f"tcp://{described.endpoint_host}", described.replay_endpoint_port_base
        base = Publisher("zmq", True, f"{address}:{described.endpoint_port_base}", None, True)
        base.replay_endpoint = f"{address}:{replay}" if replay else None
    if base is None or base.publisher != "zmq":
        return {}
    # Only the versions that describe their publisher take 0.0.0.0 for a wildcard.
    bind = True if base.bind is None and described and "0.0.0.0" in base.endpoint else base.bind
    ranks = {}
    count = described.dp_size if described else info.dp_size * (info.attn_dp_size or 1)
    for rank in range(min(count, MAX_RANKS)):
        replay_at = base.replay_endpoint and _of_rank(base.replay_endpoint, rank)
        ranks[rank] = Publisher("zmq", True, _of_rank(base.endpoint, rank), replay_at, bind)
    return ranks


def _of_rank(endpoint: str, rank: int) -> str:
    address, _, port = endpoint.rpartition(":")
    if endpoint.startswith("tcp://") and port.isdecimal():
        return f"{address}:{int(port) + rank}"
    return f"{endpoint}_dp{rank}" if rank else endpoint
