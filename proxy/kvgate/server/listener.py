"""The two ports, with aiohttp's defaults changed where they do not suit a proxy."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvgate.gateway.replies import retry_headers
from kvgate.telemetry import Metrics
from kvgate.telemetry.page import status_page
from kvgate.telemetry.status import Status

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BACKLOG = 4096  # aiohttp's 128 would drop a burst of connections before admission saw it
# Longer than load balancers keep a connection, so that theirs is the side that closes it.
_IDLE_CONNECTION_SECONDS = 620.0
_MAX_HEADER_BYTES = 32 << 10
_CLOSE_SECONDS = 0.5  # draining is over by the time a port closes


class StartupError(Exception):
    """The proxy cannot start. The message is for people."""


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with a traceback that quotes it, and so perhaps a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger(__name__)
_http_log.addFilter(_is_our_fault)
_OPTIONS: dict[str, Any] = {"access_log": None, "logger": _http_log}


def main_server(
    handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
) -> web.BaseRunner:
    """aiohttp's low-level server: an application's router would only add to each request's cost."""
    server = web.Server(
        handler,
        handler_cancellation=True,  # a client that leaves must free its room at once
        auto_decompress=False,  # or a small body could unpack to any size
        keepalive_timeout=_IDLE_CONNECTION_SECONDS,
        max_field_size=_MAX_HEADER_BYTES,
        **_OPTIONS,
    )
    return web.ServerRunner(server, shutdown_timeout=_CLOSE_SECONDS)


def admin_app(
    status: Callable[[], Status], metrics: Metrics, problem: Callable[[], str | None]
) -> web.BaseRunner:
    page = status_page()

    async def serve_page(_: web.Request) -> web.Response:
        return web.Response(body=page.body, headers=page.headers)

    async def serve_health(_: web.Request) -> web.Response:
        return probe_reply(None)

    async def serve_ready(_: web.Request) -> web.Response:
        return probe_reply(problem())

    async def serve_metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": _METRICS_TYPE}
        return web.Response(body=await metrics.render(), headers=headers)

    async def serve_status(_: web.Request) -> web.Response:
        return web.Response(body=status().to_json(), content_type="application/json")

    app = web.Application()
    app.router.add_get("/", serve_page)
    app.router.add_get("/health", serve_health)
    app.router.add_get("/ready", serve_ready)
    app.router.add_get("/metrics", serve_metrics)
    app.router.add_get("/status", serve_status)
    return web.AppRunner(app, shutdown_timeout=_CLOSE_SECONDS, **_OPTIONS)


def probe_reply(problem: str | None) -> web.Response:
    if problem is None:
        return web.Response(text="ok\n")
    return web.Response(status=503, text=f"{problem}\n", headers=retry_headers(None))


@asynccontextmanager
async def listen(runner: web.BaseRunner, host: str, port: int) -> AsyncIterator[int]:
    """Gives the port, which the system chooses if `port` is 0."""
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        except OSError as error:
            number = error.errno or 0  # negative if the host name does not resolve
            cause = os.strerror(number) if number > 0 else error.strerror or error
            raise StartupError(f"Cannot listen on {host}:{port}: {cause}.") from error
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
