"""The Helm chart and the engines' manifests."""

import copy
import json
import tomllib

import kubernetes_validate
import pytest
import yaml

from tests.deploy import programs
from tests.deploy.programs import CHART, ENGINES, VALUE_SETS, chart, engine_manifest, of_kind

OLDEST, NEWEST = "1.29", "1.37"


@pytest.fixture(params=VALUE_SETS + ENGINES)
def documents(request):
    read = engine_manifest if request.param in ENGINES else chart
    return programs.built_in(read(request.param))


def named(documents, kind, name):
    (document,) = [d for d in of_kind(documents, kind) if d["metadata"]["name"] == name]
    return document["spec"]


def selects(labels, workload):
    return labels.items() <= workload["template"]["metadata"]["labels"].items()


def admits(policy, port, workload):
    labels = workload["template"]["metadata"]["labels"]
    return any(
        selects(peer["podSelector"].get("matchLabels", {}), workload)
        and all(each["key"] in labels for each in peer["podSelector"].get("matchExpressions", []))
        for rule in policy.get("ingress", [])
        if {"port": port} in rule["ports"]
        for peer in rule["from"]
    )


@pytest.mark.parametrize("values", VALUE_SETS)
def test_helm_lint_passes(values):
    values_file = programs.VALUES / f"{values}.yaml"
    programs.output(programs.tool("helm"), "lint", "--strict", CHART, "-f", values_file)


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_manifests_fit_the_kubernetes_schemas(documents, version):
    assert documents
    for document in documents:
        kubernetes_validate.validate(document, version, strict=True)


def test_the_schemas_refuse_a_misspelt_field():
    deployment = copy.deepcopy(engine_manifest("vllm")[0])
    deployment["spec"]["template"]["spec"]["enableServiceLink"] = False
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(deployment, NEWEST, strict=True)


def test_pods_are_confined_and_their_secrets_can_rotate(documents):
    containers = list(programs.kvatlas_containers(documents))
    assert containers
    for _, pod, container in containers:
        context = pod.get("securityContext", {}) | container["securityContext"]
        assert context["runAsNonRoot"] and context["readOnlyRootFilesystem"]
        discovers = any(word.startswith("--discover") for word in container["args"])
        assert (pod["enableServiceLinks"], pod["automountServiceAccountToken"]) == (
            False,
            discovers,
        )
        assert container["resources"]["limits"]["memory"]
        assert pod.get("terminationGracePeriodSeconds", 30) >= 30
        assert not any("subPath" in mount for mount in container.get("volumeMounts") or [])
        assert "secretKeyRef" not in json.dumps(container)


def test_each_selector_picks_one_workload(documents):
    workloads = [w["spec"] for w in of_kind(documents, "StatefulSet", "Deployment")]
    for document in documents:
        spec = document.get("spec", {})
        if selector := spec.get("selector") or spec.get("podSelector"):
            labels = selector.get("matchLabels", selector)
            assert sum(selects(labels, workload) for workload in workloads) == 1


