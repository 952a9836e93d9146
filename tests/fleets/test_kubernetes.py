"""The chart's own RBAC and command lines, against a real kube-apiserver."""

import json
import socket

import pytest

from kvatlas import Client, Credentials
from tests.deploy.conftest import secrets  # noqa: F401
from tests.deploy.programs import CHART, VALUES, output, pod_programs, tool
from tests.deploy.stage import Stage
from tests.fleets.kubernetes import ControlPlane, EnginePods
from tests.gateway.rig import Caller, new_text, user
from tests.support.changing_fleets import ConstantLoad, restart_each, scale_and_roll, settle
from tests.support.processes import wait_until

pytestmark = pytest.mark.fleets
COST = "controller.kubernetes.io/pod-deletion-cost"


def install(plane, stage):
    """Returns the agents' processes. What runs is what the API server has stored."""
    output(tool("helm"), "install", "kvatlas", CHART, *plane.admin, "-f", VALUES / "discovery.yaml")
    stored = json.loads(plane.kubectl("get", "deployments,statefulsets", "-o", "json"))["items"]
    agent, gateway, server = pod_programs(stored)
    token = plane.kubectl("create", "token", "kvatlas-agent").strip()
    agent.env["KUBECONFIG"] = str(plane.kubeconfig("agent", token))
    stage.addresses["kvatlas", 7400] = stage.addresses[server.host, 7400]
    pods = [server, gateway, agent._replace(host="agent-1"), agent._replace(host="agent-2")]
    started = [stage.start(pod) for pod in pods]
    for pod in pods:
        for probe in pod.probes:
            stage.wait_for(pod.host, *probe)
    return started[2:]


def test_no_request_fails_as_pods_come_and_go_and_the_warm_one_stays(processes, secrets):  # noqa: F811
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-fleets`"
    tokens = {path.name: path.read_text().strip() for path in (secrets / "tokens").iterdir()}
    plane, stage = ControlPlane(processes), Stage(processes, secrets)
    pods = processes.closing(EnginePods(plane, processes, tokens["engine-api-key"]))
    agents = install(plane, stage)
    assert not any(plane.may("kvatlas-agent", *a.split()) for a in ("get secrets", "delete pods"))

    tls = {"tls_ca": secrets / "client-tls/ca.crt", "tls_server_name": "kvatlas"}
    router = Credentials(token=tokens["router-token"], **tls)
    address = stage.addresses["kvatlas", 7400]
    client = processes.closing(Client(address, credentials=router, timeout_s=30))
    caller, key = Caller(stage.addresses["kvatlas-gateway", 7402]), tokens["api-keys"].split()[1]
    with ConstantLoad(caller, key) as load:
        scale_and_roll(pods, client, load)
        restart_each(agents, client, load)
        nodes = settle(client, load, 2)
        plane.api_server.kill()
        wait_until(lambda: all("so its engines stay" in agent.log for agent in agents))
        assert settle(client, load, 2) == nodes
        plane.api_server.start()
        plane.wait_until_ready()
        pods.scale(3)
        settle(client, load, 3)

    chat = [{"role": "system", "content": new_text(4_000)}, *user("Hello")]

    def dearest_pod():
        node = caller.chat(chat, key, prompt_cache_key="stays")[0]["x-kvatlas-node"]
        about = [pod["metadata"] for pod in pods.pods()]
        costs = {each["name"]: int(each.get("annotations", {}).get(COST, 0)) for each in about}
        return costs.pop(node) > max(costs.values()) and node

    warm = wait_until(dearest_pod, 90)
    pods.scale(1)
    wait_until(lambda: [pod["metadata"]["name"] for pod in pods.pods()] == [warm])
