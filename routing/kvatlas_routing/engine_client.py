"""HTTP requests to engines."""

import errno
import ssl
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager

import aiohttp

from kvatlas_routing.errors import ApiError

HTTP_FAILURES = (aiohttp.ClientError, TimeoutError)

_CONNECT_S = 3.0
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL)
_NOBODY_THERE = (errno.ECONNREFUSED, errno.EHOSTUNREACH)
_OUR_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)
# These are about the engine's connection and its server, not about the answer.
_NOT_PASSED_BACK = frozenset(
    {
        *("connection", "keep-alive", "proxy-authenticate", "te", "trailer", "upgrade"),
        *("content-encoding", "content-length", "transfer-encoding"),
        *("alt-svc", "date", "location", "server", "server-timing", "set-cookie"),
        "x-request-id",  # the caller gets ours
    }
)


def open_session(tls: ssl.SSLContext | bool = True) -> aiohttp.ClientSession:
    # An engine closes an idle connection after 5 s, and a request that meets the close is lost.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=tls)
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
    )


class EngineClient:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        authorize: Callable[[str], Mapping[str, str]],
        timeout_s: float,
    ) -> None:
        """`authorize` gives the headers with the API key for an endpoint."""
        self._authorize = authorize
        self._session = session
        self.timeout_s = timeout_s

    def send(
        self,
        endpoint: str,
        path: str,
        content: bytes | None,
        headers: Mapping[str, str],
        *,
        timed: bool = True,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """POST `content`, or GET. Leaving the block early makes the engine abort the request.

        Without `timed`, it is for the caller to give up on an engine that sends nothing.
        """
        read_s = self.timeout_s if timed else None
        return self._session.request(
            "GET" if content is None else "POST",
            endpoint.rstrip("/") + path,
            data=content,
            headers={**headers, **self._authorize(endpoint)},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=read_s),
            allow_redirects=False,
        )


def passed_back(headers: Mapping[str, str]) -> dict[str, str]:
    """Those of an engine's response headers that are meant for the caller."""
    lowered = ((name.lower(), value) for name, value in headers.items())
    return {
        name: value
        for name, value in lowered
        if name not in _NOT_PASSED_BACK
        and not name.startswith(("x-kvatlas-", "access-control-", ":"))
        and value.isascii()
        and value.isprintable()
    }


def refusal(node: str, status: int, body: bytes, headers: dict[str, str]) -> ApiError:
    if status in (401, 403):  # passed on, it would blame the caller's key
        return ApiError(502, f"{node} refused the gateway's engine API key.")
    error = ApiError.from_engine(status if status >= 400 else 502, body)
    error.headers = {name: value for name, value in headers.items() if name != "content-type"}
    return error


def outage(node: str, failure: Exception) -> ApiError:
    if isinstance(failure, aiohttp.InvalidURL):
        error = ApiError(502, f"{node} has no usable URL; give its agent --advertise-url.")
    elif isinstance(failure, TimeoutError):
        error = ApiError(504, f"{node} did not answer in time.")
    elif isinstance(failure, OSError) and failure.errno in _OUR_OWN_LIMITS:
        message = f"The gateway cannot open another connection: {failure.strerror}."
        error = ApiError(503, message, headers={"Retry-After": "1"})
        error.blameless = True
    else:
        error = ApiError(502, f"The connection to {node} failed ({type(failure).__name__}).")
    error.never_ran = isinstance(failure, _NOT_CONNECTED)
    error.unreachable = isinstance(failure, aiohttp.ConnectionTimeoutError) or (
        isinstance(failure, aiohttp.ClientConnectorError) and failure.errno in _NOBODY_THERE
    )
    return error
