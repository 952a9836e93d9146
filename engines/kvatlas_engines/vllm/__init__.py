"""vLLM, behind its Python or its Rust front end."""

import contextlib
from collections.abc import Mapping, Sequence

import msgspec

from kvatlas_engines.base import EngineAdapter
from kvatlas_engines.discovery import Description, EngineReader, Gauge, LiveSettings
from kvatlas_engines.requests import (
    CHAT,
    COUNT_TOKENS,
    MESSAGES,
    POOLING,
    RESPONSES,
    TEXT,
    Json,
    KvTransfer,
    PrefillNode,
    RouteSupport,
)
from kvatlas_engines.vllm import discovery
from kvatlas_engines.vllm.rendering import VllmRenderer

_GENERATING = (CHAT, TEXT, RESPONSES, "/inference/v1/generate")
_UNSALTED = (
    COUNT_TOKENS,
    "/tokenize",
    "/detokenize",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
)
_ROUTES = {
    **dict.fromkeys(_GENERATING, RouteSupport(salt_since=(0, 10, 2))),
    MESSAGES: RouteSupport(salt_since=(0, 27)),
    **dict.fromkeys(POOLING, RouteSupport(salt_since=(0, 16))),
    **dict.fromkeys(_UNSALTED, RouteSupport()),
}
# The reply to the first three needs the rendered text. The last may bring ids of its own.
_NOT_WITH_IDS = ("echo", "return_prompt_text", "continue_final_message", "kv_transfer_params")


class VllmAdapter(EngineAdapter):
    kind = "vllm"
    title = "vLLM"
    owners = ("vllm", "vllm-frontend-rs")

    events_flag = (
        """--kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq", """
        """"endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5657"}'"""
    )
    lists_all_loras = True
    gauges = discovery.GAUGES
    totals = discovery.TOTALS
    rank_label = b"engine"

    async def describe(self, engine: EngineReader, listed: Description) -> Description:
        return await discovery.describe(engine, listed)

    async def live_settings(self, engine: EngineReader) -> LiveSettings:
        return await discovery.live_settings(engine)

    async def why_halted(self, engine: EngineReader) -> str:
        return await discovery.why_halted(engine)

    def is_asleep(self, metrics: bytes) -> bool:
        return bool(discovery.ASLEEP.search(b"\n" + metrics))

    def gauge_value(self, gauge: Gauge, value: float, labels: Mapping[bytes, int]) -> float:
        if gauge is not Gauge.CAPACITY:
            return value
        in_blocks = labels.get(b"block_size", 0) * labels.get(b"num_gpu_blocks", 0)
        return labels.get(b"kv_cache_size_tokens", in_blocks)

    async def flush(self, engine: EngineReader) -> None:
        await discovery.flush(engine)

    renderer = VllmRenderer()
    routes = _ROUTES
    events_show_salt_since = (0, 18)
    transfer_fields = ("kv_transfer_params", "ec_transfer_params", "kv_hints", "features")
    steering_headers = ("x-vllm-priority",)
    decode_nodes_can_prefill = True
    continued_routes = (CHAT, TEXT)

    def takes_prompt_ids(self, path: str, body: Json) -> bool:
        return path in (CHAT, MESSAGES) and not any(map(body.get, _NOT_WITH_IDS))

    def with_prompt_ids(self, path: str, body: Json, ids: Sequence[int]) -> Json:
        """For a chat, releases from 0.36 ignore them without --enable-prompt-token-ids."""
        if path == TEXT:
            return super().with_prompt_ids(path, body, ids)
        params = (body.get("kv_transfer_params") or {}) | {"prompt_token_ids": ids}
        return body | {"kv_transfer_params": params}

    def nested_options(self, body: Json) -> Json:
        sampling = body.get("sampling_params")
        given = body.get("vllm_xargs"), isinstance(sampling, dict) and sampling.get("extra_args")
        return {n: v for each in given if isinstance(each, dict) for n, v in each.items() if v}

    def kv_transfer(self, prefill: PrefillNode, one_sequence: bool) -> KvTransfer | None:
        """vLLM applies a request's `kv_transfer_params` to every sequence that it runs for it.

        The blocks are one prompt's, and are freed by the first sequence that has read them.
        """
        return (
            _Nixl({"kv_transfer_params": {"do_remote_decode": True}}, {}) if one_sequence else None
        )


class _Prefilled(msgspec.Struct):
    kv_transfer_params: Json | None = None


class _Nixl(KvTransfer):
    """The prefill node's response says where the decode node can fetch the blocks."""

    def prefilled(self, response: bytes) -> None:
        with contextlib.suppress(ValueError):  # the decode node then computes the prompt itself
            if where := msgspec.json.decode(response, type=_Prefilled).kv_transfer_params:
                self.decode_fields = {"kv_transfer_params": where}
