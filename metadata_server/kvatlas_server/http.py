"""The HTTP port: health and readiness."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from kvatlas_server.metrics import exposition
from kvatlas_server.state import State


def http_app(state: State) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if state.serving:
            return web.Response(text="ok\n")
        return web.Response(status=503, text="starting or stopping\n")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(
            body=await exposition(state), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)]
    )
    return app
