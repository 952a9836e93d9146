"""SGLang."""

import secrets
from collections.abc import Sequence

from kvatlas_engines.base import EngineAdapter
from kvatlas_engines.discovery import Description, EngineReader, LiveSettings
from kvatlas_engines.requests import (
    CHAT,
    COUNT_TOKENS,
    MESSAGES,
    RESPONSES,
    TEXT,
    Json,
    KvTransfer,
    PrefillNode,
    RouteSupport,
)
from kvatlas_engines.sglang import discovery
from kvatlas_engines.sglang.rendering import SglangRenderer

_GENERATE = "/generate"
_UNSALTED = (COUNT_TOKENS, "/tokenize", "/detokenize", "/v1/embeddings", "/v1/score")
_BASE_MODEL_ONLY = ("/v1/rerank", "/v1/classify", "/classify", "/v1/audio/transcriptions")
_USUAL_BOOTSTRAP_PORT = 8998
_ROUTES = {
    **dict.fromkeys((CHAT, TEXT), RouteSupport(salt_since=(0, 5, 3))),
    RESPONSES: RouteSupport(salt_since=(0, 5, 3), runs_loras=False),
    MESSAGES: RouteSupport(salt_since=(1, 0)),
    _GENERATE: RouteSupport(salt_since=(0, 5, 20)),
    **dict.fromkeys(_UNSALTED, RouteSupport()),
    **dict.fromkeys(_BASE_MODEL_ONLY, RouteSupport(runs_loras=False)),
}


class SglangAdapter(EngineAdapter):
    kind = "sglang"
    title = "SGLang"
    owners = ("sglang",)

    events_flag = (
        """--kv-events-config '{"publisher": "zmq", """
        """"endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5657"}'"""
    )
    gauges = discovery.GAUGES
    totals = discovery.TOTALS
    rank_label = b"dp_rank"
    metrics_advice = "SGLang needs --enable-metrics"

    async def describe(self, engine: EngineReader, listed: Description) -> Description:
        return await discovery.describe(engine, listed)

    async def live_settings(self, engine: EngineReader) -> LiveSettings:
        return await discovery.live_settings(engine)

    async def why_halted(self, engine: EngineReader) -> str:
        return await discovery.why_halted(engine)

    async def flush(self, engine: EngineReader) -> None:
        await discovery.flush(engine)

    renderer = SglangRenderer()
    routes = _ROUTES
    events_show_salt_since = (0, 5, 20)
    lora_field = "lora_path"
    transfer_fields = (
        *("kv_hints", "session_params", "bootstrap_host", "bootstrap_room"),
        *("mm_hashes", "mm_content_hashes", "lora_id"),
    )
    hidden_key_fields = ("extra_key",)
    # When SGLang aborts a request, it aborts all whose ids begin with that `rid`.
    internal_fields = ("rid", "http_worker_ipc", "encoder_urls", "encoder_handoff")
    steering_headers = ("x-override-",)
    unsplit_nodes_transfer_kv = False
    continued_routes = (TEXT,)  # a chat's stream shows its ids only at the end

    def model_with_lora(self, base_model: str, lora: str) -> str:
        """Given a bare adapter name, SGLang runs the base model. It cuts at the first colon."""
        return f"{base_model.partition(':')[0]}:{lora}"

    def adapt_request(
        self, path: str, body: Json, headers: dict[str, str], lora: str | None
    ) -> None:
        if path == _GENERATE:  # which reads neither `model` nor the rank's header
            del body["model"]
            if lora:
                body["lora_path"] = lora
            if self.rank_header in headers:
                body["routed_dp_rank"] = int(headers[self.rank_header])

    def takes_prompt_ids(self, path: str, body: Json) -> bool:
        """/tokenize moves the null fields of a tool to its end, which the chat route does not."""
        if path != CHAT or body.get("continue_final_message") or body.get("input_ids"):
            return False
        return not any(None in tool["function"].values() for tool in body.get("tools") or ())

    def with_prompt_ids(self, path: str, body: Json, ids: Sequence[int]) -> Json:
        return body | {"input_ids" if path == CHAT else "prompt": ids}

    def priority_headers(self, path: str, priority: int) -> dict[str, str]:
        """It reads this header with SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES=1."""
        return {"x-override-priority": str(priority)} if path == MESSAGES else {}

    def is_count_reliable(self, path: str, cached_tokens: int | None) -> bool:
        """/v1/responses says 0 also when the engine was not started to report counts."""
        return path != RESPONSES or bool(cached_tokens)

    def kv_transfer(self, prefill: PrefillNode, one_sequence: bool) -> KvTransfer | None:
        room: Json = {
            "bootstrap_host": f"[{prefill.host}]" if ":" in prefill.host else prefill.host,
            "bootstrap_port": prefill.bootstrap_port or _USUAL_BOOTSTRAP_PORT,
            "bootstrap_room": secrets.randbits(62),  # a batch takes the rooms after it too
        }
        if prefill.rank is not None:  # or else the room's number would have to name the rank
            room["disagg_prefill_dp_rank"] = prefill.rank
        return _Bootstrap(room, room)


class _Bootstrap(KvTransfer):
    """Both nodes get the request at once, and meet in a room at the prefill node."""

    concurrent = True
