"""A server whose registry is restored from a backup, while its agent and client keep running."""

import shutil

import pytest

from kvatlas import Client, KvatlasError
from kvatlas_proto.v1 import admin_pb2
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from tests.support.cluster import call
from tests.support.nodes import MODEL, Nodes, cached, prompt
from tests.support.processes import wait_until


@pytest.mark.parametrize("agent_is_late", [False, True])
def test_changes_after_a_restore_are_obeyed(processes, tmp_path, agent_is_late):
    def invalidate(adapter):
        request = admin_pb2.InvalidateRequest(model=MODEL, adapter=adapter)
        call(server, AdminStub, "Invalidate", request)

    def credited(lora):
        return cached(client, prompt(1), lora=lora)

    server = processes.server()
    client = processes.closing(Client(server.address, timeout_s=30))
    nodes = Nodes(processes, server.address, ["a"])
    nodes.settle(client)
    invalidate("in the backup")
    server.kill()
    backup = shutil.copytree(server.data_dir, tmp_path / "backup")
    server.start()
    for lora in ("kept", "banned", "final"):
        nodes.store("a", prompt(1), lora=lora)
    wait_until(lambda: credited("final"), retry_on=KvatlasError)
    for adapter in ("one", "two", "three", "final"):
        invalidate(adapter)
    wait_until(lambda: client.nodes(MODEL)[0].blocks == 16)  # the agent has applied them all

    server.kill()
    shutil.rmtree(server.data_dir)
    shutil.copytree(backup, server.data_dir)
    if agent_is_late:
        nodes.agent.freeze()
    server.start()
    if not agent_is_late:
        wait_until(lambda: credited("banned"), retry_on=KvatlasError)
    invalidate("banned")
    nodes.agent.thaw()
    wait_until(lambda: credited("kept"), retry_on=KvatlasError)
    assert not credited("banned")
    wait_until(lambda: client.nodes(MODEL)[0].blocks == 8)
