"""`kvatlas gateway --engine-url`."""

import hmac
import json
import os
import re
import signal
from pathlib import Path

import pytest

import kvatlas
from tests.gateway.rig import Caller, new_text
from tests.support.engines import SimulatedEngine, fetch
from tests.support.processes import free_address, run_kvatlas, wait_until


def start(processes, engines, *flags):
    """The process, and a caller of it."""
    urls = [word for engine in engines for word in ("--engine-url", engine.url)]
    caller = Caller(free_address())
    state = {"XDG_STATE_HOME": str(processes.folder)}
    process = processes.kvatlas("gateway", "--listen", caller.address, *urls, *flags, env=state)
    processes.closing(caller.openai)
    caller.wait_until_ready()
    return process, caller


def children(process):
    pid = process.popen.pid
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def runs(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_one_command_serves_with_hits_and_leaves_nothing_behind_when_killed(processes):
    with SimulatedEngine() as first, SimulatedEngine() as second:
        process, caller = start(processes, [first, second])
        text = new_text()
        caller.chat(text)
        wait_until(lambda: caller.layer(text) == "prefix")
        assert fetch(re.search(r"status page is at (\S+)", process.log)[1])[0] == 200
        assert not re.search("WARNING.*(waiting for the server|cannot list)", process.log)
        companions = children(process)
        assert len(companions) >= 2
        process.kill()
        wait_until(lambda: not any(map(runs, companions)))


@pytest.mark.parametrize("victim", ["gateway", "agent"])
def test_with_a_server_given_it_runs_only_an_agent_and_both_end_together(processes, victim):
    server = processes.server()
    with SimulatedEngine() as engine, kvatlas.Client(server.address) as client:
        process, _ = start(processes, [engine], "--server", server.address)
        assert [node.endpoint for node in client.nodes("sim")] == [engine.url]
        agent = children(process)[-1]
        os.kill(agent if victim == "agent" else process.popen.pid, signal.SIGTERM)
        assert process.popen.wait(30) == (victim == "agent")
        assert not runs(agent)
        assert ("own agent ended" in process.log) == (victim == "agent")


def test_an_engine_without_events_gets_affinity_until_it_comes_back_with_them(processes):
    server, mute = processes.server(), {"events": None, "replay": None}
    with (
        SimulatedEngine(**mute) as first,
        SimulatedEngine(**mute) as second,
        kvatlas.Client(server.address) as client,
    ):
        process, caller = start(processes, [first, second], "--server", server.address)
        wait_until(lambda: len(client.nodes("sim")) == 2)
        assert all(node.reason.startswith("approximate") for node in client.nodes("sim"))
        assert '--kv-events-config \'{"enable_kv_cache_events": true' in process.log
        for document in [new_text(300) for _ in range(6)]:
            caller.chat(document + " who?")
            assert caller.chat(document + " and why?")[1].usage.prompt_tokens_details.cached_tokens
        for _ in range(2):
            with client.place("sim", [*range(1000)]) as placement:
                assert placement.cached_tokens == 0
        second.stop()
        with SimulatedEngine(port=second.settings.port):
            wait_until(lambda: "ready" in [node.state for node in client.nodes("sim")])


def test_a_gateway_that_owns_its_fleet_makes_a_secret_for_its_tenants_and_keeps_it(processes):
    (keys := processes.folder / "keys").write_text(f"red {'r' * 20}\n")
    guess = hmac.digest(b"", b'["cache_salt","red",null]', "sha256")[:16].hex()
    salts, text = set(), new_text()
    with SimulatedEngine() as engine:
        for _ in range(2):
            process, caller = start(processes, [engine], "--api-keys-file", keys)
            caller.chat(text, key="r" * 20)
            wait_until(lambda: cached_by_prediction(caller, text, key="r" * 20))  # noqa: B023
            salts.add(engine.completions[-1].body["cache_salt"])
            assert process.stop() == 0
    assert len(salts - {guess}) == len(salts) == 1
    secret = Path(re.search(r"--key-secret-file (\S+)", process.log)[1])
    assert secret.stat().st_mode & 0o077 == 0


def test_explain_finds_a_tenants_prompt_under_the_gateways_own_secret(processes):
    (keys := processes.folder / "keys").write_text(f"red {'r' * 20}\n")
    tokens, state = list(range(100, 400)), {"XDG_STATE_HOME": str(processes.folder)}

    def explain(tenant, *flags):
        flags = ["-", "--model", "sim", "--json", "--tenant", tenant, *flags]
        return run_kvatlas("explain", *flags, env=state, stdin=json.dumps(tokens))

    def cached(tenant):
        server = re.search(r"serving on (\S+)", process.log)[1]
        (candidate,) = json.loads(explain(tenant, "--server", server).stdout)["candidates"]
        return candidate["overlap"]["cached_tokens"]

    assert "needs the fleet secret" in explain("red").stderr
    with SimulatedEngine() as engine:
        process, caller = start(processes, [engine], "--api-keys-file", keys)
        body = {"model": "sim", "prompt": tokens, "max_tokens": 1}
        caller.openai.with_options(api_key="r" * 20).post("/completions", body=body, cast_to=object)
        wait_until(lambda: cached("red") == 288)
        assert cached("blue") == 0


def test_a_local_drain_finds_the_agent_of_any_of_its_engines(processes):
    def drain(node):
        return run_kvatlas(
            "node", "drain", node, "--local", env={"XDG_STATE_HOME": str(processes.folder)}
        )

    with SimulatedEngine() as first, SimulatedEngine() as second:
        process, _ = start(processes, [first, second])
        joined = rf"node (\S+:{second.settings.port}) joined"
        node = wait_until(lambda: re.search(joined, process.log))[1]
        assert drain(node).stdout == f"Draining {node}\n"
        assert "no agent of this user follows 'other'" in drain("other").stderr


def cached_by_prediction(caller, text, **fields):
    headers, stream = caller.chat(text, stream=True, **fields)
    list(stream)
    return int(headers["x-kvatlas-cached-tokens"])


@pytest.mark.parametrize("command", ["gateway", "picker"])
def test_tenants_on_a_shared_fleet_demand_a_secret(tmp_path, command):
    (keys := tmp_path / "keys").write_text(f"red {'r' * 20}\n")
    flags = ["--server", free_address(), "--listen", free_address(), "--api-keys-file", keys]
    ended = run_kvatlas(command, *flags)
    assert (ended.returncode, "needs a fleet secret" in ended.stderr) == (1, True)
