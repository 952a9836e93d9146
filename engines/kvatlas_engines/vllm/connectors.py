"""What vLLM's KV connectors mean for its slower tiers. It shows them only in development mode."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from kvatlas_engines.discovery import Offloading, store_name, with_own_host

_Size = Annotated[int, Meta(ge=0, le=1 << 20)]


class _Connector(Struct):
    kv_connector: str | None = None
    kv_connector_extra_config: "_Options" = field(default_factory=lambda: _Options())


class _Options(Struct):
    connectors: list[_Connector] = field(default_factory=list)
    block_size: _Size | None = None
    blocks_per_chunk: _Size | None = None
    self_describing_kv_events: bool = False
    secondary_tiers: list[dict[str, Any]] = field(default_factory=list)
    remote_url: str | None = field(default=None, name="lmcache.remote_url")
    server_urls: str | list[str] | None = field(default=None, name="lmcache.mp.server_urls")
    host: str = field(default="tcp://localhost", name="lmcache.mp.host")
    port: int | str = field(default=5555, name="lmcache.mp.port")


class _Config(Struct):
    kv_transfer_config: _Connector | None = None


class VllmInfo(Struct):
    vllm_config: _Config


def offloading(info: VllmInfo, host: str) -> Offloading:
    """`host` is the engine's."""
    found: dict[str, Any] = {}
    top = info.vllm_config.kv_transfer_config
    for connector in [top, *top.kv_connector_extra_config.connectors] if top else ():
        found |= _connector(connector.kv_connector or "", connector.kv_connector_extra_config, host)
    return Offloading(**found)


def _connector(name: str, options: _Options, host: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if name.startswith("LMCacheMP"):
        urls = options.server_urls or f"{options.host}:{options.port}"
        listed = urls.split(",") if isinstance(urls, str) else urls
        store = store_name("lmcache", *(with_own_host(url, host) for url in listed))
        found = {"lasting": "LMCache", "shared_store": store, "shared_media": frozenset({"CPU"})}
    elif name.startswith("LMCache"):
        found = {"lasting": "LMCache"}
        if options.remote_url:
            store = store_name("lmcache", with_own_host(options.remote_url, host))
            found |= {"shared_store": store, "shared_media": frozenset({"cpu"})}
    elif name.startswith(("MooncakeStore", "UMBPStore", "FlexKV", "HF3FS")):
        found = {"lasting": f"the store of its {name}"}
    elif name == "OffloadingConnector":
        found = {
            "chunk_tokens": options.block_size or 0,
            "chunk_blocks": options.blocks_per_chunk or 0,
            "names_whole_chunks": not options.self_describing_kv_events,
        }
        for tier in (t for t in options.secondary_tiers if t.get("type") in ("fs", "obj")):
            bucket = config if isinstance(config := tier.get("store_config"), dict) else {}
            place = str(tier.get("root_dir") or bucket.get("bucket"))
            found["lasting"] = f"its {tier['type']} tier at {place:.200}"
            if tier.get("locality") == "REMOTE":
                address = place, bucket.get("endpoint_override"), tier.get("prefix")
                found["shared_store"] = store_name(tier["type"], *address)
    return found
