"""Simulated engines in a background thread, and whole fleets around them."""

import asyncio
import contextlib
import json
import threading
import urllib.error
import urllib.request
from collections import deque
from typing import NamedTuple

import uvloop
from aiohttp import web

import kvatlas
from kvatlas_sim.engine import Engine, EngineSettings
from tests.support.processes import free_port, wait_until

IN_STEP = ("ready", "incomplete", "draining", "stale")

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, body=None, headers=None):
    """GET, or POST `body` as JSON. Returns the status and the text of the reply."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"} | (headers or {})
    try:
        reply = _direct.open(urllib.request.Request(url, data, headers), timeout=100)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def free_endpoint(ranks=1):
    """A tcp:// endpoint with a free port for each rank."""
    while True:
        ports = [free_port() for _ in range(ranks)]
        if ports[-1] - ports[0] == ranks - 1:
            return f"tcp://127.0.0.1:{ports[0]}"


class Seen(NamedTuple):
    path: str
    headers: dict  # Names in any case match.
    body: dict | None


class SimulatedEngine:
    """Takes the fields of EngineSettings. It runs from its creation until `stop()`.

    By default the engine connects its events, so that a subscriber binds `settings.events`.
    """

    def __init__(self, **settings):
        ranks = settings.get("ranks", 1)
        endpoints = {"events": free_endpoint(ranks), "replay": free_endpoint(ranks)}
        self.settings = EngineSettings(**{"port": free_port()} | endpoints | settings)
        self.url = self.settings.url
        self.requests = deque(maxlen=1000)  # The last POSTs, as Seen.
        self.failures = {}  # Paths to answer with an error: {"/tokenize": 500}.
        self.answers = {}  # Paths that an async function of the request answers instead.
        self.before = None  # An async function of (Seen, request), awaited before each POST.
        self.start()

    def start(self):
        """Start again after `stop()`: on the same ports, with an empty cache."""
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._engine = Engine(self.settings)
        self._engine.app.middlewares.insert(0, self._observe)
        self._run(self._engine.__aenter__())

    def stop(self):
        """Drop every connection, as a crash would."""
        if self._thread.is_alive():
            self._run(self._engine.__aexit__())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def also_listen(self, port, tls):
        """On a second port, with this SSL context."""

        async def listen():
            runner = web.AppRunner(self._engine.app, access_log=None, shutdown_timeout=0.001)
            await runner.setup()
            self._engine._opened.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()

        self._run(listen())

    def load_adapter(self, name):
        settings = self._engine.settings
        object.__setattr__(settings, "adapters", (*settings.adapters, name))

    @property
    def completions(self):
        return [seen for seen in list(self.requests) if seen.path.endswith("/completions")]

    @property
    def aborts(self):
        return sum(rank.counts.aborted for rank in self._engine.ranks)

    @property
    def in_flight(self):
        return sum(rank.counts.running + rank.counts.waiting for rank in self._engine.ranks)

    @property
    def kv_transfers(self):
        return self._engine.inference.kv_transfers

    def counts(self, rank=0):
        return self._engine.ranks[rank].counts

    def last_sequence(self, rank=0):
        """The number of the last batch published, or None."""
        return self._engine.ranks[rank].publisher.last_sequence

    def post(self, path, body=b"", headers=None):
        """The JSON reply to a request that must succeed."""
        key = {"Authorization": f"Bearer {self.settings.api_key}"} if self.settings.api_key else {}
        status, text = fetch(self.url + path, body, key | (headers or {}))
        assert status == 200, text
        return json.loads(text)

    def prefill(self, tokens, rank=0, **fields):
        """Run a prompt for one token of output, and return its cached tokens."""
        body = {"prompt": list(tokens), "max_tokens": 1} | fields
        reply = self.post("/v1/completions", body, {"X-data-parallel-rank": str(rank)})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    @web.middleware
    async def _observe(self, request, handler):
        if answer := self.answers.get(request.path):
            return await answer(request)
        if request.method == "POST":
            body = None
            with contextlib.suppress(ValueError):
                body = json.loads(await request.read())
            self.requests.append(Seen(request.path, request.headers, body))
            if self.before:
                await self.before(self.requests[-1], request)
        if status := self.failures.get(request.path):
            error = {"message": "Failing as told.", "type": "InternalServerError", "code": status}
            return web.json_response({"error": error}, status=status)
        return await handler(request)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Fleet:
    """A real server, and simulated engines that each have a real agent. Use it in `with`.

    It is ready once the server has heard of every node. `settings` go to each SimulatedEngine.
    """

    def __init__(self, processes, size=2, *, server=None, agent_flags=(), secret=None, **settings):
        self._processes = processes
        self._agent_flags = agent_flags
        self._settings = settings
        self.secret = (secret or "").encode()
        self.env = {"KVATLAS_KEY_SECRET": secret} if secret else {}
        self.model = settings.get("model", EngineSettings.model)
        self.engines, self.agents = [], []
        self.server = server or processes.server(env=self.env)
        self.client = kvatlas.Client(self.server.address, secret=secret)
        for _ in range(size):
            self.start_engine()
        self.settle()

    def add_engine(self, **settings):
        engine = self.start_engine(**settings)
        self.settle()
        return engine

    def engine_of(self, node):
        """The engine behind a node id, such as a placement's."""
        (url,) = (s.endpoint for s in self.client.nodes(self.model) if s.node == node)
        return next(engine for engine in self.engines if engine.url == url)

    def settle(self, *engines):
        """Wait until the server's answers reflect all that these engines, or all, published."""

        def reflected(engine):
            statuses = self.client.nodes(engine.settings.model)
            heard = [s for s in statuses if s.endpoint == engine.url and s.state in IN_STEP]
            return len(heard) == engine.settings.ranks and all(
                engine.last_sequence(s.dp_rank or 0) in (None, s.engine_sequence) for s in heard
            )

        wait_until(
            lambda: all(map(reflected, engines or self.engines)),
            timeout=60,
            retry_on=kvatlas.KvatlasError,
        )

    def start_engine(self, agent_flags=(), **settings):
        """Without waiting for the server to hear of it."""
        engine = SimulatedEngine(**self._settings | settings)
        self.engines.append(engine)
        folder = self._processes.folder / f"agent-{engine.settings.port}"
        flags = ["--server", self.server.address, "--engine-url", engine.url, "--data-dir", folder]
        flags += [*self._agent_flags, *agent_flags]
        self.agents.append(self._processes.kvatlas("agent", *flags, env=self.env))
        return engine

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        for engine in self.engines:
            engine.stop()
