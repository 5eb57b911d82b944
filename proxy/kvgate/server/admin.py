"""The admin port: probes, metrics and the status page."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from itertools import islice
from time import monotonic

from aiohttp import web

from kvgate.gateway.replies import JSON, retry_headers
from kvgate.server.access import Access
from kvgate.server.connections import Handler
from kvgate.server.reports import Reports
from kvgate.telemetry import Metrics
from kvgate.telemetry.history import STEP_SECONDS
from kvgate.telemetry.page import status_page

MAX_CONNECTIONS = 32
# Of a page that grows with the tenants, before streams get the event loop again.
METRICS_PER_TURN = 100
TENANTS_PER_TURN = 25
_SPANS = {str(seconds): seconds for seconds in STEP_SECONDS}
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PRIVATE_PATHS = ("/", "/status", "/history")
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_NEEDS_KEY = (
    "This page needs a key. Send one of admin.api_keys as `Authorization: Bearer KEY`. If none is "
    "set, use the token of the link that kvgate printed when it started.\n"
)
_ONLY_LOCAL = (
    "Without a key, this page opens only at localhost or a loopback address, and not through a "
    "proxy. Set admin.api_keys to reach it in another way.\n"
)


def admin_handler(
    reports: Reports, metrics: Metrics, access: Access, problem: Callable[[], str | None]
) -> Handler:
    page = status_page()

    async def handle(request: web.BaseRequest, _: int) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="Use GET.\n", headers={"Allow": "GET, HEAD"})
        is_allowed = access.allows(request)
        if request.path in _PRIVATE_PATHS and not is_allowed:
            if not access.takes_keys:
                return web.Response(status=403, text=_ONLY_LOCAL)
            if request.path == "/":  # The page holds no figures, and its script asks for the key.
                return web.Response(status=401, body=page.body, headers=page.headers | _CHALLENGE)
            return web.Response(status=401, text=_NEEDS_KEY, headers=_CHALLENGE)
        match request.path:
            case "/":
                return web.Response(body=page.body, headers=page.headers)
            case "/health":
                return probe_reply(None)
            case "/ready":
                return probe_reply(problem())
            case "/metrics":
                pieces = map(str.encode, metrics.pieces(names_members=is_allowed))
                return await _in_turns(request, _METRICS_TYPE, pieces, METRICS_PER_TURN)
            case "/status":
                return await _in_turns(request, JSON, reports.status(), TENANTS_PER_TURN)
            case "/history":
                return await _history(request, reports)
        return web.Response(status=404, text="No such page.\n")

    return handle


async def _history(request: web.BaseRequest, reports: Reports) -> web.StreamResponse:
    query = request.query
    if (span := _SPANS.get(query.get("seconds", "3600"))) is None:
        return web.Response(status=400, text=f"`seconds` must be {' or '.join(_SPANS)}.\n")
    find = query.get("find", "").strip().casefold()
    opened = query.get("tenant", "")
    spent = await reports.spent_by(opened)
    pieces = reports.overview(monotonic(), span, find, opened, query.get("focused", ""), spent)
    return await _in_turns(request, JSON, pieces, per_turn=1)


async def _in_turns(
    request: web.BaseRequest, content_type: str, pieces: Iterator[bytes], per_turn: int
) -> web.StreamResponse:
    """Sent as it is made, at the reader's pace: with 5,000 tenants a page has tens of megabytes."""
    response = web.StreamResponse(headers={"Content-Type": content_type})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        while request.method == "GET" and (batch := list(islice(pieces, per_turn))):
            if data := b"".join(batch):
                await response.write(data)
            await asyncio.sleep(0)
    return response


def probe_reply(problem: str | None) -> web.Response:
    if problem is None:
        return web.Response(text="ok\n")
    return web.Response(status=503, text=f"{problem}\n", headers=retry_headers(None))
