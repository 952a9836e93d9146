"""The HTTP port: health and readiness."""

from aiohttp import web

from kvatlas_server.state import State


def http_app(state: State) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if state.serving:
            return web.Response(text="ok\n")
        return web.Response(status=503, text="starting or stopping\n")

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    return app
