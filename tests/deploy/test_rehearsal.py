"""Each deployment's own command lines and secrets serve a request, with a simulated engine."""

import sys

import grpc
import pytest

from kvatlas import Credentials
from kvatlas.transport.channels import open_channel
from kvatlas.transport.credentials import call_metadata
from kvatlas_proto.v1.router_pb2 import OverlapRequest
from kvatlas_proto.v1.router_pb2_grpc import RouterStub
from tests.deploy import programs
from tests.deploy.programs import chart, engine_manifest, pod_programs
from tests.deploy.stage import Stage
from tests.support.engines import SimulatedEngine, fetch
from tests.support.processes import wait_until


@pytest.fixture
def stage(processes, secrets):
    return Stage(processes, secrets)


@pytest.fixture
def engine(secrets):
    with SimulatedEngine(api_key=(secrets / "tokens" / "engine-api-key").read_text()) as started:
        yield started


def cached_tokens(address, secrets, tokens):
    """Asked of this very server, so that a member has to call the others."""
    router = Credentials(
        token_file=secrets / "tokens" / "router-token",
        tls_ca=secrets / "client-tls" / "ca.crt",
        tls_cert=secrets / "client-tls" / "tls.crt",
        tls_key=secrets / "client-tls" / "tls.key",
        tls_server_name="kvatlas",
    )
    request = OverlapRequest(model="sim", prompt={"tokens": tokens})
    with open_channel(address, router) as channel:
        answer = RouterStub(channel).Overlap(request, timeout=10, metadata=call_metadata(router))
    return [node.cached_tokens for node in answer.nodes]


def rehearse(stage, secrets, engine, fleet):
    """Returns the processes, once a request has passed the gateway and each server answers."""
    started = [stage.start(program) for program in fleet]
    for program in fleet:
        for probe in program.probes:
            stage.wait_for(program.host, *probe)

    (gateway,) = hosts(fleet, "gateway")
    stage.wait_for(gateway, 7402, "/readyz")
    url = stage.url(gateway, 7402, "/v1/completions")
    request = {"model": "sim", "prompt": [1, 2, 3], "max_tokens": 1}
    key = (secrets / "tokens" / "api-keys").read_text().split()[1]
    assert fetch(url, request)[0] == 401
    wait_until(lambda: fetch(url, request, {"Authorization": f"Bearer {key}"})[0] == 200)
    assert fetch(stage.url(gateway, 7402, "/metrics"))[0] != 200
    assert "kvatlas_gateway_key_file_bad_line 0" in stage.get(gateway, 7404, "/metrics")

    engine.prefill(range(100))
    for server in hosts(fleet, "server"):
        wait_until(
            lambda at=stage.addresses[server, 7400]: cached_tokens(at, secrets, range(100)) == [96],
            retry_on=grpc.RpcError,
        )
    return started


def hosts(fleet, command):
    return [program.host for program in fleet if program.arguments[0] == command]


def attach(stage, engine, host, port):
    stage.addresses[host, port] = engine.url.removeprefix("http://")


def add_service(stage, pods):
    stage.addresses["kvatlas", 7400] = stage.addresses[hosts(pods, "server")[0], 7400]


def test_the_compose_file_serves_and_every_program_stops_cleanly(stage, secrets, engine):
    stage.start_etcd()
    attach(stage, engine, "vllm", 8000)
    started = rehearse(stage, secrets, engine, programs.compose_programs())

    *_, script = programs.compose_file()["services"]["server-1"]["healthcheck"]["test"]
    script = script.replace("127.0.0.1:7401", stage.addresses["server-1", 7401])
    stage.wait_for("server-1", 7401, "/readyz", "https")
    programs.output(sys.executable, "-c", script)
    assert [process.stop() for process in reversed(started)] == [0] * 5
    assert programs.run(sys.executable, "-c", script).returncode == 1


def test_the_systemd_units_serve(stage, secrets, engine):
    attach(stage, engine, "gpu-1", 8000)
    rehearse(stage, secrets, engine, programs.unit_programs())


def test_the_charts_lone_server_serves_with_the_sglang_sidecar(stage, secrets, engine):
    pods = pod_programs(chart("lone") + engine_manifest("sglang"))
    attach(stage, engine, "sglang", 30000)
    add_service(stage, pods)
    rehearse(stage, secrets, engine, pods)


def test_the_charts_cluster_serves_with_the_vllm_sidecar_under_mutual_tls(stage, secrets, engine):
    mutual = "--set=tls.mutual=true,gateway.tlsSecret=kvatlas-client-tls"
    *pods, agent = pod_programs(chart("cluster", mutual) + engine_manifest("vllm"))
    for flag, name in (("--tls-cert", "tls.crt"), ("--tls-key", "tls.key")):
        agent.arguments.append(f"{flag}=/etc/kvatlas/{name}")
        agent.files[f"/etc/kvatlas/{name}"] = f"client-tls/{name}"
    stage.start_etcd()
    attach(stage, engine, "vllm", 8000)
    add_service(stage, pods)
    rehearse(stage, secrets, engine, [*pods, agent])
