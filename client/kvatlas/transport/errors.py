"""The errors that kvatlas raises, and the gRPC status of each."""

from typing import ClassVar

from grpc import StatusCode

from kvatlas_core.tenants.quota import Allowance
from kvatlas_proto.v1 import types_pb2


class KvatlasError(Exception):
    """The base of every error here. Its message names the cause."""

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN


class InvalidRequestError(KvatlasError, ValueError):
    """The caller's input is malformed, such as a negative token."""

    code = StatusCode.INVALID_ARGUMENT


class NotFoundError(KvatlasError):
    """The servers know no such model or node."""

    code = StatusCode.NOT_FOUND


class NoEligibleNodeError(KvatlasError):
    """The pool exists, but none of its nodes may take this request."""

    code = StatusCode.FAILED_PRECONDITION


class LimitError(KvatlasError):
    """The request is past one of the stated limits."""

    code = StatusCode.RESOURCE_EXHAUSTED


class OverloadedError(LimitError):
    """No node would be ready for the request within its `wait_s`."""

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message, retry_after_s)
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return str(self.args[0])


class RateLimitError(OverloadedError):
    """The request's tenant is at one of its limits."""

    def __init__(self, message: str, retry_after_s: float, allowance: Allowance) -> None:
        super().__init__(message, retry_after_s)
        self.args, self.allowance = (message, retry_after_s, allowance), allowance


class UnauthenticatedError(KvatlasError):
    """The token is missing or not known to the server."""

    code = StatusCode.UNAUTHENTICATED


class PermissionDeniedError(KvatlasError):
    """The token belongs to another role, or the tenant may not use the model."""

    code = StatusCode.PERMISSION_DENIED


class UnavailableError(KvatlasError):
    """No server answered in time, or a change could not be stored."""

    code = StatusCode.UNAVAILABLE


class SetupError(KvatlasError):
    """A setting, file or port of this process is unusable. No server was at fault."""


_BY_NUMBER: dict[int, type[KvatlasError]] = {
    kind.code.value[0]: kind for kind in KvatlasError.__subclasses__() if kind is not SetupError
}
_BY_NUMBER[StatusCode.DEADLINE_EXCEEDED.value[0]] = UnavailableError
_BY_NUMBER[StatusCode.CANCELLED.value[0]] = UnavailableError
# gRPC gives these for a stream that a proxy resets or cuts, and for a fault in the server.
_BY_NUMBER[StatusCode.INTERNAL.value[0]] = UnavailableError
_BY_NUMBER[StatusCode.UNKNOWN.value[0]] = UnavailableError


def forbidden_model(tenant: str, model: str) -> PermissionDeniedError:
    return PermissionDeniedError(f"the tenant {tenant!r} may not use the model {model!r}")


def read_allowance(allowance: types_pb2.Allowance) -> Allowance:
    return Allowance(*(getattr(allowance, name) for name in Allowance._fields))


def read_error(error: types_pb2.Error) -> KvatlasError:
    """The typed error for a failure inside a stream."""
    if error.HasField("allowance"):
        return RateLimitError(error.message, error.retry_after_s, read_allowance(error.allowance))
    if error.retry_after_s:
        return OverloadedError(error.message, error.retry_after_s)
    return error_for(error.code, error.message)


def error_for(code: StatusCode | int, message: str) -> KvatlasError:
    """The typed error for a gRPC status, given as itself or by its number."""
    number = code.value[0] if isinstance(code, StatusCode) else code
    return _BY_NUMBER.get(number, KvatlasError)(message)
