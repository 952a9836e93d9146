"""The last known nodes of each pool in use, kept for the day that no server answers."""

import contextlib
import threading
from collections.abc import Callable

from kvatlas._fallback import Fallback
from kvatlas.transport.errors import KvatlasError
from kvatlas_proto.v1.router_pb2 import PlaceRequest, PlaceResponse, Target
from kvatlas_proto.v1.types_pb2 import (
    EVICTION_PRIORITY,
    ROLE_BOTH,
    ROLE_DECODE,
    ROLE_PREFILL,
    NodeStatus,
    Role,
)

_REFRESH_S = 5.0
_LEAST_GAP_S = 0.2


class Roster:
    def __init__(self, fetch: Callable[[str], object]) -> None:
        """`fetch(model)` asks a server, and hands what it hears to `remember`."""
        self._fetch = fetch
        self._pools: dict[str, dict[str, NodeStatus]] = {}
        self._names: dict[str, str] = {}
        self._fallbacks: dict[str, tuple[dict[str, NodeStatus], Fallback]] = {}
        self._outdated = threading.Event()
        self._closed = threading.Event()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def nodes(self, model: str) -> dict[str, NodeStatus]:
        return self._pools.get(model, {})

    def fallback(self, model: str) -> Fallback:
        nodes, made = self.nodes(model), self._fallbacks.get(model)
        if not nodes:
            return Fallback(())
        if not made or made[0] is not nodes:
            made = self._fallbacks[model] = nodes, Fallback(nodes.values())
        return made[1]

    def pool_of(self, model: str) -> str:
        """The pool's own name, once its nodes have been listed under any name that they serve."""
        return self._names.get(model) or model

    def remember(self, model: str, nodes: list[NodeStatus]) -> None:
        # A server that has just restarted knows nothing, which is no reason to forget.
        if nodes:
            self._pools[model] = {node.node: node for node in nodes}
            self._names[model] = nodes[0].model
            self._start()

    def meet(self, request: PlaceRequest, response: PlaceResponse) -> None:
        """If a placement names a node that is not listed, keep it and ask for the rest."""
        known, target = self.nodes(request.model), response.target
        if target.node in known and (not request.pair or response.decode.node in known):
            return
        roles = [(target, ROLE_BOTH)]
        if request.pair and response.decode.node != target.node:
            roles = [(target, ROLE_PREFILL), (response.decode, ROLE_DECODE)]
        strangers = [_stranger(request, t, role) for t, role in roles if t.node not in known]
        self.remember(request.model, [*known.values(), *strangers])
        self.refresh_soon()

    def refresh_soon(self) -> None:
        self._outdated.set()

    def close(self) -> None:
        self._closed.set()
        self._outdated.set()

    def _start(self) -> None:
        with self._starting:
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="kvatlas nodes", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while True:
            self._outdated.wait(_REFRESH_S)
            self._outdated.clear()
            for model in list(self._pools):
                with contextlib.suppress(KvatlasError):
                    self._fetch(model)
            if self._closed.wait(_LEAST_GAP_S):
                return


def _stranger(request: PlaceRequest, target: Target, role: Role) -> NodeStatus:
    """Credits the node only with what its placement proves: that it can take such a request."""
    prompt = request.prompt
    return NodeStatus(
        node=target.node,
        endpoint=target.endpoint,
        dp_rank=target.dp_rank if target.HasField("dp_rank") else None,
        role=role,
        version=target.version,
        serving=not request.version,
        adapters=[prompt.lora] if prompt.lora else [],
        adapters_known=True,
        engine={
            "kind": target.engine_kind,
            "served_names": target.served_names,
            "context_tokens": prompt.length + 1,
            "local_rank": target.local_rank if target.HasField("local_rank") else None,
            "eviction": EVICTION_PRIORITY if target.HasField("retention") else None,
        },
    )
