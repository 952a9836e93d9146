"""Narrows a pool to the nodes whose engines can serve a request as it is meant.

The server then applies the rule of eligibility, which knows nothing of routes and engines.
"""

from collections.abc import Collection

from kvatlas_engines import adapter_for
from kvatlas_routing.catalog import PoolSummary
from kvatlas_routing.errors import ApiError
from kvatlas_routing.request import ApiRequest


def engine_for(request: ApiRequest, pool: PoolSummary) -> str:
    """The kind of engine that the request will most likely run on."""
    having = {kind for kind in pool.engines if _has_route(kind, request)}
    return pool.engine if pool.engine in having else max(having, default=pool.engine)


def capable_nodes(
    request: ApiRequest, pool: PoolSummary, nodes: Collection[str] | None
) -> set[str] | None:
    """Among `nodes`, if the router names any. None stands for all of the pool's."""
    limits = [] if nodes is None else [set(nodes)]
    keeps_state = request.holder or (
        request.api.stores_responses and request.body.get("background")
    )
    if pool.is_disaggregated and keeps_state:
        message = "A pool of prefill and decode nodes has no stored or background responses."
        raise ApiError(400, message)
    if request.version and request.version not in {build.version for build in pool.by_build}:
        message = f"No node of {request.pool} runs the version `{request.version[:200]}`."
        raise ApiError(404, message, code="version_not_found")
    if request.holder:
        if request.holder not in pool.listed:
            raise ApiError(400, "The previous response is another model's.", param="model")
        if (state := pool.listed[request.holder].state) in ("draining", "stale", "down"):
            raise ApiError(503, f"The node that has the previous response is {state}.")
        limits.append({request.holder})
    if pool.is_disaggregated and not adapter_for(pool.engine).unsplit_nodes_transfer_kv:
        limits.append({node.node for node in pool.listed.values() if node.role != "both"})
    # If no engine has the route, we let one of them say so.
    kinds = {kind for kind in pool.engines if _has_route(kind, request)} or pool.engines
    if request.lora and (ignoring := {kind for kind in kinds if not _runs_loras(kind, request)}):
        kinds = kinds - ignoring
        if not kinds or (request.holder and pool.listed[request.holder].engine in ignoring):
            title = adapter_for(min(ignoring)).title
            objection = f"cannot run an adapter on {title}, whose base model would answer instead"
            raise ApiError(400, f"{request.path} {objection}.")
    if kinds != pool.engines:
        limits.append({node.node for node in pool.listed.values() if node.engine in kinds})
    capable = set.intersection(*limits) if limits else None
    if capable is not None and not capable:
        raise ApiError(503, "No node can take the request: none is eligible.")
    return capable


def _has_route(kind: str, request: ApiRequest) -> bool:
    routes = adapter_for(kind).routes
    return routes is None or request.path in routes


def _runs_loras(kind: str, request: ApiRequest) -> bool:
    support = (adapter_for(kind).routes or {}).get(request.path)
    return support is None or support.runs_loras
