"""The chart's picker, the custom resources, and the recipes for scaling engines."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import grpc
import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.deploy import programs
from tests.deploy.programs import DEPLOY, Program, chart, engine_manifest, pod_programs
from tests.deploy.stage import Stage
from tests.gateway.ext_proc.rig import Exchange
from tests.support.engines import SimulatedEngine, fetch
from tests.support.processes import wait_until

RECIPES = DEPLOY / "kubernetes"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def recipe(name):
    return yaml.safe_load((RECIPES / name).read_text())


def strict(schema):
    """Kubernetes refuses the fields that a schema does not list."""
    if "items" in schema:
        return schema | {"items": strict(schema["items"])}
    if "properties" in schema:
        properties = {name: strict(each) for name, each in schema["properties"].items()}
        return {"additionalProperties": False} | schema | {"properties": properties}
    return schema


@pytest.mark.parametrize("kind", programs.CUSTOM_KINDS)
def test_custom_resources_fit_their_definitions(kind):
    folder = os.environ.get("CRDS") or pytest.skip("needs `make check-deploy CRDS=FOLDER`")
    (resource,) = programs.of_kind([*chart("picker"), recipe("autoscaling.yaml")], kind)
    found = (d for path in Path(folder).iterdir() for d in yaml.safe_load_all(path.read_text()))
    (version,) = (
        version
        for crd in programs.of_kind(filter(None, found), "CustomResourceDefinition")
        for version in crd["spec"]["versions"]
        if crd["spec"]["names"]["kind"] == kind
        and f"{crd['spec']['group']}/{version['name']}" == resource["apiVersion"]
    )
    spec = strict(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
    validator = jsonschema.Draft4Validator(spec)
    validator.validate(resource["spec"])
    assert not validator.is_valid(resource["spec"] | {"misspelt": 1})


@pytest.mark.parametrize("engine", programs.ENGINES)
def test_the_drain_patch_gives_a_valid_deployment(engine):
    deployment, patch = engine_manifest(engine)[0], recipe("drain.patch.yaml")
    pod, added = (each["spec"]["template"]["spec"] for each in (deployment, patch))
    (container,), (hook,) = pod["containers"], added.pop("containers")
    assert container["name"] == hook["name"]
    container |= hook | {"volumeMounts": container["volumeMounts"] + hook["volumeMounts"]}
    pod |= added | {name: pod[name] + added[name] for name in ("initContainers", "volumes")}
    kubernetes_validate.validate(deployment, "1.29", strict=True)


def test_the_charts_picker_serves_and_a_stopping_engine_waits_for_its_request(processes, secrets):
    stage, pods = Stage(processes, secrets), pod_programs(chart("picker") + engine_manifest("vllm"))
    picker, server, _ = pods
    stage.addresses["kvatlas", 7400] = stage.addresses[server.host, 7400]
    with SimulatedEngine(api_key=(secrets / "tokens" / "engine-api-key").read_text()) as engine:
        stage.addresses["vllm", 8000] = engine.url.removeprefix("http://")
        for program in pods:
            stage.start(program)
        for probe in picker.probes:
            stage.wait_for(picker.host, *probe)
        stopping = start_drain_container(stage, processes)

        at = SimpleNamespace(address=stage.addresses[picker.host, 9002])
        key = {"x-api-key": (secrets / "tokens" / "api-keys").read_text().split()[1]}
        tls = grpc.ssl_channel_credentials((secrets / "picker-tls" / "ca.crt").read_bytes())
        body = {"model": "sim", "messages": [{"role": "user", "content": "Hello"}]}

        def send():
            return Exchange(at, body, key, tls=tls, tls_name="kvatlas-picker")

        def is_draining():
            metrics = stage.get(server.host, 7401, "/metrics", "https")
            return 'kvatlas_nodes{model="sim",state="draining"} 1' in metrics

        with send() as request:
            url = f"http://{request.endpoints[0]}/v1/chat/completions"
            authorization = {"Authorization": request.headers["authorization"]}
            assert fetch(url, request.content, authorization)[0] == 200
            hook = processes.program(*stopping)
            wait_until(is_draining, 60)
            assert hook.popen.poll() is None
        assert hook.popen.wait(60) == 0

    query = recipe("autoscaling.yaml")["spec"]["triggers"][0]["metadata"]["query"]
    gauge = query.removeprefix("max(").partition('"')[0]
    assert f'{gauge}"sim"}} ' in stage.get(server.host, 7401, "/metrics", "https")


def start_drain_container(stage, processes):
    """Returns the command of the engine's preStop hook."""
    pod = recipe("drain.patch.yaml")["spec"]["template"]["spec"]
    (drain,), (engine,) = pod["initContainers"], pod["containers"]
    # The containers of one pod, so this one shares the agent's data directory.
    command, env = stage.install(Program("vllm", drain["command"], {}, {}, ["/run/drain"]))
    processes.program(*command, env=env | {"PATH": PATH})
    hook = engine["lifecycle"]["preStop"]["exec"]["command"]
    return stage.install(Program("vllm", hook, {}, {}, []))[0]
