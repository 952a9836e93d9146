import http.client
import json

import pytest

from kvatlas import KvatlasError, NoEligibleNodeError
from tests.node_agent.rig import chain
from tests.support.engines import Fleet
from tests.support.processes import run_kvatlas, wait_until
from tests.support.scripted import ScriptedPool


def test_a_drain_waits_for_the_bookings_and_the_engines_own_requests_on_all_ranks(processes):
    with Fleet(processes, 1, agent_flags=["--node", "a"], ranks=2, decode_s_per_token=0.1) as fleet:
        drain = ["node", "drain", "a", "--all-ranks", "--wait", "--server", fleet.server.address]

        def is_kept_waiting():
            ended = run_kvatlas(*drain, "--timeout-s", 0)
            return ended.returncode == 1 and "requests left: 1" in ended.stderr

        with fleet.client.place("sim", range(100), nodes=["a-dp1"]):
            assert is_kept_waiting()
        assert [node.state for node in fleet.client.nodes()] == ["draining"] * 2

        direct = http.client.HTTPConnection(fleet.engines[0].url.removeprefix("http://"))
        body = {"prompt": [1], "max_tokens": 10_000, "ignore_eos": True, "stream": True}
        direct.request("POST", "/v1/completions", json.dumps(body))
        wait_until(lambda: any(node.running for node in fleet.client.nodes()))
        assert is_kept_waiting()

        waiting = processes.kvatlas(*drain)
        direct.close()
        assert waiting.popen.wait(60) == 0 and "No request is left on a, a-dp1" in waiting.log


def wait_for_states(client, *states):
    wait_until(lambda: tuple(n.state for n in client.nodes()) == states, retry_on=KvatlasError)


def locally(agent_dir, action, *flags):
    return ["node", action, "--local", "--data-dir", agent_dir, *flags]


def data_dir(processes, engine):
    return processes.folder / f"agent-{engine.settings.port}"


def test_a_local_drain_waits_for_the_bookings_and_the_engines_own_requests(processes):
    with Fleet(processes, 1, agent_flags=["--node", "a"], ranks=2, decode_s_per_token=0.1) as fleet:
        drain = locally(data_dir(processes, fleet.engines[0]), "drain", "--wait")

        def is_kept_waiting():
            ended = run_kvatlas(*drain, "--timeout-s", 0)
            assert ended.returncode == 1 and "is not idle" in ended.stderr, ended.stderr
            return "requests left: 1" in ended.stderr

        direct = http.client.HTTPConnection(fleet.engines[0].url.removeprefix("http://"))
        with fleet.client.place("sim", range(100), nodes=["a-dp1"]):
            wait_until(is_kept_waiting)
            body = {"prompt": [1], "max_tokens": 10_000, "ignore_eos": True, "stream": True}
            direct.request("POST", "/v1/completions", json.dumps(body))
            wait_until(lambda: any(node.running for node in fleet.client.nodes()))
        wait_for_states(fleet.client, "draining", "draining")
        with pytest.raises(NoEligibleNodeError):
            fleet.client.place("sim", range(100))
        wait_until(is_kept_waiting)

        waiting = processes.kvatlas(*drain)
        direct.close()
        assert waiting.popen.wait(60) == 0 and "No request is left on a, a-dp1" in waiting.log


def test_a_local_drain_outlasts_agent_and_server_and_ends_with_its_engine(processes):
    with Fleet(processes, 1, agent_flags=["--node", "a"]) as fleet:
        (engine,), (agent,) = fleet.engines, fleet.agents
        folder = data_dir(processes, engine)
        assert run_kvatlas(*locally(folder, "drain")).stdout == "Draining a\n"
        assert (folder / "drain.sock").stat().st_mode & 0o077 == 0
        for process in agent, fleet.server:
            process.kill()
        ended = run_kvatlas(*locally(folder, "undrain"))
        assert ended.returncode == 1 and "does not answer" in ended.stderr
        for process in fleet.server, agent:
            process.start()
        wait_for_states(fleet.client, "draining")

        engine.stop()
        engine.start()
        wait_for_states(fleet.client, "ready")

        # A new pod of the same name has a new data directory.
        run_kvatlas(*locally(folder, "drain"))
        wait_for_states(fleet.client, "draining")
        agent.stop()
        engine.stop()
        fleet.start_engine()
        wait_for_states(fleet.client, "ready")


def test_an_operators_drain_outlasts_the_engine_and_the_end_of_a_local_drain(processes):
    with Fleet(processes, 1, agent_flags=["--node", "a"]) as fleet:
        (engine,), server = fleet.engines, ["--server", fleet.server.address]
        run_kvatlas("node", "drain", "a", *server)
        run_kvatlas(*locally(data_dir(processes, engine), "drain"))
        wait_until(lambda: "on its own host" in fleet.client.nodes()[0].reason)
        engine.stop()
        engine.start()
        wait_until(lambda: fleet.client.nodes()[0].reason == "an operator drained it")
        run_kvatlas("node", "undrain", "a", *server)
        wait_for_states(fleet.client, "ready")


def test_a_local_drain_takes_one_engine_and_ends_without_a_start_time_too(processes):
    pool = ScriptedPool(processes, processes.server().address)
    a, b = pool.engine(), pool.engine()
    a.send(chain(1, 2))
    agent, folder = pool.attach(a=a, b=b), processes.folder / "agent-a-b"
    pool.wait("a", state="ready", blocks=2)
    for flags, complaint in [
        (locally(folder, "drain"), "name one of this agent's engines: a, b"),
        (locally(processes.folder, "drain"), "no agent has used"),
        (["node", "drain", "--local"], "--data-dir"),
        (["node", "drain"], "give the node's id"),
    ]:
        ended = run_kvatlas(*flags)
        assert ended.returncode and complaint in ended.stderr

    for node in "ab":
        run_kvatlas(*locally(folder, "drain", node))
        pool.wait(node, state="draining")
    run_kvatlas(*locally(folder, "undrain", "b"))
    pool.wait("b", state="ready")
    agent.kill()
    agent.start()
    pool.wait("a", state="draining", engine_sequence=a.send(chain(1, 2, 500)))

    agent.kill()
    a.publishers[0].stop()
    a.publishers[0].start()
    agent.start()
    pool.wait("a", state="ready", blocks=0)
