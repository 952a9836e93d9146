"""The simulated engine's HTTP routes."""

import contextlib
import time
import uuid
from typing import Self

import msgspec
import prometheus_client
import zmq
from aiohttp import web
from aiohttp.typedefs import Handler

from kvatlas import SetupError
from kvatlas_sim.engine.completions import Json, RefusedError
from kvatlas_sim.engine.dialects import Sglang
from kvatlas_sim.engine.inference import Inference
from kvatlas_sim.engine.metrics import Metrics
from kvatlas_sim.engine.rank import Rank
from kvatlas_sim.engine.settings import EngineSettings


class Engine:
    """Serves inside `async with`. Leaving is as abrupt as a crash."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.url = settings.url
        self.ranks = [Rank(settings, number) for number in range(settings.ranks)]
        self._weight_version = "default"
        self._started = time.time()
        self._opened = contextlib.AsyncExitStack()
        self.app = web.Application(middlewares=[self._guard], client_max_size=64 << 20)
        self.app.on_response_prepare.append(_name_request)
        self.inference = Inference(settings, self.ranks)
        self.app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._models),
                web.post("/update_weight_version", self._update_weight_version),
                *self.inference.routes(),
            ]
        )
        if settings.dialect == "sglang":
            self.app.router.add_get("/server_info", self._server_info)
            self.app.router.add_get("/model_info", self._weight_info)
            self.app.router.add_post("/flush_cache", self._flush)
        else:
            self.app.router.add_get("/kv_event_sources", self._event_sources)
            self.app.router.add_get("/weight_info", self._weight_info)
            self.app.router.add_post("/reset_prefix_cache", self._reset)
            if settings.told_release:
                self.app.router.add_get("/version", self._release)

    async def __aenter__(self) -> Self:
        runner = web.AppRunner(
            self.app, access_log=None, handler_cancellation=True, shutdown_timeout=0.001
        )
        await runner.setup()
        self._opened.push_async_callback(runner.cleanup)
        for rank in self.ranks:
            self._opened.callback(rank.publisher.close)
        try:
            for rank in self.ranks:
                rank.publisher.open()
            await web.TCPSite(runner, self.settings.host, self.settings.port).start()
        except (OSError, zmq.ZMQError) as error:
            await self._opened.aclose()
            raise SetupError(f"the simulated engine cannot listen: {error}") from error
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key = self.settings.api_key
        guarded = key is not None and request.path.startswith("/v1")
        if guarded and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            return await handler(request)
        except (msgspec.DecodeError, UnicodeError) as error:
            return web.json_response(RefusedError(str(error)).body, status=400)
        except RefusedError as refusal:
            later = {"Retry-After": "1"} if refusal.status == 429 else None
            return web.json_response(refusal.body, status=refusal.status, headers=later)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        page = prometheus_client.generate_latest(Metrics(self.settings, self.ranks, self._started))
        return web.Response(body=page, content_type="text/plain", charset="utf-8")

    async def _models(self, _: web.Request) -> web.Response:
        base, names = self.settings.model, self.settings.served_names
        cards: list[Json] = [
            {
                "id": name,
                "object": "model",
                "created": int(self._started),
                "owned_by": self.settings.dialect,
                "root": (self.settings.tokenizer if name in names else None) or name,
                "parent": None if name in names else base,
                "max_model_len": self.settings.longest_request if name in names else None,
                "permission": [],
            }
            for name in [*names, *self.settings.adapters]
        ]
        return web.json_response({"object": "list", "data": cards})

    async def _event_sources(self, _: web.Request) -> web.Response:
        publishing = self.ranks if self.settings.events else []
        return web.json_response({n: r.publisher.describe() for n, r in enumerate(publishing)})

    async def _release(self, _: web.Request) -> web.Response:
        return web.json_response({"version": self.settings.told_release})

    async def _server_info(self, _: web.Request) -> web.Response:
        return web.json_response(Sglang(self.settings).server_info())

    async def _weight_info(self, _: web.Request) -> web.Response:
        return web.json_response({"weight_version": self._weight_version})

    async def _update_weight_version(self, http: web.Request) -> web.Response:
        update = msgspec.json.decode(await http.read(), type=_VersionUpdate)
        self._weight_version = update.new_version
        return web.json_response({"success": True, "new_version": update.new_version})

    async def _reset(self, _: web.Request) -> web.Response:
        cleared = [rank.pool.clear() for rank in self.ranks]
        return web.json_response({"success": all(cleared)})

    async def _flush(self, _: web.Request) -> web.Response:
        cleared = [rank.pool.clear() for rank in self.ranks]
        return web.Response(status=200 if all(cleared) else 400)


class _VersionUpdate(msgspec.Struct):
    new_version: str


async def _name_request(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["X-Request-Id"] = request.headers.get("X-Request-Id") or uuid.uuid4().hex
