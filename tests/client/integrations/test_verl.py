"""The rollout router, called directly and through verl's own loader. Engines are simulated."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from kvatlas import Client, SetupError
from kvatlas.integrations.verl import KvatlasRouter
from tests.client.integrations.rig import PATH, python_of
from tests.gateway.rig import bookings
from tests.support.engines import Fleet, SimulatedEngine
from tests.support.processes import wait_until


def id_of(engine):
    return engine.url.removeprefix("http://")


async def test_rollouts_follow_the_cache_and_go_on_without_a_server(processes):
    with Fleet(processes, 2) as fleet:
        handles = {id_of(engine): engine for engine in fleet.engines}
        router = KvatlasRouter(handles, {"server": fleet.server.address, "start_agents": False})
        for number, engine in enumerate(fleet.engines * 2):
            tokens = range(1000 * number, 1000 * number + 500)
            engine.prefill(tokens)
            fleet.settle()
            assert await router.acquire_server(f"r{number}", tokens) == (id_of(engine), engine)
            assert router.get_status()["servers"][id_of(engine)] == bookings(fleet) == 1
            router.release_server(id_of(engine), f"r{number}")
            wait_until(lambda: bookings(fleet) == 0)

        first, second = handles
        assert (await router.acquire_server("r", tokens))[0] == second
        router.remove_servers([second])
        wait_until(lambda: bookings(fleet) == router.get_total_inflight() == 0)
        assert (await router.acquire_server("r", tokens))[0] == first

        fleet.server.kill()
        assert (await router.acquire_server("s", tokens))[0] == first
        router.remove_servers([first])
        with pytest.raises(RuntimeError, match="No available servers"):
            await router.acquire_server("t", tokens)


async def test_engines_that_do_not_tell_their_event_sockets_are_still_routed_by_prefix(
    processes, capfd
):
    """As the vLLM 0.24 that verl pins."""
    server = processes.server()
    with SimulatedEngine() as first, SimulatedEngine() as second:
        for engine in (first, second):
            engine.failures["/kv_event_sources"] = 404
        router = KvatlasRouter({id_of(e): e for e in (first, second)}, {"server": server.address})
        try:
            # Before any agent reports, a rollout stays put and a new one takes the idlest server.
            early = [(await router.acquire_server(name))[0] for name in ("a", "a", "b")]
            assert early[0] == early[1] != early[2]
            for server_id, name in zip(early, "aab", strict=True):
                router.release_server(server_id, name)
            client = processes.closing(Client(server.address))
            wait_until(lambda: [node.state for node in client.nodes()] == ["incomplete"] * 2, 60)
            await router._node_list.wait_for(lambda: all(map(router._node_list.at, early)), 30)
            for group in range(6):
                tokens, chosen = range(1000 * group, 1000 * group + 900), set()
                for sample in range(2):
                    server_id, _ = await router.acquire_server(f"{group}-{sample}", tokens)
                    router.release_server(server_id, f"{group}-{sample}")
                    chosen.add(server_id)
                assert len(chosen) == 1
        finally:
            for agent in router._agents.values():
                agent.kill()
                agent.wait()
    assert "does not say where it publishes KV events" in capfd.readouterr().err


def test_a_misspelt_setting_is_refused():
    with pytest.raises(SetupError, match="'servers'"):
        KvatlasRouter({}, {"servers": "127.0.0.1:7400"})


@pytest.mark.timeout(600)
def test_verl_loads_it_and_a_prompts_second_sample_finds_the_first(processes):
    python, server = python_of("VERL_PYTHON"), processes.server()
    config = processes.folder / "router.yaml"
    config.write_text(
        f"router_class: kvatlas.integrations.verl.KvatlasRouter\nserver: {server.address}\n"
    )
    with SimulatedEngine() as first, SimulatedEngine() as second:
        script = Path(__file__).with_name("rollout.py")
        ended = subprocess.run(
            [python, script, config, id_of(first), id_of(second)],
            env=os.environ | {"PYTHONPATH": PATH, "RAY_USAGE_STATS_ENABLED": "0"},
            capture_output=True,
            text=True,
        )
    assert ended.returncode == 0, ended.stderr[-4000:]
    (groups,) = (json.loads(line) for line in ended.stdout.splitlines() if line.startswith("[["))
    assert len(groups) == 8
    assert all(a["server"] == b["server"] and b["cached"] == 496 for a, b in groups)
