"""All that differs between engines. `base.py` is the contract, and each engine has a folder.

To support another engine, write its adapter in a new folder and register it below.
"""

from kvatlas_engines.base import EngineAdapter
from kvatlas_engines.sglang import SglangAdapter
from kvatlas_engines.vllm import VllmAdapter

__all__ = ["ADAPTERS", "UNKNOWN", "EngineAdapter", "adapter_for", "recognize", "register"]

UNKNOWN = EngineAdapter()
ADAPTERS: dict[str, EngineAdapter] = {}  # by kind


def register(adapter: EngineAdapter) -> None:
    ADAPTERS[adapter.kind] = adapter


def adapter_for(kind: str) -> EngineAdapter:
    return ADAPTERS.get(kind, UNKNOWN)


def recognize(owner: str | None) -> EngineAdapter:
    """By the `owned_by` of the engine's /v1/models."""
    return next((adapter for adapter in ADAPTERS.values() if owner in adapter.owners), UNKNOWN)


register(VllmAdapter())
register(SglangAdapter())
