"""The headers on every reply, and the shape of a refusal."""

import math
import random

from aiohttp import web

from kvgate.api import error_body
from kvgate.fleet.booking import Bookings
from kvgate.gateway.cors import cors_headers
from kvgate.gateway.exchange import Awaiting, Exchange
from kvgate.gateway.routes import allowed_method
from kvgate.outcome import Outcome, Refusal

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
OUTCOME_HEADER = "x-kvgate-outcome"
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_MIN_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 59.0  # some SDKs ignore a hint of a minute or more
_JITTER = 1.25
# After these the connection is of no more use: its body is unread, or the proxy is leaving.
_CLOSING = frozenset({Outcome.BODY_TIMEOUT, Outcome.BODY_TOO_LARGE, Outcome.SHUTTING_DOWN})


class Replies:
    def __init__(self, bookings: Bookings) -> None:
        self._bookings = bookings

    def headers(self, exchange: Exchange, outcome: Outcome, content_type: str) -> dict[str, str]:
        record = exchange.record
        headers = {
            "Content-Type": content_type,
            "x-request-id": record.request_id,
            OUTCOME_HEADER: outcome.value,
            **cors_headers(exchange),
        }
        if record.shadow:
            return headers  # a client that paces itself by the others would behave differently
        if record.counted_tokens is not None:
            headers["x-kvgate-prompt-tokens"] = str(record.counted_tokens)
        if record.queue_ms is not None:
            headers["x-kvgate-queue-ms"] = str(round(record.queue_ms))
        if record.lowered_max_tokens is not None:
            headers["x-kvgate-max-tokens"] = str(record.lowered_max_tokens)
        if exchange.tenant is not None:
            headers.update(self._bookings.accounts.headers(exchange.tenant))
        return headers

    def refusal(self, exchange: Exchange, refusal: Refusal) -> web.Response:
        outcome = refusal.outcome
        status = refusal.status or outcome.status(exchange.config.settings.overload_status)
        headers = self.headers(exchange, outcome, JSON)
        if refusal.is_final:
            headers["x-should-retry"] = "false"
            if refusal.retry_after_seconds is not None:
                headers["Retry-After"] = str(math.ceil(refusal.retry_after_seconds))
        elif status in (429, 503):
            headers |= retry_headers(refusal.retry_after_seconds)
        elif outcome is Outcome.METHOD_NOT_ALLOWED:
            headers["Allow"] = allowed_method(exchange.path)
        elif outcome is Outcome.INVALID_API_KEY:
            headers["WWW-Authenticate"] = "Bearer"
        body = error_body(exchange.api, refusal, status)
        response = web.Response(status=status, body=body, headers=headers)
        if outcome in _CLOSING:
            response.force_close()
        return response


def retry_headers(predicted_seconds: float | None) -> dict[str, str]:
    """SDKs follow the hint exactly, so without jitter a refused burst would return as a burst."""
    low = min(max(predicted_seconds or 0, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
    if low < _MAX_RETRY_SECONDS:
        seconds = random.uniform(low, min(low * _JITTER, _MAX_RETRY_SECONDS))
    else:
        seconds = random.uniform(low / _JITTER, low)
    return {"Retry-After": str(math.ceil(seconds)), "retry-after-ms": str(round(seconds * 1000))}


def complete_retry_hints(headers: dict[str, str]) -> None:
    """vLLM's own hint stays as it is. Ours only fills a gap."""
    seconds = headers.get("retry-after")
    if seconds is None:
        headers.update(retry_headers(None) | headers)
    elif seconds.isdecimal():
        headers.setdefault("retry-after-ms", f"{seconds}000")


async def deliver(exchange: Exchange, response: web.StreamResponse) -> None:
    """Finish the reply here rather than in aiohttp, where nothing would time a slow reader."""
    exchange.record.status = response.status
    exchange.wait_for(Awaiting.CLIENT)
    await response.prepare(exchange.http)
    await response.write_eof(exchange.last_bytes)
