"""Where vLLM and SGLang differ in how they read a request and describe themselves."""

import msgspec

from kvatlas_sim.engine.completions import CompletionRequest, Json, RefusedError
from kvatlas_sim.engine.language import Tool
from kvatlas_sim.engine.settings import EngineSettings


class Vllm:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings

    def adapter_of(self, request: CompletionRequest) -> str | None:
        if request.model in self._settings.adapters:
            return request.model
        if request.model not in self._settings.served_names:
            raise RefusedError(f"The model `{request.model}` does not exist.", 404, "model")
        return None

    def settle(self, request: CompletionRequest, *, tokenizing: bool) -> None:
        """Normalize a request as the engine does before its chat template. vLLM's /tokenize reads
        only `reasoning`, and ignores the older `reasoning_content`.
        """
        for message in request.messages or () if not tokenizing else ():
            message.reasoning = message.reasoning or message.reasoning_content

    def rank_of(self, request: CompletionRequest, header: str | None) -> str | int | None:
        return header

    def take_prompt_ids(self, request: CompletionRequest) -> object:
        return (request.kv_transfer_params or {}).pop("prompt_token_ids", None)


class Sglang:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings

    def adapter_of(self, request: CompletionRequest) -> str | None:
        """Any name without a colon means the base model, even an adapter's."""
        adapter = (request.model or "").partition(":")[2] or request.lora_path
        if adapter and adapter not in self._settings.adapters:
            raise RefusedError(f"Got LoRA adapter that has never been loaded: {adapter}")
        return adapter

    def settle(self, request: CompletionRequest, *, tokenizing: bool) -> None:
        if tokenizing and request.stream:
            raise RefusedError("Tokenizing does not support streaming requests.", 501)
        for message in request.messages or ():
            message.reasoning = message.reasoning_content or message.reasoning
        if request.tool_choice == "none":
            request.tools = None
        elif isinstance(choice := request.tool_choice, Tool):
            name = choice.function.name
            request.tools = [tool for tool in request.tools or () if tool.function.name == name]

    def rank_of(self, request: CompletionRequest, header: str | None) -> str | int | None:
        return request.routed_dp_rank if header is None else header

    def take_prompt_ids(self, request: CompletionRequest) -> object:
        return request.input_ids

    def server_info(self) -> Json:
        settings = self._settings
        events = {
            "publisher": "zmq",
            "endpoint": settings.events,
            "replay_endpoint": settings.replay,
        }
        release = {"version": settings.told_release} if settings.told_release else {}
        return release | {
            "served_model_name": settings.model,
            "tokenizer_path": settings.tokenizer,
            "dp_size": settings.ranks,
            "kv_events_config": msgspec.json.encode(events).decode() if settings.events else None,
            "disaggregation_mode": "null" if settings.role == "both" else settings.role,
            "disaggregation_bootstrap_port": settings.port,
        }
