"""Reads what each file under deploy/ would run, and with which files."""

import configparser
import functools
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"
CHART = DEPLOY / "helm" / "kvatlas"
VALUES = Path(__file__).parent / "values"
VALUE_SETS = sorted(path.stem for path in VALUES.glob("*.yaml"))
ENGINES = ["vllm", "sglang"]
CUSTOM_KINDS = ["InferencePool", "HTTPRoute", "ScaledObject", "ServiceMonitor"]
NAMESPACE = "serving"

# Each Secret of docs/guides/deploy.md, and the folder of make-secrets.sh that it is made from.
SECRETS = {
    "kvatlas-tokens": "tokens",
    "kvatlas-tls": "server-tls",
    "kvatlas-client-tls": "client-tls",
    "kvatlas-gateway-tls": "gateway-tls",
    "kvatlas-picker-tls": "picker-tls",
    "kvatlas-etcd": "etcd-client-tls",
}


class Program(NamedTuple):
    host: str  # its own name on the network
    arguments: list[str]  # without the executable
    env: dict[str, str]
    files: dict[str, str]  # what it can read, and where make-secrets.sh puts each
    writable: list[str]
    probes: tuple[tuple[int, str, str], ...] = ()  # port, path and scheme


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def output(*command, **options):
    ended = run(*command, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def helm_template(values, *flags, release="kvatlas"):
    values_file = VALUES / f"{values}.yaml"
    return [tool("helm"), "template", release, CHART, "-n", NAMESPACE, "-f", values_file, *flags]


@functools.cache
def chart(values, *flags, release="kvatlas"):
    text = output(*helm_template(values, *flags, release=release))
    return [document for document in yaml.safe_load_all(text) if document]


def engine_manifest(engine):
    return list(yaml.safe_load_all((DEPLOY / "kubernetes" / f"{engine}.yaml").read_text()))


def built_in(documents):
    return [document for document in documents if document["kind"] not in CUSTOM_KINDS]


def of_kind(documents, *kinds):
    return [document for document in documents if document["kind"] in kinds]


def kvatlas_containers(documents):
    for workload in of_kind(documents, "StatefulSet", "Deployment"):
        pod = workload["spec"]["template"]["spec"]
        for container in pod.get("initContainers", []) + pod["containers"]:
            if "kvatlas" in container["image"].lower():
                yield workload, pod, container


def pod_programs(documents):
    """Every pod of a StatefulSet, and one of each Deployment."""
    programs = []
    for workload, pod, container in kvatlas_containers(documents):
        name, spec = workload["metadata"]["name"], workload["spec"]
        if workload["kind"] == "Deployment":
            programs.append(_in_pod(pod, container, name, name))
            continue
        domain = f"{spec['serviceName']}.{NAMESPACE}.svc.cluster.local"
        for pod_name in (f"{name}-{i}" for i in range(spec["replicas"])):
            programs.append(_in_pod(pod, container, pod_name, f"{pod_name}.{domain}"))
    return programs


def _in_pod(pod, container, pod_name, host):
    fields = {"metadata.name": pod_name, "status.podIP": host}
    env = {
        entry["name"]: entry.get("value") or fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        for entry in container.get("env", [])
    }
    arguments = [re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], word) for word in container["args"]]

    volumes = {volume["name"]: volume for volume in pod.get("volumes") or []}
    mounts = container.get("volumeMounts") or []
    files = {}
    for mount in mounts:
        for source in volumes[mount["name"]].get("projected", {}).get("sources", []):
            folder = SECRETS[source["secret"]["name"]]
            for item in source["secret"]["items"]:
                files[f"{mount['mountPath']}/{item['path']}"] = f"{folder}/{item['key']}"
    writable = [mount["mountPath"] for mount in mounts if not mount.get("readOnly")]

    gets = [probe["httpGet"] for key, probe in container.items() if key.endswith("Probe")]
    probes = tuple((get["port"], get["path"], get.get("scheme", "HTTP").lower()) for get in gets)
    return Program(host, arguments, env, files, writable, probes)


def compose_file():
    return yaml.safe_load((DEPLOY / "compose.yaml").read_text())


def compose_program(name):
    compose = compose_file()
    service = compose["services"][name]
    files = {
        f"/run/secrets/{secret}": compose["secrets"][secret]["file"].removeprefix("secrets/")
        for secret in service["secrets"]
    }
    writable = [volume.split(":")[1] for volume in service.get("volumes", [])]
    return Program(name, service["command"], service.get("environment", {}), files, writable)


def compose_programs():
    services = compose_file()["services"].items()
    return [compose_program(name) for name, s in services if "dockerfile" in s.get("build", {})]


def unit_programs(*, cluster=False):
    """With `cluster`, the settings that are commented out count too."""
    hosts = {"server": "atlas-1", "agent": "gpu-1", "gateway": "gateway"}
    return [_in_unit(role, host, cluster) for role, host in hosts.items()]


def _in_unit(role, host, cluster):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "systemd" / f"kvatlas-{role}.service")
    service = unit["Service"]
    text = (DEPLOY / "systemd" / Path(service["EnvironmentFile"]).name).read_text()
    if cluster:
        text = text.replace("#KVATLAS_", "KVATLAS_")
    env = dict(re.findall(r"^(\w+)=(.*)$", service.get("Environment", "") + "\n" + text, re.M))

    files = {}
    for path in (Path(value) for value in env.values() if value.startswith("/etc/")):
        tls = "etcd-client-tls" if path.parent.name == "etcd" else "server-tls"
        files[str(path)] = f"{tls if path.suffix else 'tokens'}/{path.name}"
    writable = [f"/var/lib/{name}" for name in service.get("StateDirectory", "").split()]
    return Program(host, shlex.split(service["ExecStart"])[1:], env, files, writable)
