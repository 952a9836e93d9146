"""Two independent clusters of real processes."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from aiohttp import web

from kvatlas_gateway.peers import wire
from tests.gateway.rig import Caller, new_text, seen_by, user
from tests.support.engines import Fleet, SimulatedEngine
from tests.support.processes import free_address, run_kvatlas, wait_until

CHAT = "/v1/chat/completions"


def key_of(tenant):
    return f"{tenant}-key-of-sixteen-letters"


class Site:
    """A cluster whose gateway has the tenants a, b and neighbour."""

    def __init__(self, processes, stack, name, **engine):
        self._processes, self.name = processes, name
        self.fleet = stack.enter_context(Fleet(processes, 1, secret=f"{name}'s secret", **engine))
        self.gateway, self.metrics = Caller(free_address()), free_address()
        self.gateway.metrics_url = f"http://{self.metrics}/metrics"
        (self.node,) = (node.node for node in self.fleet.client.nodes("sim"))

    def start(self, *peer_urls):
        keys, our_key = (self._processes.folder / name for name in ("keys", "our-key"))
        keys.write_text("".join(f"{name} {key_of(name)}\n" for name in ("a", "b", "neighbour")))
        our_key.write_text(key_of("neighbour"))
        flags = ["--server", self.fleet.server.address, "--listen", self.gateway.address]
        flags += ["--http", self.metrics, "--api-keys-file", keys, "--max-wait-s", 30]
        for url in peer_urls:
            flags += ["--peer", f"other={url}", "--peer-key-file", f"other={our_key}"]
        self.process = self._processes.kvatlas("gateway", *flags, env=self.fleet.env)
        self.gateway.wait_until_ready()

    def command(self, line):
        assert run_kvatlas(*line.split(), "--server", self.fleet.server.address).returncode == 0

    def ask(self, text, tenant="a", **fields):
        """The headers, and the reply's text."""
        headers, reply = self.gateway.chat(text, key_of(tenant), **fields)
        if fields.get("stream"):
            return headers, "".join(chunk.choices[0].delta.content for chunk in reply)
        return headers, reply.choices[0].message.content

    def offers(self, result):
        return self.gateway.metric("peer_offers_total", result=result)

    @contextlib.contextmanager
    def backlog(self):
        """The server takes its one node to be busy for a minute, though the engine is idle."""
        self.command("pool set --model sim --admission off")
        with self.fleet.client.place("sim", range(600_000), stream=True, lease_s=600) as booked:
            yield
            booked.cancel()

    def wait_until_forwarding(self):
        wait_until(lambda: "x-kvatlas-peer" in self.ask(new_text())[0])


@pytest.fixture
def sites(processes):
    with contextlib.ExitStack() as stack:
        yield lambda name, **engine: Site(processes, stack, name, **engine)


@pytest.fixture
def pair(sites):
    home, away = sites("home"), sites("away")
    away.start(home.gateway.url)
    home.start(away.gateway.url)
    return home, away


def test_only_what_may_leave_does_and_our_tenants_share_no_cache_there(pair):
    home, away = pair
    with home.backlog():
        home.wait_until_forwarding()
        text, cached = new_text(600), []
        for tenant, stream in (("a", False), ("a", True), ("b", True)):
            headers, said = home.ask(text, tenant, stream=stream, user="u-17")
            assert (headers["x-kvatlas-peer"], headers["x-kvatlas-node"]) == ("other", away.node)
            assert len(said.split()) == 16
            cached.append(int(headers["x-kvatlas-cached-tokens"]))
            away.fleet.settle()
        assert cached == [0, 592, 0]
        assert not any("user" in seen.body for seen in seen_by(away.fleet, text))
        assert len({seen.body["cache_salt"] for seen in seen_by(away.fleet, text)}) == 2

        asked = away.gateway.metric("tenant_requests_total", tenant="neighbour")
        home.command("tenant set a --keep-at-home")
        assert "x-kvatlas-peer" not in home.ask(text)[0]
        stored = home.gateway.openai.with_options(api_key=key_of("b")).responses
        assert (
            "x-kvatlas-peer" not in stored.with_raw_response.create(model="sim", input="x").headers
        )
        home.command("pool set --model sim --keep-at-home")
        assert "x-kvatlas-peer" not in home.ask(text, "b")[0]
        assert away.gateway.metric("tenant_requests_total", tenant="neighbour") == asked


