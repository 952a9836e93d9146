"""A gateway in a thread of the test's own process, and a stand-in for the semantic models."""

import asyncio
import contextlib
import http.server
import json
import re
import threading
import uuid
import zlib

import anthropic
import openai
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from kvatlas_gateway.config import GatewayConfig
from kvatlas_gateway.http.server import run
from tests.support.engines import fetch
from tests.support.processes import accepts_connections, free_address, wait_until

SECRET = "a fleet secret"


def new_text(words=100):
    """One that no cache has seen."""
    return " ".join([uuid.uuid4().hex, *(f"word{n}" for n in range(words))])


def user(text):
    return [{"role": "user", "content": text}]


def seen_by(fleet, text):
    """The completion requests that mention `text`, as the engines got them."""
    return [seen for e in fleet.engines for seen in e.completions if text in json.dumps(seen.body)]


@contextlib.contextmanager
def failing(engines, path, status):
    for engine in engines:
        engine.failures[path] = status
    try:
        yield
    finally:
        for engine in engines:
            engine.failures.clear()


def bookings(fleet):
    return sum(node.bookings for node in fleet.client.nodes(fleet.model))


class Caller:
    """The official client, pointed at a gateway."""

    def __init__(self, address, model="sim"):
        self.address, self.url, self.model = address, f"http://{address}", model
        self.metrics_url = f"{self.url}/metrics"
        http_client = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="unused", max_retries=0, http_client=http_client
        )

    def anthropic(self, key="unused"):
        http_client = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, http_client=http_client
        )

    def wait_until_ready(self):
        wait_until(lambda: fetch(f"{self.url}/readyz")[0] == 200, 60, OSError)

    def chat(self, messages, key="unused", headers=None, **fields):
        """The response's headers, and the completion or the stream."""
        messages = user(messages) if isinstance(messages, str) else messages
        completions = self.openai.with_options(api_key=key).chat.completions
        raw = completions.with_raw_response.create(
            **{"model": self.model} | fields, messages=messages, extra_headers=headers
        )
        return raw.headers, raw.parse()

    def layer(self, messages, **fields):
        """Which cache answers a deterministic request."""
        return self.chat(messages, **{"temperature": 0} | fields)[0]["x-kvatlas-cache"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(fetch(self.metrics_url)[1])
        samples = [s for f in families for s in f.samples if s.name == f"kvatlas_gateway_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


class Gateway(Caller):
    """Takes the fields of GatewayConfig. Use it in `with`."""

    def __init__(self, fleet, **settings):
        super().__init__(free_address(), fleet.model)
        http = free_address()
        self.metrics_url = f"http://{http}/metrics"
        settings = {"listen": self.address, "http": http, "secret": fleet.secret} | settings
        settings.setdefault("shutdown_timeout_s", 5)
        config = GatewayConfig(servers=[fleet.server.address], **settings)
        self._loop, self._stop = uvloop.new_event_loop(), asyncio.Event()
        running = run(config, self._stop)
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[running], daemon=True
        )
        self._thread.start()
        wait_until(lambda: fetch(f"http://{http}/readyz")[0] == 200, 60, OSError)
        wait_until(lambda: accepts_connections(self.address))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.openai.close()
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._loop.close()


class WordEmbeddings(http.server.ThreadingHTTPServer):
    """A text's vector counts its words, so their order and case make no difference.

    A text entails one whose words it has in the same order.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Embed)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.status, self.label = 200, "entailment"
        self.authorizations = {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Embed(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/predict":
            reply = [
                [{"label": self.server.label, "score": _entails(*p)}] for p in request["inputs"]
            ]
        else:
            vector = [0] * 512
            for word in _words(request["input"]):
                vector[zlib.crc32(word.encode()) % len(vector)] += 1
            reply = {"data": [{"embedding": vector}]}
        self.server.authorizations[self.path] = self.headers["Authorization"]
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def _words(text):
    return re.findall(r"\w+", text.lower())


def _entails(premise, hypothesis):
    left = iter(_words(premise))
    return 0.95 if all(word in left for word in _words(hypothesis)) else 0.1
