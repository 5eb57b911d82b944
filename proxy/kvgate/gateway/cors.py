"""Lets the pages of `allowed_origins` call kvgate from a browser."""

from aiohttp import web

from kvgate.gateway.exchange import Exchange
from kvgate.gateway.incoming import is_plain

_PREFLIGHT_SECONDS = 600
# A browser ignores the star when it sends cookies, so those that SDKs act on are named too.
_EXPOSED = "*, retry-after, retry-after-ms, x-should-retry, x-request-id, x-kvgate-outcome"


def cors_headers(exchange: Exchange) -> dict[str, str]:
    if not (allowed := exchange.config.settings.allowed_origins):
        return {}
    origin = exchange.http.headers.get("Origin", "")
    if not (origin and is_plain(origin) and (origin.lower() in allowed or "*" in allowed)):
        return {"Vary": "Origin"}
    headers = {
        "Vary": "Origin",
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Expose-Headers": _EXPOSED,
    }
    # A gateway in front may take a cookie as proof of who calls, so `*` does not grant this.
    if origin.lower() in allowed:
        headers["Access-Control-Allow-Credentials"] = "true"
    return headers


def preflight_reply(exchange: Exchange) -> web.Response | None:
    """A browser sends no key with this question, so it is answered for any path."""
    asked = exchange.http.headers
    if exchange.http.method != "OPTIONS" or "Access-Control-Request-Method" not in asked:
        return None
    if "Access-Control-Allow-Origin" not in (headers := cors_headers(exchange)):
        return None
    for wanted, granted in (("Method", "Methods"), ("Headers", "Headers")):
        if (value := asked.get(f"Access-Control-Request-{wanted}")) and is_plain(value):
            headers[f"Access-Control-Allow-{granted}"] = value
    headers["Access-Control-Max-Age"] = str(_PREFLIGHT_SECONDS)
    return web.Response(status=204, headers=headers)
