"""Real engines with their agents and a server. engines.py starts the engines."""

import contextlib
import tempfile

import pytest

import kvatlas
from tests.engine.engines import MODEL, Vllm
from tests.support.processes import Processes, wait_until


class RealFleet:
    """A server, and an agent for each of `engines`."""

    def __init__(self, processes, engines, *agent_flags, model=MODEL, states=("ready",)):
        self.env = {}
        self.engines, self.model, self._states = engines, model, states
        self.server = processes.server()
        self.agents = [
            processes.kvatlas(
                *("agent", "--server", self.server.address, "--engine-url", engine.url),
                *agent_flags,
                env={"KVATLAS_DATA_DIR": str(processes.folder / f"agent-{engine.port}")},
            )
            for engine in engines
        ]
        for engine in engines:
            engine.wait()
        self.client = processes.closing(kvatlas.Client(self.server.address))
        self.settle()

    def status_of(self, engine):
        return next((s for s in self.client.nodes(self.model) if s.endpoint == engine.url), None)

    def settle(self):
        """Wait until the server's answers reflect all that the engines have published."""
        published = {engine: engine.last_sequence() for engine in self.engines}

        def reflected(engine):
            status = self.status_of(engine)
            return status and status.state in self._states and caught_up(status, published[engine])

        def caught_up(status, sequence):
            return sequence is None or sequence <= (status.engine_sequence or 0)

        wait_until(lambda: all(map(reflected, self.engines)), 60, kvatlas.KvatlasError)


@pytest.fixture(scope="session", autouse=True)
def fleet_secret():
    """A gateway with API keys demands one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVATLAS_KEY_SECRET", "of the engine tests")
        yield


@pytest.fixture(scope="session")
def real_fleet(tmp_path_factory):
    """Two vLLM engines. The caches are shared too: for a cold start, use a salt of your own."""
    with contextlib.ExitStack() as stack:
        # The path of a Unix socket must be short, which pytest's folders are not.
        sockets = stack.enter_context(tempfile.TemporaryDirectory())
        processes = stack.enter_context(Processes(tmp_path_factory.mktemp("real")))
        # vLLM binds the first of these and connects to the second; the agents must tell.
        engines = [
            stack.enter_context(Vllm(processes, events=events))
            for events in (f"ipc://{sockets}/events", None)
        ]
        # As sidecars do, the agents start long before their engines answer.
        yield RealFleet(processes, engines)
        assert not processes.tracebacks()
