"""Bytes for a client that has had none for long, so that nothing on the way takes it for dead.

The first of them have to send the status, before anybody knows how the request will end. So
whatever would have been the reply is then carried inside the one that is open:

- A stream gets its events as usual, and a refusal as the API's error event.
- A plain reply has no such event, so it is kept alive only for a client that asks, with
  `x-kvgate-keep-alive: true`. That gets spaces, a line of JSON with the real status and headers,
  and the body.
"""

from time import monotonic

import orjson
from aiohttp import web

from kvgate.gateway.exchange import Awaiting, ClientGone, Exchange
from kvgate.gateway.replies import EVENT_STREAM, OUTCOME_HEADER, STREAM_HEADERS, Replies
from kvgate.outcome import Outcome

ASKING_HEADER = "x-kvgate-keep-alive"
PENDING = "pending"
_COMMENT = b": keep-alive\n\n"
# Anthropic's clients time the silence between events, which a comment does not end.
_PING = b'event: ping\ndata: {"type":"ping"}\n\n'


async def keep_alive(exchange: Exchange, replies: Replies) -> None:
    """Does nothing where bytes would do harm. It never waits, so it cannot race with the relay."""
    if exchange.record.outcome is not None or exchange.awaiting is Awaiting.CLIENT:
        return
    try:
        if exchange.stream is None and (response := _opening(exchange, replies)) is not None:
            await exchange.open(response)
        if is_pending(exchange) and not exchange.has_begun:
            exchange.write(b" ")
        elif exchange.api and has_events(exchange):
            exchange.write(_PING if exchange.api.wire.is_anthropic else _COMMENT)
        else:
            return
    except ClientGone:
        pass  # the request's own task is told too
    exchange.sent_at = monotonic()


def has_events(exchange: Exchange) -> bool:
    return exchange.stream is not None and exchange.stream.content_type == EVENT_STREAM


def is_pending(exchange: Exchange) -> bool:
    return exchange.stream is not None and exchange.stream.headers[OUTCOME_HEADER] == PENDING


async def begin(exchange: Exchange, response: web.StreamResponse) -> web.StreamResponse:
    """Sends the reply's status and headers, and gives the response that takes its body."""
    if exchange.stream is None:
        await exchange.open(response)
        return response
    if is_pending(exchange):
        headers = {name.lower(): value for name, value in response.headers.items()}
        exchange.write(orjson.dumps({"status": response.status, "headers": headers}) + b"\n")
        exchange.has_begun = True
    return exchange.stream


def _opening(exchange: Exchange, replies: Replies) -> web.StreamResponse | None:
    if not exchange.http.content.is_eof():
        return None  # a balancer that sees a reply stops sending the body
    if exchange.record.stream and exchange.api and exchange.api.streams:
        headers = replies.headers(exchange, Outcome.OK, f"{EVENT_STREAM}; charset=utf-8")
    elif exchange.http.headers.get(ASKING_HEADER, "").lower() == "true":
        headers = replies.headers(exchange, Outcome.OK, "application/octet-stream")
        headers[OUTCOME_HEADER] = PENDING
    else:
        return None
    return web.StreamResponse(headers=headers | STREAM_HEADERS)