def test_a_lone_server_is_one_pod_with_a_volume_that_outlives_the_release():
    documents = chart("least")
    assert named(documents, "StatefulSet", "kvatlas")["replicas"] == 1
    (claim,) = of_kind(documents, "PersistentVolumeClaim")
    assert claim["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}


def test_an_existing_claim_is_used_instead_of_a_new_one():
    documents = chart("least", "--set=server.storage.existingClaim=mine")
    volumes = named(documents, "StatefulSet", "kvatlas")["template"]["spec"]["volumes"]
    assert volumes[-1]["persistentVolumeClaim"] == {"claimName": "mine"}
    assert not of_kind(documents, "PersistentVolumeClaim")


def test_members_have_names_before_they_are_ready_and_leave_one_at_a_time():
    documents = chart("cluster")
    service = named(documents, "Service", named(documents, "StatefulSet", "kvatlas")["serviceName"])
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    assert named(documents, "PodDisruptionBudget", "kvatlas")["maxUnavailable"] == 1


@pytest.mark.parametrize("name", ENGINES)
def test_network_policies_admit_the_calls_that_the_fleet_makes_and_no_stranger(name):
    documents = chart("cluster") + engine_manifest(name)
    server = named(documents, "StatefulSet", "kvatlas")
    gateway = named(documents, "Deployment", "kvatlas-gateway")
    engine = named(documents, "Deployment", name)
    stranger = {"template": {"metadata": {"labels": {}}}}

    to_servers = named(documents, "NetworkPolicy", "kvatlas")
    assert all(admits(to_servers, 7400, caller) for caller in (server, gateway, engine))
    assert not admits(to_servers, 7400, stranger) and not admits(to_servers, 7401, stranger)

    to_engine = named(documents, "NetworkPolicy", name)
    port = engine["template"]["spec"]["containers"][0]["ports"][0]["containerPort"]
    assert admits(to_engine, port, gateway) and not admits(to_engine, port, stranger)


def test_the_route_leads_through_the_picker_to_engines_that_admit_both():
    documents = chart("picker") + engine_manifest("vllm")
    picker, engine = (named(documents, "Deployment", name) for name in ("kvatlas-picker", "vllm"))
    (rule,) = named(documents, "HTTPRoute", "kvatlas")["rules"]
    pool = named(documents, "InferencePool", rule["backendRefs"][0]["name"])
    service = named(documents, "Service", pool["endpointPickerRef"]["name"])
    port, engine_port = (
        pool["endpointPickerRef"]["port"]["number"],
        pool["targetPorts"][0]["number"],
    )
    assert selects(pool["selector"]["matchLabels"], engine)
    assert selects(service["selector"], picker) and service["ports"][0]["port"] == port

    proxy = {"template": {"metadata": {"labels": {"gateway.networking.k8s.io/gateway-name": "a"}}}}
    to_picker = named(documents, "NetworkPolicy", "kvatlas-picker")
    assert admits(to_picker, port, proxy) and not admits(to_picker, port, engine)
    to_engine = named(documents, "NetworkPolicy", "vllm")
    assert admits(to_engine, engine_port, proxy) and admits(to_engine, engine_port, picker)
    assert admits(named(documents, "NetworkPolicy", "kvatlas"), 7400, picker)


def test_a_selector_is_all_that_it_takes_to_serve_engines_with_the_least_rights():
    documents = chart("discovery")
    agent = named(documents, "Deployment", "kvatlas-agent")
    (container,) = agent["template"]["spec"]["containers"]
    assert "--discover=k8s:serving/app=engine,example.com/tier=gpu:8000" in container["args"]
    assert named(documents, "Deployment", "kvatlas-gateway")
    assert admits(named(documents, "NetworkPolicy", "kvatlas"), 7400, agent)
    for values, verbs in (("discovery", "list watch patch"), ("customized", "list watch")):
        (role,) = of_kind(chart(values), "Role", "ClusterRole")
        assert role["rules"] == [{"apiGroups": [""], "resources": ["pods"], "verbs": verbs.split()}]


def test_a_load_balancer_admits_callers_and_carries_no_metrics_which_prometheus_gets():
    documents = chart("customized")
    service = named(documents, "Service", "kvatlas-gateway")
    assert (service["type"], [port["port"] for port in service["ports"]]) == (
        "LoadBalancer",
        [7402],
    )
    callers, metrics = named(documents, "NetworkPolicy", "kvatlas-gateway")["ingress"]
    assert {"ipBlock": {"cidr": "0.0.0.0/0"}} in callers["from"]
    assert metrics["from"] == [
        {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    ]
    monitored = [
        (service["metadata"]["name"], service["spec"]["ports"][0]["port"])
        for monitor in of_kind(documents, "ServiceMonitor")
        for service in of_kind(documents, "Service")
        if monitor["spec"]["selector"]["matchLabels"].items()
        <= service["metadata"]["labels"].items()
    ]
    ports = {"agent": 7403, "gateway": 7404, "server": 7401}
    assert monitored == [(f"kvatlas-{name}-metrics", port) for name, port in ports.items()]
    assert all(document["metadata"]["labels"]["team"] == "inference" for document in documents)


def test_an_empty_list_of_peers_admits_nobody():
    documents = chart("cluster", "--set-json=networkPolicy.gatewayCallers=[]")
    assert "ingress" not in named(documents, "NetworkPolicy", "kvatlas-gateway")
    assert all(rule["from"] for rule in named(documents, "NetworkPolicy", "kvatlas")["ingress"])


@pytest.mark.parametrize("name", ENGINES)
def test_an_engine_publishes_its_events_on_loopback_only(name):
    pod = named(engine_manifest(name), "Deployment", name)["template"]["spec"]
    arguments = pod["containers"][0]["args"]
    events = json.loads(arguments[arguments.index("--kv-events-config") + 1])
    assert events["endpoint"].startswith("tcp://127.0.0.1:")
    assert events["replay_endpoint"].startswith("tcp://127.0.0.1:")


@pytest.mark.parametrize("release", ["a" * 53, "7", "v1.2"])
def test_any_release_name_gives_names_that_a_service_may_have(release):
    for document in chart("cluster", release=release):
        name = document["metadata"]["name"]
        assert name[0].isalpha() and "." not in name and len(name) <= 52
        assert document["metadata"]["labels"]["app.kubernetes.io/instance"] == release


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("image.repository=", "set image.repository"),
        ("tokens.secret=", "set tokens.secret"),
        ("tokens.insecure=true", "only one of"),
        ("tls.mutual=true", "needs tls.secret"),
        ("tls.secret=s,tls.mutual=true,gateway.enabled=true", "set gateway.tlsSecret"),
        ("tls.secret=s,tls.mutual=true,picker.enabled=true", "set picker.tlsSecret"),
        ("inferencePool.selector.app=vllm", "needs picker.enabled"),
        ("inferencePool.failureMode=FailOpen", "picker.apiKeys=false"),
        ("etcd.clientCertificate=true", "needs etcd.tlsSecret"),
        ("etcd.tlsSecret=s", "needs etcd.urls"),
        ("etcd.urls={etcd:2379}", "urls"),
        ("server.replica=3", "replica"),
        ("server.replicas=0", "replicas"),
    ],
)
def test_bad_values_are_refused_by_name(setting, complaint):
    ended = programs.run(*programs.helm_template("least", f"--set={setting}"))
    assert ended.returncode != 0 and complaint in ended.stderr


def test_the_chart_deploys_this_version():
    project = tomllib.loads((programs.CHECKOUT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]
