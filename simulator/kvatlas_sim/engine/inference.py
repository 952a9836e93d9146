"""The simulated engine's routes that read prompts."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from functools import partial

import msgspec
from aiohttp import web

from kvatlas import InvalidRequestError
from kvatlas.text import Tokenizer
from kvatlas_sim.engine import formats, kv_transfers, language
from kvatlas_sim.engine.blocks import Adapter, Sequence
from kvatlas_sim.engine.completions import Completion, CompletionRequest, Json, RefusedError
from kvatlas_sim.engine.dialects import Sglang, Vllm
from kvatlas_sim.engine.formats import ApiFormat
from kvatlas_sim.engine.rank import Rank
from kvatlas_sim.engine.settings import EngineSettings

RANK_HEADER = "X-data-parallel-rank"
_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"


class Inference:
    def __init__(self, settings: EngineSettings, ranks: list[Rank]) -> None:
        self._settings = settings
        self._ranks = ranks
        self._dialect = (Sglang if settings.dialect == "sglang" else Vllm)(settings)
        self._adapters = {name: Adapter(n, name) for n, name in enumerate(settings.adapters, 1)}
        # Like a real engine, it remembers no earlier turn.
        self._tokenizer = (
            Tokenizer(settings.tokenizer, memory_mib=0) if settings.tokenizer else None
        )
        self._responses = formats.Responses()
        self.kv_transfers = kv_transfers.KvTransfers(settings)

    def routes(self) -> Iterator[web.RouteDef]:
        served: dict[str, ApiFormat] = {
            _CHAT: formats.Completions(chat=True),
            _TEXT: formats.Completions(chat=False),
            "/v1/messages": formats.Messages(),
            "/v1/responses": self._responses,
        }
        if self._settings.dialect == "sglang":
            served["/generate"] = formats.Generate()
        for path, style in served.items():
            yield web.post(path, partial(self._complete, style))
            if self._settings.render_routes:
                yield web.post(f"{path}/render", partial(self._render, style))
        yield web.post("/tokenize", self._tokenize)
        yield web.post("/detokenize", self._detokenize)
        yield web.post("/v1/messages/count_tokens", self._count_tokens)
        yield web.get("/v1/responses/{id}", self._show_response)
        yield web.post("/v1/embeddings", self._embed)
        yield web.post("/v1/rerank", self._rerank)
        yield web.post("/v1/score", self._score)
        yield web.post(kv_transfers.ROUTE, self.kv_transfers.serve)

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await _json(http)
        if isinstance(body.get("prompt"), list):
            raise RefusedError("The field `prompt` must be a string.", param="prompt")
        style = formats.Completions(chat=body.get("prompt") is None)
        _, tokens = self._read(style, body, tokenizing=True)
        longest = self._settings.longest_request
        reply = {"count": len(tokens), "max_model_len": longest, "tokens": tokens}
        return _reply(reply | {"token_strs": None})

    async def _detokenize(self, http: web.Request) -> web.Response:
        text = language.detokenize(msgspec.convert((await _json(http)).get("tokens"), list[int]))
        return _reply({"text" if self._settings.dialect == "sglang" else "prompt": text})

    async def _render(self, style: ApiFormat, http: web.Request) -> web.Response:
        request, tokens = self._read(style, await _json(http))
        rendered = {"request_id": "render", "token_ids": tokens, "model": request.model}
        return _reply(rendered if style.chat else [rendered])

    async def _count_tokens(self, http: web.Request) -> web.Response:
        _, tokens = self._read(formats.Messages(), await _json(http))
        return _reply({"input_tokens": len(tokens)})

    async def _show_response(self, http: web.Request) -> web.Response:
        return _reply(self._responses.find(http.match_info["id"])[1])

    async def _embed(self, http: web.Request) -> web.Response:
        texts = _texts(await _json(http), "input")
        data = [{"index": n, "embedding": language.embed(text)} for n, text in enumerate(texts)]
        return _reply({"object": "list", "data": data} | _usage(texts))

    async def _rerank(self, http: web.Request) -> web.Response:
        scores, usage = _scores(await _json(http), "query", "documents")
        results = [{"index": n, "relevance_score": score} for n, score in enumerate(scores)]
        return _reply({"results": sorted(results, key=lambda r: -r["relevance_score"])} | usage)

    async def _score(self, http: web.Request) -> web.Response:
        scores, usage = _scores(await _json(http), "text_1", "text_2")
        return _reply({"data": [{"index": n, "score": s} for n, s in enumerate(scores)]} | usage)

    async def _complete(self, style: ApiFormat, http: web.Request) -> web.StreamResponse:
        settings = self._settings
        request, tokens = self._read(style, await _json(http))
        if request.stream_options and not request.stream:
            message = "Stream options can only be defined when `stream=True`."
            raise RefusedError(message, param="stream_options")
        if sum(map(_load, self._ranks)) >= settings.max_requests:
            raise RefusedError("The request queue is full.", 429)
        completion = Completion(
            request, tokens, style.chat, settings.reply_tokens, settings.longest_request
        )
        header = None if isinstance(style, formats.Generate) else http.headers.get(RANK_HEADER)
        number = self._choose_rank(self._dialect.rank_of(request, header))
        adapter = self._adapters.get(self._dialect.adapter_of(request) or "")
        sequence = Sequence(list(tokens), request.cache_salt, adapter)
        transferred = await self.kv_transfers.before_prefill(completion, number)
        generating = self._ranks[number].generate(sequence, completion.reply, transferred)
        async with contextlib.aclosing(generating):
            if request.stream:
                return await self._stream(http, style, completion, generating)
            cached_tokens = [cached async for cached in generating]
        whole = style.whole(completion, cached_tokens[0])
        return _reply(whole | self.kv_transfers.after_prefill(completion))

    async def _stream(
        self, http: web.Request, style: ApiFormat, completion: Completion, due: AsyncGenerator[int]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        with contextlib.suppress(ConnectionError), contextlib.ExitStack() as prefilling:
            await response.prepare(http)  # As with vLLM, the headers do not wait for the prefill.
            await response.write(style.prelude(completion))
            if self._settings.keep_alive_s:
                prefilling.callback(asyncio.create_task(self._keep_alive(response)).cancel)
            position = 0
            async for cached_tokens in due:
                prefilling.close()
                await response.write(style.events(completion, position, cached_tokens))
                position += 1
            await response.write_eof()
        return response

    async def _keep_alive(self, response: web.StreamResponse) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(self._settings.keep_alive_s)
                await response.write(b": keep-alive\n\n")

    def _read(
        self, style: ApiFormat, body: Json, tokenizing: bool = False
    ) -> tuple[CompletionRequest, list[int]]:
        try:
            body = style.read(body)
        except (AttributeError, KeyError, TypeError) as error:
            raise RefusedError(f"A field is missing or of the wrong type: {error}") from None
        request = msgspec.convert(body, CompletionRequest)
        request.model = request.model or self._settings.model
        self._dialect.adapter_of(request)
        self._dialect.settle(request, tokenizing=tokenizing)
        given = self._dialect.take_prompt_ids(request)
        if given and not self._settings.ignores_prompt_ids:
            return request, msgspec.convert(given, list[int])
        if not self._tokenizer:
            return request, request.tokens(style.chat)
        try:
            route = _CHAT if style.chat else _TEXT
            return request, list(self._tokenizer.encode(route, body, engine=self._settings.dialect))
        except InvalidRequestError as error:
            raise RefusedError(str(error)) from None

    def _choose_rank(self, asked: str | int | None) -> int:
        try:
            number = int("" if asked is None else asked)
        except ValueError:
            return self._ranks.index(min(self._ranks, key=_load))
        if not 0 <= number < len(self._ranks):
            span = f"[0, {len(self._ranks)})"
            raise RefusedError(f"data_parallel_rank {number} is out of range {span}.")
        return number


def _load(rank: Rank) -> int:
    return rank.counts.running + rank.counts.waiting


async def _json(http: web.Request) -> Json:
    return msgspec.json.decode(await http.read(), type=Json)


def _reply(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


def _texts(body: Json, name: str) -> list[str]:
    given = body.get(name)
    return [given] if isinstance(given, str) else msgspec.convert(given, list[str])


def _usage(texts: list[str]) -> Json:
    count = sum(len(language.split(text)) for text in texts)
    return {"usage": {"prompt_tokens": count, "total_tokens": count}}


def _scores(body: Json, one: str, others: str) -> tuple[list[float], Json]:
    query, texts = " ".join(_texts(body, one)), _texts(body, others)
    return [language.similarity(query, text) for text in texts], _usage([query, *texts])
