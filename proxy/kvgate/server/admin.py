"""The admin port: probes, metrics and the status page."""

from collections.abc import Callable

from aiohttp import web

from kvgate.gateway.replies import retry_headers
from kvgate.server.connections import Handler
from kvgate.telemetry import Metrics
from kvgate.telemetry.page import status_page
from kvgate.telemetry.status import Status

MAX_CONNECTIONS = 32
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def admin_handler(
    status: Callable[[], Status], metrics: Metrics, problem: Callable[[], str | None]
) -> Handler:
    page = status_page()

    async def handle(request: web.BaseRequest, _: int) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="Use GET.\n", headers={"Allow": "GET, HEAD"})
        match request.path:
            case "/":
                return web.Response(body=page.body, headers=page.headers)
            case "/health":
                return probe_reply(None)
            case "/ready":
                return probe_reply(problem())
            case "/metrics":
                headers = {"Content-Type": _METRICS_TYPE}
                return web.Response(body=await metrics.render(), headers=headers)
            case "/status":
                return web.Response(body=status().to_json(), content_type="application/json")
        return web.Response(status=404, text="No such page.\n")

    return handle


def probe_reply(problem: str | None) -> web.Response:
    if problem is None:
        return web.Response(text="ok\n")
    return web.Response(status=503, text=f"{problem}\n", headers=retry_headers(None))
