"""A real control plane without nodes, and a stand-in for the kubelet."""

import itertools
import json
import ssl
import sys
import threading
import urllib.request

from tests.deploy.programs import NAMESPACE, output, run, tool
from tests.support.changing_fleets import REPLY_TOKENS
from tests.support.processes import free_address, free_port, wait_until

ADMIN_TOKEN, ENGINE_PORT = "admin-token", 8000
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
LABELS = {"app": "engine", "example.com/tier": "gpu"}


class ControlPlane:
    def __init__(self, processes):
        self._folder = folder = processes.folder
        etcd, port = f"http://{free_address()}", free_port()
        self.url, self._ca = f"https://127.0.0.1:{port}", folder / "certs/apiserver.crt"
        processes.program(
            *(tool("etcd"), f"--data-dir={folder}/etcd", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            f"--listen-peer-urls=http://{free_address()}",
        )
        output(tool("openssl"), "genrsa", "-out", folder / "accounts.key", "2048")
        (folder / "tokens.csv").write_text(f"{ADMIN_TOKEN},admin,admin,system:masters\n")
        self.api_server = processes.program(
            *(tool("kube-apiserver"), f"--etcd-servers={etcd}", f"--cert-dir={folder}/certs"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *("--endpoint-reconciler-type=none", "--authorization-mode=RBAC"),
            *(f"--token-auth-file={folder}/tokens.csv", "--service-cluster-ip-range=10.0.0.0/24"),
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            "--service-account-issuer=https://kubernetes.default.svc",
        )
        self.wait_until_ready()
        self.admin = ["--kubeconfig", self.kubeconfig("admin", ADMIN_TOKEN), "-n", NAMESPACE]
        processes.program(
            *(tool("kube-controller-manager"), *self.admin[:2], "--secure-port=0"),
            *("--leader-elect=false", "--controllers=deployment,replicaset,serviceaccount"),
        )
        self.kubectl("create", "namespace", NAMESPACE)

    def wait_until_ready(self):
        wait_until(lambda: self.call("GET", PODS), 90, OSError)

    def kubeconfig(self, name, token):
        path = self._folder / f"{name}.kubeconfig"
        cluster = {"server": self.url, "certificate-authority": str(self._ca)}
        settings = {"apiVersion": "v1", "kind": "Config", "current-context": "c"}
        settings["clusters"] = [{"name": "c", "cluster": cluster}]
        settings["users"] = [{"name": name, "user": {"token": token}}]
        settings["contexts"] = [{"name": "c", "context": {"cluster": "c", "user": name}}]
        path.write_text(json.dumps(settings))
        return path

    def kubectl(self, *arguments, **options):
        return output(tool("kubectl"), *self.admin, *arguments, **options)

    def may(self, account, verb, resource):
        asking = [
            "auth",
            "can-i",
            verb,
            resource,
            f"--as=system:serviceaccount:{NAMESPACE}:{account}",
        ]
        return run(tool("kubectl"), *self.admin, *asking).returncode == 0

    def call(self, method, path, patch=None):
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        headers |= {"Content-Type": "application/merge-patch+json"} if patch else {}
        body = patch and json.dumps(patch).encode()
        request = urllib.request.Request(self.url + path, body, headers, method=method)
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._ca))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        with opener.open(request, timeout=10) as response:
            return json.load(response)


class EnginePods:
    """A Deployment whose pods are simulated engines. Every second one has an IPv6 address.

    A pod that is deleted gets SIGTERM at once, which cuts off the replies that it is generating.
    """

    def __init__(self, plane, processes, api_key):
        self._plane, self._processes, self._api_key = plane, processes, api_key
        self._running, self._numbers = {}, itertools.count(1)
        pod = {"nodeName": "node", "containers": [{"name": "engine", "image": "simulated"}]}
        template = {"metadata": {"labels": LABELS}, "spec": pod}
        spec = {"replicas": 2, "selector": {"matchLabels": LABELS}, "template": template}
        deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "engine"}}
        plane.kubectl("apply", "-f", "-", input=json.dumps(deployment | {"spec": spec}))
        self._done, self._thread = (
            threading.Event(),
            threading.Thread(target=self._run, daemon=True),
        )
        self._thread.start()

    def pods(self):
        return self._plane.call("GET", f"{PODS}?labelSelector=app%3Dengine")["items"]

    def scale(self, count):
        self._plane.kubectl("scale", "deployment/engine", f"--replicas={count}")

    def roll(self):
        self._plane.kubectl("rollout", "restart", "deployment/engine")
        self._plane.kubectl("rollout", "status", "deployment/engine", "--timeout=120s")

    def close(self):
        self._done.set()
        self._thread.join()

    def _run(self):
        while not self._done.wait(0.2):
            try:
                for pod in self.pods():
                    self._sync(pod)
            except OSError:
                continue  # the API server is restarting

    def _sync(self, pod):
        name = pod["metadata"]["name"]
        if pod["metadata"].get("deletionTimestamp"):
            if name in self._running:
                self._running.pop(name)[0].stop()
            self._plane.call("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
        elif name not in self._running:
            self._running[name] = _, address = self._start()
            status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
            self._plane.call("PATCH", f"{PODS}/{name}/status", {"status": status})
        elif not pod["status"].get("conditions") and "Simulating" in self._running[name][0].log:
            ready = {"conditions": [{"type": "Ready", "status": "True"}]}
            self._plane.call("PATCH", f"{PODS}/{name}/status", {"status": ready})

    def _start(self):
        number = next(self._numbers)
        address = f"10.1.0.{number}" if number % 2 else f"fd00::{number}"
        output("ip", "address", "add", address, "dev", "lo")
        everywhere = "*" if number % 2 else "[::]"
        engine = self._processes.program(
            *(sys.executable, "-m", "kvatlas_sim.engine", f"--api-key={self._api_key}"),
            *(f"--host={address}", f"--port={ENGINE_PORT}"),
            *(f"--{name}=tcp://{everywhere}:{free_port()}" for name in ("events", "replay")),
            *("--decode-s-per-token=0.01", f"--reply-tokens={REPLY_TOKENS}"),
        )
        return engine, address
