"""The adapter of a made-up engine. This folder and its last line are all that kvatlas needs."""

import msgspec

from kvatlas_engines import EngineAdapter, register
from kvatlas_engines.discovery import Gauge, Publisher


class About(msgspec.Struct):
    build: str
    events: str
    replay: str


class AcmeAdapter(EngineAdapter):
    kind = "acme"
    title = "Acme"
    owners = ("acme-inc",)
    gauges = {b"acme_active": Gauge.RUNNING}  # noqa: RUF012

    async def describe(self, engine, listed):
        about = await engine.read("/acme/about", About)
        publisher = Publisher(endpoint=about.events, replay_endpoint=about.replay)
        return listed._replace(release=about.build, publishers={0: publisher})

    def model_with_lora(self, base_model, lora):
        return f"{base_model}+{lora}"


register(AcmeAdapter())
