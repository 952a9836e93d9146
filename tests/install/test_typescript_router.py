"""The example in TypeScript, against a real server."""

import json

import pytest

from tests.gateway.rig import bookings
from tests.install.test_manual import CHECKOUT
from tests.support.engines import Fleet, fetch
from tests.support.processes import accepts_connections, free_port, wait_until

PROGRAM = CHECKOUT / "examples/typescript-router/dist/router.js"


@pytest.mark.skipif(not PROGRAM.exists(), reason="needs `make typescript-router`")
def test_it_routes_by_prefix_reports_and_fails_open(processes):
    def complete(**body):
        body = {"model": "sim", "prompt": list(range(100, 400)), "max_tokens": 1} | body
        status, text = fetch(f"http://127.0.0.1:{port}/v1/completions", body)
        return json.loads(text)["usage"]["prompt_tokens_details"] if status == 200 else status

    with Fleet(processes, 3) as fleet:
        processes.program("node", PROGRAM, fleet.server.address, port := free_port())
        wait_until(lambda: accepts_connections(f"127.0.0.1:{port}"))
        assert complete() == {"cached_tokens": 0}
        fleet.settle()
        assert [complete() for _ in range(3)] == [{"cached_tokens": 288}] * 3
        assert complete(cache_salt="another") == {"cached_tokens": 0}
        wait_until(lambda: bookings(fleet) == 0)
        assert (complete(model="unknown"), complete(prompt="text")) == (404, 400)
        fleet.server.kill()
        for engine in fleet.engines:
            engine.requests.clear()
        assert all(isinstance(complete(), dict) for _ in range(3))
        assert [len(engine.completions) for engine in fleet.engines] == [1, 1, 1]
