import pytest

from tests.support.scripted import ScriptedPool


@pytest.fixture
def server(processes):
    return processes.server()


@pytest.fixture
def pool(processes, server):
    return ScriptedPool(processes, server.address)
