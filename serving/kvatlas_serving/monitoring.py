"""The routes for probes and Prometheus, which are the same in every program."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST


def health_routes(why_not_ready: Callable[[], str]) -> list[web.RouteDef]:
    """/healthz and /readyz. `why_not_ready` returns an empty string once the program is ready."""

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        reason = why_not_ready()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    return [web.get("/healthz", healthz), web.get("/readyz", readyz)]


def metrics_route(page: Callable[[], Awaitable[bytes]]) -> web.RouteDef:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=await page(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return web.get("/metrics", metrics)


def monitoring_app(
    why_not_ready: Callable[[], str], page: Callable[[], Awaitable[bytes]]
) -> web.Application:
    app = web.Application()
    app.add_routes([*health_routes(why_not_ready), metrics_route(page)])
    return app
