"""The simulated engine's HTTP routes."""

import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Self

import msgspec
import prometheus_client
import zmq
from aiohttp import web
from aiohttp.typedefs import Handler

from kvatlas import SetupError
from kvatlas_sim.engine.blocks import Adapter, Sequence
from kvatlas_sim.engine.completions import Completion, Json, RefusedError, Request
from kvatlas_sim.engine.metrics import Metrics
from kvatlas_sim.engine.rank import Rank
from kvatlas_sim.engine.settings import EngineSettings

RANK_HEADER = "X-data-parallel-rank"


class Engine:
    """Serves on loopback inside `async with`. Leaving is as abrupt as a crash."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.url = f"http://127.0.0.1:{settings.port}"
        self.ranks = [Rank(settings, number) for number in range(settings.ranks)]
        self._adapters = {name: Adapter(n, name) for n, name in enumerate(settings.adapters, 1)}
        self._weight_version = "default"
        self._started = time.time()
        self._opened = contextlib.AsyncExitStack()
        self.app = web.Application(middlewares=[self._guard], client_max_size=64 << 20)
        self.app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._models),
                web.get("/kv_event_sources", self._event_sources),
                web.get("/weight_info", self._weight_info),
                web.post("/update_weight_version", self._update_weight_version),
                web.post("/reset_prefix_cache", self._reset),
                web.post("/tokenize", self._tokenize),
                web.post("/v1/completions", self._complete),
                web.post("/v1/chat/completions", self._complete),
            ]
        )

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
            await web.TCPSite(runner, "127.0.0.1", self.settings.port).start()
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
            return web.json_response(refusal.body, status=refusal.status)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        page = prometheus_client.generate_latest(Metrics(self.settings, self.ranks, self._started))
        return web.Response(body=page, content_type="text/plain", charset="utf-8")

    async def _models(self, _: web.Request) -> web.Response:
        base = self.settings.model
        cards: list[Json] = [
            {
                "id": name,
                "object": "model",
                "created": int(self._started),
                "owned_by": "vllm",
                "root": name,
                "parent": None if name == base else base,
                "max_model_len": self.settings.longest_request if name == base else None,
                "permission": [],
            }
            for name in [base, *self._adapters]
        ]
        return web.json_response({"object": "list", "data": cards})

    async def _event_sources(self, _: web.Request) -> web.Response:
        publishing = self.ranks if self.settings.events else []
        return web.json_response({n: r.publisher.describe() for n, r in enumerate(publishing)})

    async def _weight_info(self, _: web.Request) -> web.Response:
        return web.json_response({"weight_version": self._weight_version})

    async def _update_weight_version(self, http: web.Request) -> web.Response:
        update = msgspec.json.decode(await http.read(), type=_VersionUpdate)
        self._weight_version = update.new_version
        return web.json_response({"success": True, "new_version": update.new_version})

    async def _reset(self, _: web.Request) -> web.Response:
        cleared = [rank.pool.clear() for rank in self.ranks]
        return web.json_response({"success": all(cleared)})

    async def _tokenize(self, http: web.Request) -> web.Response:
        request = await self._read(http)
        if isinstance(request.prompt, list):
            raise RefusedError("The field `prompt` must be a string.", param="prompt")
        tokens = request.tokens(chat=request.prompt is None)
        longest = self.settings.longest_request
        return web.json_response(
            {"count": len(tokens), "max_model_len": longest, "tokens": tokens, "token_strs": None}
        )

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        request = await self._read(http)
        if request.stream_options and not request.stream:
            message = "Stream options can only be defined when `stream=True`."
            raise RefusedError(message, param="stream_options")
        chat = http.path == "/v1/chat/completions"
        completion = Completion(
            request, chat, self.settings.reply_tokens, self.settings.longest_request
        )
        adapter = self._adapters.get(request.model or "")
        sequence = Sequence(list(completion.prompt), request.cache_salt, adapter)
        generating = self._choose_rank(http).generate(sequence, completion.reply)
        async with contextlib.aclosing(generating):
            if request.stream:
                return await _stream(http, completion, generating)
            cached_tokens = [cached async for cached in generating]
            return web.json_response(completion.whole(cached_tokens[0]))

    async def _read(self, http: web.Request) -> Request:
        request = msgspec.json.decode(await http.read(), type=Request)
        request.model = request.model or self.settings.model
        if request.model != self.settings.model and request.model not in self._adapters:
            raise RefusedError(f"The model `{request.model}` does not exist.", 404, "model")
        return request

    def _choose_rank(self, http: web.Request) -> Rank:
        try:
            number = int(http.headers[RANK_HEADER])
        except (KeyError, ValueError):
            return min(self.ranks, key=lambda rank: rank.counts.running + rank.counts.waiting)
        if not 0 <= number < len(self.ranks):
            span = f"[0, {len(self.ranks)})"
            raise RefusedError(f"data_parallel_rank {number} is out of range {span}.")
        return self.ranks[number]


class _VersionUpdate(msgspec.Struct):
    new_version: str


async def _stream(
    http: web.Request, completion: Completion, generating: AsyncGenerator[int]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)  # As with vLLM, the headers do not wait for the prefill.
        position = 0
        async for cached_tokens in generating:
            for chunk in completion.chunks(position, cached_tokens):
                await response.write(b"data: %b\n\n" % msgspec.json.encode(chunk))
            position += 1
        await response.write_eof(b"data: [DONE]\n\n")
    return response
