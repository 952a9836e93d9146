"""The client library for routers. docs/reference/api.md is its manual."""

from kvatlas._async_client import AsyncClient
from kvatlas._client import Client
from kvatlas._placement import Placement
from kvatlas._results import (
    Cost,
    NodeState,
    NodeStatus,
    Overlap,
    Overlaps,
    Prestage,
    Renewals,
    Target,
)
from kvatlas.transport.credentials import Credentials
from kvatlas.transport.errors import (
    InvalidRequestError,
    KvatlasError,
    LimitError,
    NoEligibleNodeError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    RateLimitError,
    SetupError,
    UnauthenticatedError,
    UnavailableError,
)
from kvatlas_core.fleet.miss import Comparison, Miss
from kvatlas_core.fleet.request import GaveWay, Mark, Rival, TokenCounts
from kvatlas_core.tenants.quota import Allowance

__all__ = [
    "Allowance",
    "AsyncClient",
    "Client",
    "Comparison",
    "Cost",
    "Credentials",
    "GaveWay",
    "InvalidRequestError",
    "KvatlasError",
    "LimitError",
    "Mark",
    "Miss",
    "NoEligibleNodeError",
    "NodeState",
    "NodeStatus",
    "NotFoundError",
    "Overlap",
    "Overlaps",
    "OverloadedError",
    "PermissionDeniedError",
    "Placement",
    "Prestage",
    "RateLimitError",
    "Renewals",
    "Rival",
    "SetupError",
    "Target",
    "TokenCounts",
    "UnauthenticatedError",
    "UnavailableError",
]
