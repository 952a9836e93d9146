"""An engine whose every answer and event a test writes by hand, and a pool of them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kvatlas import Client, KvatlasError
from tests.support.processes import free_port, wait_until
from tests.support.publisher import Publisher


def cards(*names, context=4096, owner="vllm", adapters=None):
    """The answer of /v1/models. `adapters` gives each one's path."""
    bases = [{"id": name, "owned_by": owner, "max_model_len": context} for name in names]
    added = [{"id": a, "parent": names[0], "root": path} for a, path in (adapters or {}).items()]
    return {"data": bases + added}


def connector(name, options):
    """The answer of vLLM's /server_info."""
    config = {"kv_connector": name, "kv_connector_extra_config": options}
    return {"vllm_config": {"kv_transfer_config": config}}


class ScriptedEngine:
    """A vLLM, until `routes` says otherwise. A route answers with JSON, text or just a status."""

    def __init__(self, *names, context=4096, ranks=(0,), buffer=100):
        self.publishers = {rank: Publisher(buffer=buffer) for rank in ranks}
        self.send = self.publishers[ranks[0]].send
        sources = {
            rank: {"publisher": "zmq", "endpoint": p.events, "replay_endpoint": p.replay}
            for rank, p in self.publishers.items()
        }
        self.routes = routes = {
            "/health": 200,
            "/v1/models": cards(*names, context=context),
            "/kv_event_sources": sources,
        }
        self.keys = {}  # The API key that each of these paths demands.
        engine = self
        self.asked = asked = []
        self.posted = posted = []  # The headers and the body of each POST.

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                answer = routes.get(path := self.path.partition("?")[0], 404)
                asked.append(path)
                if (key := engine.keys.get(path)) and self.headers[
                    "Authorization"
                ] != f"Bearer {key}":
                    answer = 401
                body = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
                self.send_response(answer if isinstance(answer, int) else 200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                posted.append((self.headers, body and json.loads(body)))
                self.do_GET()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", free_port()), Handler)
        self._http.handle_error = lambda *_: None  # An agent may be killed in mid-request.
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        for publisher in self.publishers.values():
            publisher.stop()


class ScriptedPool:
    def __init__(self, processes, servers, model="m"):
        self._processes, self._servers, self.model = processes, servers, model
        self.client = processes.closing(Client(servers, timeout_s=30))

    def engine(self, *names, **options):
        return self._processes.closing(ScriptedEngine(*names or [self.model], **options))

    def sglang(self, **info):
        """`info` goes into its /server_info."""
        engine = self.engine()
        sockets = engine.publishers[0]
        events = {"publisher": "zmq", "endpoint": sockets.events, "replay_endpoint": sockets.replay}
        engine.routes |= {
            "/v1/models": cards(self.model, owner="sglang"),
            "/server_info": {"kv_events_config": json.dumps(events)} | info,
            "/model_info": {"weight_version": "v1", "disaggregation_mode": "null"},
            "/flush_cache": 200,
        }
        return engine

    def attach(self, *flags, **engines):
        """Start one agent for these engines, each under its node id."""
        named = [f for node, e in engines.items() for f in ("--node", node, "--engine-url", e.url)]
        folder = self._processes.folder / f"agent-{'-'.join(engines)}"
        return self._processes.kvatlas(
            "agent", "--server", self._servers, "--data-dir", folder, *named, *flags
        )

    def wait(self, node, reason="", **fields):
        """Until a node's status has these fields, and its reason these words."""

        def status():
            found = [each for each in self.client.nodes(self.model) if each.node == node]
            assert found and {name: getattr(found[0], name) for name in fields} == fields, found
            assert reason in found[0].reason, found
            return found[0]

        return wait_until(status, retry_on=(KvatlasError, AssertionError))

    def cached(self, tokens, **namespace):
        overlaps = self.client.overlap(self.model, tokens, **namespace)
        return {node: found.cached_tokens for node, found in overlaps.items()}
