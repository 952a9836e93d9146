"""`k8s:NAMESPACE/SELECTOR:PORT`: an engine in each pod that a label selector matches."""

import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp
from kubernetes_asyncio import client, config, watch

from kvatlas import SetupError
from kvatlas_agent.discovery.base import FoundEngine, SourceError, url_of

_CALL_S = 10
_WATCH_S = 60  # then a new watch begins, so a connection that died silently is noticed
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"

Pod = dict[str, Any]


class KubernetesSource:
    """It has the pod's service account, or else what `kubectl` would use."""

    def __init__(self, namespace: str, selector: str, port: str, scheme: str) -> None:
        """`port` is a number, or the name of a container's port."""
        self.name = f"k8s:{namespace}/{selector}:{port}"
        self._namespace, self._selector = namespace, selector
        self._port, self._scheme = port, scheme

    async def listings(self) -> AsyncIterator[list[FoundEngine]]:
        async with self._api() as api:
            chosen: dict[str, Any] = {
                "namespace": self._namespace,
                "label_selector": self._selector,
            }
            listed = await _json(
                await api.list_namespaced_pod(
                    **chosen, _preload_content=False, _request_timeout=_CALL_S
                )
            )
            engines = {pod["metadata"]["name"]: self._engine_in(pod) for pod in listed["items"]}
            version = listed["metadata"]["resourceVersion"]
            yield list(filter(None, engines.values()))
            while True:
                events = watch.Watch(return_type="object").stream(
                    api.list_namespaced_pod,
                    **chosen,
                    resource_version=version,
                    allow_watch_bookmarks=True,
                    timeout_seconds=_WATCH_S,
                    _request_timeout=_WATCH_S + _CALL_S,
                )
                async with events:
                    async for event in events:
                        pod = event["raw_object"]
                        version = pod["metadata"]["resourceVersion"]
                        if event["type"] == "DELETED":
                            engines.pop(pod["metadata"]["name"], None)
                        elif event["type"] != "BOOKMARK":
                            engines[pod["metadata"]["name"]] = self._engine_in(pod)
                        yield list(filter(None, engines.values()))

    async def set_deletion_costs(self, costs: dict[str, int]) -> None:
        """By pod name. Raises SourceError."""
        async with self._api() as api:
            for pod, cost in costs.items():
                patch = {"metadata": {"annotations": {_DELETION_COST: str(cost)}}}
                try:
                    await api.patch_namespaced_pod(
                        pod, self._namespace, patch, _request_timeout=_CALL_S
                    )
                except client.ApiException as error:
                    if error.status != 404:
                        raise

    @contextlib.asynccontextmanager
    async def _api(self) -> AsyncIterator[Any]:
        settings = client.Configuration()
        try:
            config.load_incluster_config(client_configuration=settings)
        except config.ConfigException:
            try:
                await config.load_kube_config(client_configuration=settings, persist_config=False)
            except config.ConfigException as error:
                raise SetupError(
                    f"--discover {self.name} needs a service account's token or KUBECONFIG: {error}"
                ) from None
        with _as_source_errors():
            async with client.ApiClient(settings) as connection:
                yield client.CoreV1Api(connection)

    def _engine_in(self, pod: Pod) -> FoundEngine | None:
        about, status = pod["metadata"], pod.get("status", {})
        address, port = status.get("podIP"), self._port_of(pod)
        # A pod that has ended keeps its address in its status, though another may have it by now.
        if not (address and port) or status.get("phase") in ("Succeeded", "Failed"):
            return None
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        is_ready = conditions.get("Ready") == "True" and not about.get("deletionTimestamp")
        url = url_of(self._scheme, address, port)
        return FoundEngine(url, about["name"], about["uid"], url, is_ready)

    def _port_of(self, pod: Pod) -> int | None:
        if self._port.isdecimal():
            return int(self._port)
        ports = (port for each in pod["spec"]["containers"] for port in each.get("ports", ()))
        return next(
            (port["containerPort"] for port in ports if port.get("name") == self._port), None
        )


async def _json(response: aiohttp.ClientResponse) -> Any:
    content = await response.json()
    if not response.ok:
        raise SourceError(f"the API server says: {content.get('message')}")
    return content


@contextlib.contextmanager
def _as_source_errors() -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        raise SourceError(f"the API server answers {error.status}: {error.reason}") from None
    except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
        raise SourceError(str(error) or "the API server does not answer") from None
