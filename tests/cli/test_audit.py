"""`kvatlas audit` beside simulated engines, under traffic that it does not route."""

import json
import signal
import socket

import pytest

from tests.support.engines import SimulatedEngine, free_endpoint
from tests.support.listed_engines import bound_events
from tests.support.processes import free_port, run_kvatlas, wait_until


def prompt(number, blocks=20):
    """Its last token is in no whole block."""
    return [*range(1_000 * number, 1_000 * number + 16 * blocks), 7]


def start_engines(processes, count=2, **settings):
    engines = [SimulatedEngine(**bound_events() | settings) for _ in range(count)]
    for engine in engines:
        engine.close = engine.stop
    return [processes.closing(engine) for engine in engines]


def urls(engines):
    return [word for engine in engines for word in ("--engine-url", engine.url)]


def audit(processes, flags, traffic):
    """What it prints, when it is interrupted after the traffic."""
    process = processes.kvatlas("audit", *flags)
    wait_until(lambda: "Listening for 600 s.\n" in process.log, 60)
    traffic()
    process.popen.send_signal(signal.SIGINT)
    assert process.popen.wait(30) == 0, process.log
    return process.log.partition("Listening for 600 s.\n")[2]


def audit_as_json(processes, flags, traffic):
    printed = audit(processes, [*flags, "--json"], traffic)
    return json.loads(printed[printed.index("{\n") :])


def test_it_finds_what_round_robin_and_a_small_cache_waste_and_only_reads(processes):
    first, second = engines = start_engines(processes, blocks=65)
    first.prefill(prompt(1))
    first.requests.clear()
    first.failures["/health"] = 500  # which may make an engine generate

    def traffic():
        second.prefill(prompt(1))
        assert second.prefill(prompt(1)) == 320
        for number in (2, 3, 4, 5, 6, 2):
            assert first.prefill(prompt(number)) == 0

    prices = ["--prefill-tokens-per-s", "100", "--node-price-per-hour", "2"]
    report = audit_as_json(processes, [*urls(engines), *prices], traffic)
    (pool,) = report["pools"]
    assert (pool["prompt_tokens"], pool["cached_tokens"]) == (8 * 321, 320)
    assert (pool["cached_elsewhere_tokens"], pool["evicted_tokens"]) == (320, 320)
    assert pool["cache_tokens"] == 2 * 65 * 16 < pool["cache_tokens_to_keep_half"]
    assert pool["evicted"]["node_seconds"] == 3.2
    assert pool["evicted"]["cost_per_month"] == pytest.approx(3.2 / report["duration_s"] * 2 * 730)
    assert len(first.requests) + len(second.requests) == 8


def test_behind_a_warm_prefix_that_no_replay_reaches_it_still_finds_waste(processes, tmp_path):
    first, second = engines = start_engines(processes, replay=None)
    for engine in engines:
        engine.prefill(prompt(1))
    (listing := tmp_path / "engines.txt").write_text(f"{first.url}\n{second.url}\n")

    def traffic():
        for engine in engines:
            assert engine.prefill([*prompt(1)[:-1], *prompt(2)]) == 320

    (pool,) = audit_as_json(processes, [f"--discover=file:{listing}"], traffic)["pools"]
    assert pool["cached_elsewhere_tokens"] == 320
    assert "already warm" in pool["unseen"][0]


def test_it_leaves_the_port_that_an_engine_connects_to_for_an_agent(processes):
    first, second = engines = [
        start_engines(processes, 1, events=free_endpoint())[0] for _ in range(2)
    ]
    first.prefill(prompt(2))

    def traffic():
        with socket.create_server(("127.0.0.1", int(first.settings.events.rpartition(":")[2]))):
            first.prefill(prompt(1))
            second.prefill(prompt(1))

    (pool,) = audit_as_json(processes, urls(engines), traffic)["pools"]
    assert pool["cached_elsewhere_tokens"] == 320


def test_without_events_it_promises_nothing(processes):
    (engine,) = start_engines(processes, 1, events=None, replay=None)
    printed = audit(processes, urls([engine]), lambda: engine.prefill(prompt(1)))
    assert "the waste could not be measured" in printed


def test_the_table_and_the_page_keep_a_models_name_as_text(processes, tmp_path):
    engines = start_engines(processes, model="<b>m</b>")
    engines += start_engines(processes, 1, model="<b>m</b>", events=None, replay=None)

    def traffic():
        for engine in engines[:2]:
            engine.prefill(prompt(1))

    printed = audit(processes, [*urls(engines), "--html", tmp_path / "audit.html"], traffic)
    page = (tmp_path / "audit.html").read_text()
    for shown in (printed, page):
        assert "hit rate was 0%. Cache-aware routing could reach 50%." in shown
        assert "No KV events were heard from" in shown
    assert "<b>m</b>: 3 nodes" in printed
    assert "<b>" not in page
    assert "http" not in page.replace("http-equiv", "")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "either --engine-url or --discover"),
        ("--engine-url http://127.0.0.1:{port} --duration-s nan", "must be a positive number"),
        ("--engine-url http://127.0.0.1:{port} --html /no/such/page", "cannot be written"),
    ],
)
def test_a_mistake_is_named_before_it_listens(flags, cause):
    ended = run_kvatlas("audit", *flags.format(port=free_port()).split())
    assert ended.returncode == 1
    assert cause in ended.stderr
