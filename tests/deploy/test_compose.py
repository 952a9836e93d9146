import json
import shutil

import pytest

from tests.deploy.programs import DEPLOY, compose_file, output, run


def compose_command():
    if shutil.which("docker") and run("docker", "compose", "version").returncode == 0:
        return ["docker", "compose"]
    return [shutil.which("docker-compose") or pytest.skip("Docker Compose is not installed")]


def test_compose_accepts_the_file():
    text = output(*compose_command(), "-f", DEPLOY / "compose.yaml", "config", "--format=json")
    build = json.loads(text)["services"]["gateway"]["build"]
    assert (DEPLOY / build["context"] / build["dockerfile"]).samefile(DEPLOY / "Dockerfile")


def test_ports_are_published_on_loopback_only():
    services = compose_file()["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


def test_etcd_and_the_engine_are_reached_only_by_those_that_need_them():
    services = compose_file()["services"]

    def neighbours(name):
        networks = set(services[name]["networks"])
        return {other for other, s in services.items() if networks & set(s["networks"])} - {name}

    assert neighbours("etcd") == {"server-1", "server-2", "server-3"}
    assert neighbours("vllm") == {"agent", "gateway"}
    assert neighbours("agent") == neighbours("etcd") | {"gateway", "vllm"}


def test_vllm_gets_its_key_and_its_flags_through_the_shell(secrets, tmp_path):
    stand_in = tmp_path / "vllm"
    stand_in.write_text('#!/bin/sh\nprintf "%s\\n" "$VLLM_API_KEY" "$@"\n')
    stand_in.chmod(0o755)
    vllm = compose_file()["services"]["vllm"]

    def start(folder):
        words = (
            w.replace("$$", "$").replace("/run/secrets", str(folder)) for w in vllm["entrypoint"]
        )
        return run(*words, *vllm["command"], env={"PATH": f"{tmp_path}:/usr/bin:/bin"})

    key = (secrets / "tokens" / "engine-api-key").read_text()
    assert start(secrets / "tokens").stdout.splitlines() == [key, "serve", *vllm["command"]]
    without_key = start(tmp_path)
    assert without_key.returncode != 0 and not without_key.stdout
