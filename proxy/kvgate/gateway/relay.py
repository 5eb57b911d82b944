"""One attempt to have a replica answer a request, and the relaying of that answer."""

import asyncio
import errno
from collections.abc import Callable
from time import monotonic

from aiohttp import web

from kvgate.api import (
    LargeReply,
    Piece,
    StreamReader,
    engine_gave_up,
    error_message,
    usage_of_reply,
    with_limited_cached,
)
from kvgate.gateway.exchange import Awaiting, ClientGone, Exchange
from kvgate.gateway.failures import Bounce, Busy, Crash, LimitTooHigh
from kvgate.gateway.identity import key_for
from kvgate.gateway.incoming import is_plain
from kvgate.gateway.pump import Pump, write_to_client
from kvgate.gateway.replies import EVENT_STREAM, JSON, Replies, complete_retry_hints
from kvgate.outcome import Outcome, Refusal
from kvgate.upstream import Broken, CannotConnect, Connection, Engine, Replica

# A reply up to this size is read whole first, so that a failure in it can still be a status.
WHOLE_BYTES = 256 << 10
_HINT_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry", "endpoint-load-metrics")
_CONTENT_HEADERS = ("metadata", "content-disposition")
_MAX_REASON_CHARS = 500
# How vLLM's messages open.
_ENGINE_DEAD = "EngineCore encountered an issue"
_OVERFLOWS = ("This model's maximum context length", "'max_tokens'")


class _OpenedStream(web.StreamResponse):
    """Its headers leave with its first bytes, as those of aiohttp's whole responses do."""

    _send_headers_immediately = False


