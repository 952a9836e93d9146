"""The chart's way from a lone server to a cluster."""

import json
import re
import shutil

import pytest
import yaml

from tests.deploy import programs
from tests.deploy.programs import CHART, chart, of_kind, pod_programs
from tests.deploy.stage import Stage
from tests.support.engines import SimulatedEngine
from tests.support.processes import run_kvatlas, wait_until

ROLLED_OUT = {
    "observedGeneration": 2,
    "currentRevision": "b",
    "updateRevision": "b",
    "readyReplicas": 1,
}


def servers(documents):
    return of_kind(documents, "StatefulSet")[0]


@pytest.fixture
def upgrade(tmp_path):
    """Renders the cluster's values, with the StatefulSet of `before` as what `lookup` finds."""

    def render(before, **status):
        live = servers(before) | {"metadata": {"generation": 2}, "status": ROLLED_OUT | status}
        copy = shutil.copytree(CHART, tmp_path / "chart", dirs_exist_ok=True)
        (copy / "live.json").write_text(json.dumps(live))
        template = copy / "templates/_move.tpl"
        found = '.Files.Get "live.json" | fromJson -}}'
        template.write_text(re.sub(r"lookup .*", found, template.read_text()))
        command = [copy if word == CHART else word for word in programs.helm_template("cluster")]
        return list(filter(None, yaml.safe_load_all(programs.output(*command))))

    return render


def test_the_volume_stays_on_one_server_until_that_has_been_ready_with_etcd(upgrade):
    moving = upgrade(chart("lone"))
    assert servers(moving)["spec"]["replicas"] == 1 and of_kind(moving, "PersistentVolumeClaim")
    assert moving == chart("cluster", "--set=server.storage.moveToEtcd=true")
    for status in {"readyReplicas": 0}, {"currentRevision": "a"}, {"observedGeneration": 1}:
        assert upgrade(moving, **status) == moving
    assert upgrade(moving) == upgrade(chart("cluster"), readyReplicas=0) == chart("cluster")


def test_a_drained_node_stays_drained_through_the_upgrade(upgrade, processes, secrets):
    stage = Stage(processes, secrets)

    def start(documents):
        pod = pod_programs([servers(documents)])[0]
        process = stage.start(pod)
        stage.wait_for(pod.host, *pod.probes[-1])
        return process, stage.addresses[pod.host, 7400]

    def kvatlas(role, *words):
        tls = "--tls-ca", secrets / "server-tls/ca.crt", "--tls-server-name", "kvatlas"
        token = secrets / f"tokens/{role}-token"
        return run_kvatlas(*words, "--server", address, "--token-file", token, *tls)

    with SimulatedEngine() as engine:
        server, address = start(documents := chart("lone"))
        stage.addresses["kvatlas", 7400] = address
        stage.addresses["vllm", 8000] = engine.url.removeprefix("http://")
        stage.start(*pod_programs(programs.engine_manifest("vllm")))
        wait_until(lambda: kvatlas("admin", "node", "drain", "vllm").returncode == 0, 60)
        stage.start_etcd()
        for _ in range(2):
            assert server.stop() == 0
            server, _ = start(documents := upgrade(documents))
        assert servers(documents)["spec"]["replicas"] == 3
        wait_until(
            lambda: "an operator drained it" in kvatlas("viewer", "status", "--json").stdout, 60
        )
