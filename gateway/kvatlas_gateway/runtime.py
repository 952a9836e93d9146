"""What the gateway and the picker both run: a pipeline, with its keys, metrics and upkeep."""

import asyncio
import contextlib
import gc
import logging
import sys
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from kvatlas import AsyncClient, SetupError
from kvatlas.node_list import NodeList
from kvatlas_gateway.access_log import AccessLog, RequestFacts
from kvatlas_gateway.bearer import Bearer
from kvatlas_gateway.config import MIB, RoutingConfig
from kvatlas_gateway.metrics import GatewayMetrics
from kvatlas_gateway.tenants import Tenants
from kvatlas_routing.engine_client import EngineClient, open_session
from kvatlas_routing.pipeline import Pipeline, PipelineSettings
from kvatlas_routing.recorder import Recorder
from kvatlas_routing.tokenize.sources import load_tokenizers

_UPKEEP_S = 1.0

log = logging.getLogger("kvatlas.gateway")


class Runtime(NamedTuple):
    pipeline: Pipeline
    tenants: Tenants
    engine_key: Bearer
    metrics: GatewayMetrics
    upkeep: list[Callable[[], None]]  # each is called every second
    access_log: AccessLog | None = None

    def account_for(self, facts: RequestFacts) -> None:
        """Call it once for each request, when it is over."""
        self.metrics.count_request(facts.tenant, facts.request, facts.status)
        if self.access_log:
            self.access_log.write(facts)


@contextlib.asynccontextmanager
async def open_runtime(
    config: RoutingConfig, engine_timeout_s: float = 600
) -> AsyncIterator[Runtime]:
    if config.api_keys_file and not config.secret:
        raise SetupError(
            "--api-keys-file needs a fleet secret, or a tenant's cache salt would follow from its "
            "name: make one with `openssl rand -hex 32`, and give it to every agent, server and "
            "router as --key-secret-file or KVATLAS_KEY_SECRET"
        )
    # By default, a thread that examines a large body holds up the event loop for 5 ms at a time.
    sys.setswitchinterval(0.0005)
    key = Bearer(config.engine_api_key, config.engine_api_key_file, "the engine API key")
    tenants, metrics = Tenants(config.api_keys_file), GatewayMetrics()
    async with contextlib.AsyncExitStack() as opened:
        access_log = None
        if config.access_log:
            access_log = opened.enter_context(contextlib.closing(AccessLog(config.access_log)))
        session = await opened.enter_async_context(open_session(config.engine_tls.context()))
        atlas = AsyncClient(
            config.servers, zone=config.zone, credentials=config.credentials, secret=config.secret
        )
        opened.push_async_callback(atlas.close)
        engines = EngineClient(session, lambda _: key.headers, engine_timeout_s)
        pipeline = Pipeline(_settings(config), atlas, engines, metrics)
        opened.push_async_callback(pipeline.close)

        def reload_keys() -> None:
            tenants.reload()
            metrics.bad_key_line.set(tenants.bad_line())

        upkeep = [reload_keys, key.reload, _outage_logger(pipeline.catalog.node_list)]
        opened.callback(asyncio.create_task(_repeat(upkeep)).cancel)
        gc.freeze()  # a body of many objects starts collections, which need not walk all of this
        yield Runtime(pipeline, tenants, key, metrics, upkeep, access_log)


def _settings(config: RoutingConfig) -> PipelineSettings:
    tokenizers, recorder = load_tokenizers(config.tokenizers), None
    if config.record:
        secret = config.secret or config.run_secret
        recorder = Recorder(config.record, int(config.record_mib * MIB), secret)
    return PipelineSettings(
        secret=config.secret,
        models=config.models,
        max_body_bytes=config.max_body_bytes,
        max_wait_s=config.max_wait_s,
        tokenizers=tokenizers,
        send_own_ids=config.send_own_ids,
        prestage_tokens_per_s=config.prestage_tokens_per_s,
        recorder=recorder,
    )


def _outage_logger(node_list: NodeList) -> Callable[[], None]:
    logged = False

    def log_once() -> None:
        nonlocal logged
        if (problem := node_list.why_unheard()) and not logged:
            log.warning("cannot list the nodes: %s", problem)
        logged = bool(problem)

    return log_once


async def _repeat(upkeep: list[Callable[[], None]]) -> None:
    while True:
        await asyncio.sleep(_UPKEEP_S)
        for step in upkeep:
            try:
                step()
            except Exception:
                log.exception("upkeep failed, and will be tried again")
