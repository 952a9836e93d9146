"""The client library for routers. docs/api.md is its manual."""

from kvatlas._credentials import Credentials
from kvatlas._errors import (
    InvalidRequestError,
    KvatlasError,
    LimitError,
    NoEligibleNodeError,
    NotFoundError,
    PermissionDeniedError,
    SetupError,
    UnauthenticatedError,
    UnavailableError,
)

__all__ = [
    "Credentials",
    "InvalidRequestError",
    "KvatlasError",
    "LimitError",
    "NoEligibleNodeError",
    "NotFoundError",
    "PermissionDeniedError",
    "SetupError",
    "UnauthenticatedError",
    "UnavailableError",
]
