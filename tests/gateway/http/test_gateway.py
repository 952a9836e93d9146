"""The command itself, and fleets that break."""

import sys

import openai
import pytest

from kvatlas import SetupError
from kvatlas_cli.main import load_command
from kvatlas_gateway.config import GatewayConfig, SemanticConfig
from kvatlas_gateway.response_cache.cache import Semantic
from tests.gateway.rig import Caller, Gateway, new_text, seen_by, user
from tests.support.engines import Fleet, fetch
from tests.support.processes import free_address, run_kvatlas, wait_until


def test_requests_succeed_with_the_server_killed(processes):
    secret = {"KVATLAS_ENGINE_API_KEY": "for-engines"}
    key_file = processes.folder / "engine-key"
    key_file.write_text("for-engines\n")
    agent_flags = ["--engine-api-key-file", key_file]
    with Fleet(
        processes, 1, agent_flags=agent_flags, ranks=2, adapters=("poet",), api_key="for-engines"
    ) as fleet:
        caller, text = Caller(free_address()), new_text()
        flags = ["--server", fleet.server.address, "--listen", caller.address, "--exact-cache"]
        process = processes.kvatlas("gateway", *flags, env=secret)
        caller.wait_until_ready()
        ranks = {node.node: str(node.dp_rank) for node in fleet.client.nodes("sim")}
        wait_until(lambda: caller.layer(text) == "exact")

        fleet.server.kill()
        wait_until(lambda: caller.layer(text) != "exact")
        used = set()
        for number in range(24):
            other = new_text()
            headers, stream = caller.chat(other, model=["sim", "poet"][number % 2], stream=True)
            assert list(stream)[-1].choices[0].finish_reason == "stop"
            assert headers["x-kvatlas-degraded"] == "true"
            rank = seen_by(fleet, other)[0].headers["X-data-parallel-rank"]
            assert rank == ranks[headers["x-kvatlas-node"]]
            used.add(rank)
        assert used == {"0", "1"}
        assert len(caller.openai.models.list().data) == 2
        assert fetch(f"{caller.url}/readyz")[0] == 200
        assert caller.metric("tokenize_failures_total") == 0

        fleet.server.start()
        wait_until(lambda: caller.layer(text) == "exact")
        assert process.stop() == 0


def test_a_crash_ends_an_inexact_stream_with_an_error_and_the_next_goes_elsewhere(processes):
    with (
        Fleet(processes, 2, decode_s_per_token=0.002) as fleet,
        Gateway(fleet, exact_cache=True) as gateway,
    ):
        text = new_text()
        endless = {"temperature": 0, "max_tokens": 30_000, "extra_body": {"ignore_eos": True}}
        headers, stream = gateway.chat(text, stream=True, frequency_penalty=1, **endless)
        crashed = headers["x-kvatlas-node"]
        for agent in fleet.agents:  # so that the server cannot know of the crash
            agent.freeze()
        fleet.engine_of(crashed).stop()
        with pytest.raises(openai.APIError, match=r"failed|ended early"):
            list(stream)
        assert gateway.metric("cache_bytes") == 0
        assert gateway.chat(text)[0]["x-kvatlas-node"] != crashed


def test_a_new_node_is_warmed_before_its_first_request(processes):
    with Fleet(processes, 1) as fleet, Gateway(fleet) as gateway:
        system = [{"role": "system", "content": new_text(2000)}]
        staying = {"prompt_cache_key": "a session, which keeps to the first node"}
        for _ in range(8):
            gateway.chat(system + user(new_text(5)), **staying)
            fleet.settle()  # a prefix counts as reused only once the server knows a holder
        newcomer = fleet.add_engine()
        wait_until(
            lambda: gateway.chat(system + user(new_text(5)), **staying) and newcomer.completions
        )
        wait_until(lambda: gateway.metric("prestages_total", result="sent"))
        tokens = newcomer.post("/tokenize", {"messages": system})["tokens"]
        assert newcomer.completions[0].body["max_tokens"] == 1
        assert newcomer.prefill(tokens) > 1900


def test_its_span_lies_between_the_callers_and_the_engines(fleet, processes):
    caller, text = Caller(free_address()), new_text()
    flags = ["--server", fleet.server.address, "--listen", caller.address]
    process = processes.kvatlas("gateway", *flags, env={"OTEL_TRACES_EXPORTER": "console"})
    caller.wait_until_ready()
    trace_id, span_id = "1" * 32, "2" * 16
    caller.chat(text, headers={"traceparent": f"00-{trace_id}-{span_id}-01"})
    assert process.stop() == 0

    _, their_trace, parent, _ = seen_by(fleet, text)[0].headers["traceparent"].split("-")
    assert (their_trace, parent != span_id) == (trace_id, True)
    assert f'"span_id": "0x{parent}"' in process.log
    assert f'"parent_id": "0x{span_id}"' in process.log
    assert (
        '"gen_ai.operation.name": "chat"' in process.log and '"kvatlas.miss": "new"' in process.log
    )


def test_it_starts_before_any_server_and_says_why_it_is_not_ready(processes):
    caller, server = Caller(free_address()), free_address()
    processes.kvatlas("gateway", "--server", server, "--listen", caller.address)
    wait_until(lambda: fetch(f"{caller.url}/healthz")[0] == 200, retry_on=OSError)
    with pytest.raises(openai.InternalServerError, match="No model is known yet"):
        caller.chat("hello")
    assert fetch(f"{caller.url}/v1/models")[0] == 503
    status, reason = fetch(f"{caller.url}/readyz")
    assert (status, server in reason) == (503, True)


def test_the_semantic_cache_names_the_flags_that_it_needs():
    ended = run_kvatlas("gateway", "--semantic-cache", "--server", free_address())
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert "--entailment-url" in ended.stderr


def test_the_semantic_cache_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "usearch", None)
    monkeypatch.delitem(sys.modules, "kvatlas_gateway.response_cache.semantic", raising=False)
    config = SemanticConfig(
        url="http://127.0.0.1:1/v1", model="m", entailment_url="http://127.0.0.1:1"
    )
    with pytest.raises(SetupError, match=r"\.\[semantic\]"):
        Semantic(None, config, 1)


def test_listening_beyond_loopback_takes_keys_or_consent(tmp_path):
    with pytest.raises(SetupError, match="--insecure"):
        GatewayConfig(servers=[], listen="0.0.0.0:7402")
    assert GatewayConfig(servers=[], listen="0.0.0.0:7402", insecure=True)
    assert GatewayConfig(servers=[], listen="0.0.0.0:7402", api_keys_file=tmp_path)


@pytest.mark.parametrize("amount", [0, -1, float("nan"), float("inf"), 1e308])
def test_amounts_must_be_positive(amount):
    with pytest.raises(SetupError, match="--cache-mib must be"):
        GatewayConfig(servers=[], exact_cache=True, cache_mib=amount)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--exact-cache", "--semantic-threshold", "0.9"], "need --semantic-cache"),
        (["--embeddings-model", "m"], "need --semantic-cache"),
        (["--cache-sampled"], "need --exact-cache"),
        (["--cache-ttl-s", "5"], "need --exact-cache"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(flags, cause, monkeypatch):
    monkeypatch.setattr("kvatlas_cli.gateway.run_daemon", lambda *_: None)
    with pytest.raises(SetupError, match=cause):
        load_command("gateway").main(flags, standalone_mode=False)
