"""The names that the Gateway API Inference Extension and llm-d give to headers and metadata."""

from collections.abc import Iterable

from kvatlas_engines import ADAPTERS, UNKNOWN
from kvatlas_gateway.ext_proc.stream import ProxiedRequest, read_metadata

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"

BALANCER = "envoy.lb"  # the namespace of the next two
DESTINATION = "x-gateway-destination-endpoint"  # a header too
SERVED = f"{DESTINATION}-served"

PREFILL_HOST = "x-prefiller-host-port"
OBJECTIVE = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
FAIRNESS_ID = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")

# With these a caller could make the proxy, or llm-d's sidecar, call a host of its choice.
_STEERING = (
    DESTINATION,
    PREFILL_HOST,
    "x-prefiller-url",
    "x-encoder-hosts-ports",
    "x-data-parallel-host-port",
    "x-kv-cache-source-host-port",
)


def steering_headers(request: ProxiedRequest) -> list[str]:
    """Those of its headers that must not go on. An engine's would let it choose a rank."""
    adapters = UNKNOWN, *ADAPTERS.values()
    engines = tuple(name for a in adapters for name in (a.rank_header.lower(), *a.steering_headers))
    return [name for name in request.headers if name in _STEERING or name.startswith(engines)]


def header(request: ProxiedRequest, spellings: Iterable[str]) -> str:
    return next(filter(None, map(request.headers.get, spellings)), "")


def subset_of(request: ProxiedRequest) -> set[str] | None:
    """The endpoints that the proxy allows, or None if it allows all."""
    hint = read_metadata(request.metadata, f"{BALANCER}.subset_hint", f"{DESTINATION}-subset")
    if hint is None:
        return None
    entries = hint if isinstance(hint, list) else [hint]
    return {part.strip() for entry in entries for part in str(entry).split(",")}