def test_nothing_leaves_an_idle_home_and_two_busy_clusters_do_not_loop(pair):
    home, away = pair
    with away.backlog():
        away.wait_until_forwarding()
    assert not any("x-kvatlas-peer" in home.ask(new_text(1_000))[0] for _ in range(5))
    assert home.gateway.metric("peer_offers_total") == 0
    with home.backlog(), away.backlog(), away.backlog():
        forwarded = away.gateway.metric("peer_offers_total")
        wait_until(
            lambda: "x-kvatlas-peer" not in home.ask(new_text())[0] and home.offers("declined")
        )
        assert away.gateway.metric("peer_offers_total") == forwarded


def test_each_sides_limits_hold_for_a_forwarded_request(pair):
    home, away = pair
    with home.backlog():
        home.wait_until_forwarding()
        away.command("tenant set neighbour --requests-per-min 2")
        home.command("tenant set b --requests-per-min 3")
        answers = [home.ask(new_text(), "b")[0] for _ in range(3)]
        assert ["x-kvatlas-peer" in headers for headers in answers] == [True, True, False]
        assert answers[0]["x-ratelimit-remaining-requests"] == "2"
        with pytest.raises(openai.RateLimitError):
            home.ask(new_text(), "b")


def test_a_pool_that_cannot_serve_borrows_the_same_version_only(pair):
    home, away = pair
    home.command(f"node drain {home.node}")
    wait_until(lambda: "it answers again" in home.process.log or home.ask("Hello"))
    assert home.ask("Hello")[0]["x-kvatlas-peer"] == "other"
    away.command("version move v2 --flushed --model sim")
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(home.ask, text := new_text())
        wait_until(lambda: home.fleet.server.metric("kvatlas_held_requests"))
        home.command(f"node undrain {home.node}")
        assert "x-kvatlas-peer" not in asking.result()[0] and not seen_by(away.fleet, text)


@pytest.mark.parametrize("end", ["kill", "freeze"])
def test_requests_that_a_dead_peer_had_not_started_come_home(pair, end):
    (home, away), arrived = pair, threading.Semaphore(0)

    async def hold(seen, _):
        if seen.path == CHAT:
            arrived.release()
            await asyncio.sleep(60)

    with home.backlog(), ThreadPoolExecutor() as threads:
        home.wait_until_forwarding()
        away.fleet.engines[0].before = hold
        asking = [threads.submit(home.ask, new_text(), stream=stream) for stream in (True, False)]
        assert all(arrived.acquire(timeout=20) for _ in asking)
        getattr(away.process, end)()
        for headers, said in [each.result() for each in asking] + [home.ask(new_text())]:
            assert "x-kvatlas-peer" not in headers and len(said.split()) == 16
        assert home.offers("failed") == 2


@pytest.mark.parametrize("lie", ["stalls", "other weights", "declines slowly", "no reply"])
def test_a_lying_peer_costs_one_bounded_wait(sites, lie):
    async def models(_):
        return web.json_response({"versions": {"sim": ["default"]}})

    async def answer(_):
        await asyncio.sleep({"stalls": 60, "declines slowly": 2.3}.get(lie, 0))
        version = {"X-Kvatlas-Version": "v0" if lie == "other weights" else "default"}
        status = wire.DECLINED if lie == "declines slowly" else 200
        return web.Response(status=status, text="<html>", headers=version)

    home = sites("home", prefill_s_per_token=1e-4)
    with SimulatedEngine() as liar:
        liar.answers |= {wire.MODELS_PATH: models, CHAT: answer}
        home.start(liar.url)
        home.command("pool set --model sim --admission off")

        def behind_a_queue():
            with home.fleet.client.place("sim", range(8_000), stream=True):
                headers, _ = home.ask(user(new_text()), stream=lie == "stalls")
            assert "x-kvatlas-peer" not in headers
            return home.offers("failed")

        wait_until(behind_a_queue)
        assert behind_a_queue() == 1
