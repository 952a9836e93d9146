"""The HTTP port: health, readiness and metrics for anyone, and the status page for operators."""

import asyncio
import base64
import time
from collections.abc import Awaitable, Callable
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from kvatlas import KvatlasError, NotFoundError
from kvatlas_proto.v1.status_pb2 import HistoryRequest
from kvatlas_server.api.access import AccessRole
from kvatlas_server.api.streams import CallGuard
from kvatlas_server.status.cluster_status import ClusterStatus
from kvatlas_server.status.history import PoolHistories
from kvatlas_server.status.sliced_json import to_json
from kvatlas_serving.monitoring import monitoring_app

_FRESH_S = 1.0  # the status is cached this long, so that many viewers cost no more than one
_SCRIPTS = (
    "page",
    "address",
    "charts",
    "dom",
    "figures",
    "history",
    "nodes",
    "traffic",
    "uplot/uplot",
)
_FILES = {
    "/": ("index.html", "text/html"),
    **{f"/{name}.css": (f"{name}.css", "text/css") for name in ("page", "uplot/uplot")},
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


Metrics = Callable[[], Awaitable[bytes]]


class _StatusPage:
    def __init__(
        self, call_guard: CallGuard, status: ClusterStatus, histories: PoolHistories
    ) -> None:
        self._call_guard, self._cluster, self._histories = call_guard, status, histories
        self._building = asyncio.Lock()
        self._status, self._built_at = b"", float("-inf")

    async def status(self, request: web.Request) -> web.Response:
        self._admit(request)
        async with self._building:
            if time.monotonic() - self._built_at > _FRESH_S:
                self._status = await to_json(await self._cluster.whole())
                self._built_at = time.monotonic()
        return web.Response(body=self._status, content_type="application/json", headers=_HEADERS)

    async def history(self, request: web.Request) -> web.Response:
        self._admit(request)
        model, node = (request.query.get(name, "") for name in ("model", "node"))
        try:
            history = await self._histories.find(HistoryRequest(model=model, node=node))
        except KvatlasError as error:
            status = 404 if isinstance(error, NotFoundError) else 503
            return web.Response(status=status, text=f"{error}\n", headers=_HEADERS)
        body = await to_json(history)
        return web.Response(body=body, content_type="application/json", headers=_HEADERS)

    def file(self, name: str, content_type: str) -> Handler:
        text = (files("kvatlas_server.status") / "page" / name).read_text(encoding="utf-8")

        async def send(request: web.Request) -> web.Response:
            self._admit(request)
            return web.Response(text=text, content_type=content_type, headers=_HEADERS)

        return send

    def _admit(self, request: web.Request) -> None:
        """Any refusal is a 401, since only that makes a browser ask for the password again."""
        try:
            authorization = _as_bearer(request.headers.get("Authorization", ""))
            self._call_guard.access.check(authorization, AccessRole.VIEWER, AccessRole.ADMIN)
        except KvatlasError as error:
            raise web.HTTPUnauthorized(
                text=f"{error}; in a browser, give a viewer token as the password\n",
                headers=_HEADERS | {"WWW-Authenticate": 'Basic realm="kvatlas", charset="UTF-8"'},
            ) from None


def http_app(
    call_guard: CallGuard, status: ClusterStatus, histories: PoolHistories, metrics: Metrics
) -> web.Application:
    page = _StatusPage(call_guard, status, histories)
    app = monitoring_app(call_guard.why_not_ready, metrics)
    app.router.add_get("/history.json", page.history)
    app.router.add_get("/status.json", page.status)
    for path, (name, content_type) in _FILES.items():
        app.router.add_get(path, page.file(name, content_type))
    return app


def _as_bearer(authorization: str) -> str:
    """A browser sends the token as a password, under any user name."""
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return authorization
    try:
        return "Bearer " + base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return ""