class Relay:
    def __init__(
        self, exchange: Exchange, replies: Replies, replica: Replica, engine: Engine
    ) -> None:
        self.streams = exchange.record.stream
        self.may_lift_limit = False
        self.on_open: Callable[[], None] | None = None  # from then on there is no other try
        self._exchange = exchange
        self._replies = replies
        self._replica = replica
        self._engine = engine
        self._answered = False

    async def run(
        self, body: list[Piece], headers: dict[str, str], reader: StreamReader | None
    ) -> web.StreamResponse:
        """Gives the client's response, all but its end. Raises `Bounce` or another `Refusal`.

        It empties `body` once that is sent. With no `reader`, the reply is passed on unread.
        """
        exchange, replica, upstream = self._exchange, self._replica, None
        exchange.record.upstream, exchange.replica = replica.name, replica
        exchange.record.attempts += 1
        exchange.wait_for(Awaiting.UPSTREAM)
        self._engine.begin(self, exchange.since)
        try:
            method, key = exchange.http.method, key_for(exchange, replica)
            pool = replica.client.connections
            upstream = await pool.send(method, exchange.path, body, headers, key)
            body.clear()
            has_events = upstream.headers.get("content-type", "").startswith(EVENT_STREAM)
            if reader and has_events and upstream.status == 200:
                return await self._stream(upstream, reader)
            max_cached_tokens = reader.max_cached_tokens if reader else None
            return await self._plain(upstream, max_cached_tokens, has_events)
        except asyncio.CancelledError:
            exchange.raise_interruption()
            raise
        except CannotConnect as error:
            replica.cannot_connect(error)
            message = "vLLM cannot be reached. Retry shortly."
            raise Bounce(Outcome.UPSTREAM_UNAVAILABLE, message) from error
        except Broken as error:
            raise self._broken(error, maybe_stale=upstream is None) from error
        finally:
            if upstream is not None:
                replica.client.connections.release(upstream)
            exchange.awaiting, exchange.replica = Awaiting.OURSELVES, None
            self._engine.end(self, answered=self._answered)

    def abandon(self) -> None:
        if not self._exchange.record.shadow:
            self._exchange.interrupt(self._failure(Outcome.UPSTREAM_TIMEOUT, "vLLM has stalled."))

    async def _plain(
        self, upstream: Connection, max_cached_tokens: int | None, has_events: bool
    ) -> web.StreamResponse:
        exchange, status, body = self._exchange, upstream.status, b""
        exchange.wait_for(Awaiting.UPSTREAM if has_events else Awaiting.REST_OF_REPLY)
        while not (upstream.is_read or has_events) and len(body) <= WHOLE_BYTES:
            body += await upstream.read()
            exchange.since = monotonic()
        is_served = 200 <= status < 400
        outcome = Outcome.OK if is_served else await self._judge(status, error_message(body))
        self._answered = True
        api = exchange.api if is_served and exchange.api and exchange.api.uses_engine else None
        if api is not None:
            self._engine.progress_at = monotonic()
            outcome = Outcome.UPSTREAM_ERROR if engine_gave_up(body) else outcome
        if outcome is not Outcome.OK:
            exchange.end(outcome)
        headers = self._headers(upstream, outcome)
        if not upstream.is_read:
            response = web.StreamResponse(status=status, headers=headers)
            if max_cached_tokens is None and "content-length" in upstream.headers:
                response.content_length = int(upstream.headers["content-length"])
            reply = LargeReply(api, max_cached_tokens) if api else None
            await self._pass_on(upstream, response, body, reply)
            return response
        if api is not None and outcome is Outcome.OK:
            exchange.usage = usage_of_reply(api, body)
        if api is not None and max_cached_tokens is not None:
            body = with_limited_cached(api, body, max_cached_tokens)
        return web.Response(status=status, body=body, headers=headers)

    async def _pass_on(
        self,
        upstream: Connection,
        response: web.StreamResponse,
        chunk: bytes,
        reply: LargeReply | None,
    ) -> None:
        """At the client's pace, so that a reply of any size takes little memory."""
        exchange = self._exchange
        await self._open(response)
        chunk = chunk or await upstream.read()
        while chunk:
            exchange.since = monotonic()
            await write_to_client(exchange, response, reply.feed(chunk) if reply else chunk)
            chunk = await upstream.read()
        if reply is not None:
            exchange.last_bytes = reply.feed(b"")
            if reply.gave_up:
                exchange.end(Outcome.UPSTREAM_ERROR)
            else:
                exchange.usage = reply.usage

    def _headers(self, upstream: Connection, outcome: Outcome) -> dict[str, str]:
        exchange, given = self._exchange, upstream.headers
        headers = self._replies.headers(exchange, outcome, given.get("content-type", JSON))
        passes_hints = upstream.status != 200 or exchange.record.shadow
        for name in _CONTENT_HEADERS + _HINT_HEADERS * passes_hints:
            if name in given and is_plain(given[name]):
                headers[name] = given[name]
        if upstream.status == 429 and not exchange.record.shadow:
            complete_retry_hints(headers)
        return headers

    async def _judge(self, status: int, reason: str) -> Outcome:
        """The outcome of passing on a failure of vLLM's. Raises if it is not to be passed on."""
        exchange, replica = self._exchange, self._replica
        if status == 400 and self.may_lift_limit and reason.startswith(_OVERFLOWS):
            raise LimitTooHigh
        ours = status == 401 and not exchange.config.keyring.open  # the key that it refused
        if status == 401 or status == 404:
            replica.suspect()  # it may have restarted with another key or model
        if (400 <= status < 500 and not ours) or status == 501:
            return Outcome.UPSTREAM_REFUSED
        if exchange.record.shadow:
            return Outcome.UPSTREAM_REFUSED if status == 503 else Outcome.UPSTREAM_ERROR
        if status == 503:
            raise Busy
        replica.suspect()
        # The reason may quote the prompt, so it goes to the client and not to our log.
        message = f"vLLM failed with status {status}"
        message += f": {reason[:_MAX_REASON_CHARS]}" if reason else "."
        was_alone = self._engine.lone_call is self
        if status == 500 and (reason.startswith(_ENGINE_DEAD) or not await replica.is_alive()):
            raise Crash(message, was_alone=was_alone)
        raise Bounce(Outcome.UPSTREAM_TIMEOUT if status == 504 else Outcome.UPSTREAM_ERROR, message)

    async def _stream(self, upstream: Connection, reader: StreamReader) -> web.StreamResponse:
        exchange = self._exchange
        data = b"" if exchange.record.shadow else await self._opening(upstream, reader)
        if reader.error and not reader.num_events:
            outcome = await self._judge(reader.error.status, reader.error.message)
            self._answered = True
            exchange.end(outcome)
            refusal = Refusal(outcome, reader.error.message)
            return self._replies.refusal(exchange, refusal, reader.error.status)
        headers = self._replies.headers(exchange, Outcome.OK, upstream.headers["content-type"])
        headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        # A write to a socket costs as much as counting a short chat, so few are made.
        response = (_OpenedStream if data else web.StreamResponse)(headers=headers)
        broken = None
        try:
            await self._open(response)
            await Pump(exchange, self._engine, upstream, reader).run(response, data)
        except Broken as error:
            broken = error  # of no matter if the last event has come
        finally:
            # Also when the client leaves, which it may do the moment it has the last event.
            self._answered = reader.num_events > 0
            if reader.error or reader.gave_up:
                exchange.end(Outcome.UPSTREAM_ERROR)
            elif reader.done:
                exchange.end(Outcome.OK)
                exchange.usage = reader.usage
        if not (reader.done or reader.error):
            raise self._broken(broken, maybe_stale=False)
        return response

    async def _opening(self, upstream: Connection, reader: StreamReader) -> bytes:
        """Read up to the first output. vLLM's 200 comes before it knows that it can serve.

        A keep-alive comment ends the wait too: it shows that vLLM has accepted the request, and
        that something on the way to the client needs bytes.
        """
        events = []
        while not (reader.num_events or reader.done or reader.error):
            if not (chunk := await upstream.read()):
                raise self._broken(None, maybe_stale=False)
            events.append(reader.feed(chunk))
            if events[-1].startswith(b":"):
                break
        return b"".join(events)

    async def _open(self, response: web.StreamResponse) -> None:
        self._exchange.stream, self._exchange.record.status = response, response.status
        if self.on_open is not None:
            self.on_open()
        try:
            await response.prepare(self._exchange.http)
        except ConnectionError:
            raise ClientGone from None

    def _broken(self, error: Broken | None, *, maybe_stale: bool) -> Refusal:
        self._replica.suspect()
        if error and getattr(error.__cause__, "errno", None) == errno.ETIMEDOUT:
            return self._failure(Outcome.UPSTREAM_TIMEOUT, "vLLM's host has stopped answering.")
        message = "vLLM closed the connection before its answer was complete."
        failure = self._failure(Outcome.UPSTREAM_ERROR, message)
        if isinstance(failure, Bounce):
            failure.maybe_stale, failure.was_dropped = maybe_stale, True
            failure.was_alone = self._engine.lone_call is self
        return failure

    def _failure(self, outcome: Outcome, message: str) -> Refusal:
        return (Bounce if self._exchange.stream is None else Refusal)(outcome, message)
