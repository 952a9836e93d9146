"""A stand-in for a vLLM 0.32 server: its cache, events, metrics and HTTP formats, and no model."""

from kvatlas_sim.engine.server import Engine
from kvatlas_sim.engine.settings import EngineSettings

__all__ = ["Engine", "EngineSettings"]
