"""Real agents that follow a file."""

import pytest

from kvatlas import Client, KvatlasError
from tests.gateway.rig import Caller
from tests.support.changing_fleets import ConstantLoad, restart_each, scale_and_roll
from tests.support.engines import SimulatedEngine
from tests.support.listed_engines import ListedEngines, bound_events
from tests.support.processes import free_address, run_kvatlas, wait_until


class FileFleet:
    def __init__(self, processes):
        self._processes, self.server = processes, processes.server()
        self.client = processes.closing(Client(self.server.address, timeout_s=30))
        self.file = processes.folder / "engines.txt"
        self.list([])
        self.flags = ["--server", self.server.address, "--discover", f"file:{self.file}"]

    def list(self, engines):
        self.file.write_text("".join(f"{engine.url}\n" for engine in engines))

    def agent(self, name="agent"):
        folder = self._processes.folder / name
        return self._processes.kvatlas("agent", *self.flags, "--data-dir", folder)

    def wait_for(self, states):
        def found():
            return sorted((node.endpoint, node.state) for node in self.client.nodes("sim"))

        wanted = sorted((engine.url, state) for engine, state in states.items())
        wait_until(lambda: found() == wanted, 40, KvatlasError)


@pytest.fixture
def fleet(processes):
    return FileFleet(processes)


@pytest.mark.timeout(240)
def test_scaling_a_rolling_update_and_restarts_of_agents_fail_no_request(fleet, processes):
    engines = processes.closing(ListedEngines(fleet.list, fleet.client))
    engines.scale(2)
    caller, state = Caller(free_address()), {"XDG_STATE_HOME": str(processes.folder)}
    agents = [fleet.agent("a"), fleet.agent("b")]
    processes.kvatlas("gateway", *fleet.flags[:2], "--listen", caller.address, env=state)
    caller.wait_until_ready()
    with ConstantLoad(caller) as load:
        scale_and_roll(engines, fleet.client, load)
        restart_each(agents, fleet.client, load)


def test_a_broken_or_empty_file_removes_nothing_that_answers(fleet):
    with SimulatedEngine() as kept, SimulatedEngine() as dying, SimulatedEngine(events=None) as bad:
        fleet.list([kept, dying, bad])
        agent = fleet.agent()
        fleet.wait_for({kept: "ready", dying: "ready"})
        wait_until(lambda: "publishes no KV events" in agent.log)
        fleet.file.write_text("oops")
        wait_until(lambda: "line 1 is not one URL" in agent.log)
        fleet.file.unlink()
        wait_until(lambda: "No such file" in agent.log)
        fleet.list([])
        wait_until(lambda: "lists no engine" in agent.log)
        dying.stop()
        fleet.wait_for({kept: "ready"})
        dying.start()
        fleet.list([dying])
        fleet.wait_for({kept: "draining", dying: "ready"})
        fleet.wait_for({dying: "ready"})


def test_a_replica_takes_over_with_the_keys_and_the_version(fleet):
    with SimulatedEngine(buffer_steps=1, **bound_events()) as engine:
        fleet.list([engine])
        agents = [fleet.agent("a"), fleet.agent("b")]
        wait_until(lambda: all("follows tcp" in agent.log for agent in agents))
        fleet.wait_for({engine: "ready"})
        move = ["version", "move", "v2", "--flushed", "--model", "sim"]
        assert run_kvatlas(*move, *fleet.flags[:2]).returncode == 0
        for start in (0, 100, 200):
            engine.prefill(range(start, start + 100))

        def is_whole():
            (node,), (found,) = (
                fleet.client.nodes("sim"),
                fleet.client.overlap("sim", range(100)).values(),
            )
            return (node.state, node.version, found.cached_tokens) == ("ready", "v2", 96)

        for agent in agents:
            wait_until(is_whole)
            agent.freeze()
            sequence = engine.last_sequence()
            engine.prefill(range(sequence * 1_000, sequence * 1_000 + 100))
            wait_until(lambda s=sequence: (fleet.client.nodes("sim")[0].engine_sequence or 0) > s)
            assert is_whole()
            agent.thaw()


def test_an_engine_with_an_agent_of_its_own_is_not_counted_twice(fleet, processes):
    with SimulatedEngine(**bound_events()) as engine:
        fleet.list([engine])
        discovering = fleet.agent()
        fleet.wait_for({engine: "ready"})
        own = ["--engine-url", engine.url, "--node", "own", "--data-dir", processes.folder / "own"]
        processes.kvatlas("agent", *fleet.flags[:2], *own)
        wait_until(lambda: "already known as node 'own'" in discovering.log)
        assert [node.node for node in fleet.client.nodes("sim")] == ["own"]


def test_a_gateway_discovers_by_itself_an_engine_on_ipv6(fleet, processes):
    with SimulatedEngine(host="::1", events=None) as engine:
        fleet.list([engine])
        caller, state = Caller(free_address()), {"XDG_STATE_HOME": str(processes.folder)}
        processes.kvatlas("gateway", *fleet.flags, "--listen", caller.address, env=state)
        caller.wait_until_ready()
        assert caller.chat("Hello")[1].choices
