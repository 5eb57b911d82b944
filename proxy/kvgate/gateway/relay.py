"""One attempt to have a replica answer a request, and the relaying of that answer."""

import asyncio
from time import monotonic

import aiohttp
from aiohttp import web

from kvgate.api import StreamReader, usage_of_reply, with_limited_cached
from kvgate.gateway.exchange import Awaiting, ClientGone, Exchange
from kvgate.gateway.identity import key_for
from kvgate.gateway.replies import JSON, Replies, retry_headers
from kvgate.outcome import Outcome, Refusal
from kvgate.upstream import CannotConnect, Engine, Replica, Reply

_EVENT_STREAM = "text/event-stream"
_PASSED_HEADERS = ("Retry-After", "retry-after-ms", "x-should-retry", "endpoint-load-metrics")


class Bounce(Refusal):
    """The replica gave no answer and the client has been sent nothing, so another try is safe."""

    def __init__(self, outcome: Outcome, message: str, *, maybe_stale: bool = False) -> None:
        super().__init__(outcome, message)
        self.maybe_stale = maybe_stale  # the fault may lie with a kept connection


class Busy(Bounce):
    def __init__(self) -> None:
        super().__init__(Outcome.QUEUE_FULL, "vLLM is busy. Retry shortly.")


class _OpenedStream(web.StreamResponse):
    """Its headers leave with its first bytes, as those of aiohttp's whole responses do."""

    _send_headers_immediately = False


class Relay:
    def __init__(
        self, exchange: Exchange, replies: Replies, replica: Replica, engine: Engine
    ) -> None:
        self.streams = exchange.record.stream
        self._exchange = exchange
        self._replies = replies
        self._replica = replica
        self._engine = engine
        self._answered = False

    async def run(
        self, body: bytes, headers: dict[str, str], reader: StreamReader
    ) -> web.StreamResponse:
        """Gives the client's response, all but its end. Raises `Bounce` or another `Refusal`."""
        exchange, replica, upstream = self._exchange, self._replica, None
        assert exchange.api is not None
        exchange.record.upstream, exchange.replica = replica.name, replica
        exchange.record.attempts += 1
        exchange.wait_for(Awaiting.UPSTREAM)
        self._engine.begin(self, exchange.since)
        try:
            key = key_for(exchange, replica)
            upstream = await replica.client.connections.post(exchange.api, body, headers, key)
            content_type = upstream.headers.get("Content-Type", JSON)
            if upstream.status == 200 and content_type.startswith(_EVENT_STREAM):
                return await self._stream(upstream, reader)
            return self._whole(upstream, await upstream.content.read(), reader.max_cached_tokens)
        except asyncio.CancelledError:
            exchange.raise_interruption()
            raise
        except CannotConnect as error:
            replica.cannot_connect(error)
            message = "vLLM cannot be reached. Retry shortly."
            raise Bounce(Outcome.UPSTREAM_UNAVAILABLE, message) from error
        except aiohttp.ClientError as error:
            raise self._broken(maybe_stale=upstream is None) from error
        finally:
            if upstream is not None:
                replica.client.connections.release(upstream)
            exchange.awaiting, exchange.replica = Awaiting.OURSELVES, None
            self._engine.end(self, answered=self._answered)

    def abandon(self) -> None:
        if not self._exchange.record.shadow:
            self._exchange.interrupt(self._failure(Outcome.UPSTREAM_TIMEOUT, "vLLM has stalled."))

    def _whole(self, upstream: Reply, body: bytes, max_cached_tokens: int | None) -> web.Response:
        exchange, status = self._exchange, upstream.status
        assert exchange.api is not None
        outcome = Outcome.OK if status == 200 else self._judge(status)
        self._answered = True
        if outcome is not Outcome.OK:
            exchange.end(outcome)
        elif exchange.api.uses_engine:
            exchange.usage = usage_of_reply(exchange.api, body)
            self._engine.progress_at = monotonic()
            if max_cached_tokens is not None:
                body = with_limited_cached(exchange.api, body, max_cached_tokens)
        content_type = upstream.headers.get("Content-Type", JSON)
        headers = self._replies.headers(exchange, outcome, content_type)
        if status != 200 or exchange.record.shadow:
            given = upstream.headers
            headers |= {name: given[name] for name in _PASSED_HEADERS if name in given}
        if status == 429 and not exchange.record.shadow:
            _complete_retry_hints(headers)
        return web.Response(status=status, body=body, headers=headers)

    def _judge(self, status: int) -> Outcome:
        """The outcome of passing on a failure of vLLM's. Raises if it is not to be passed on."""
        ours = status == 401 and not self._exchange.config.keyring.open  # the key that it refused
        if status == 401 or status == 404:
            self._replica.suspect()  # it may have restarted with another key or model
        if (400 <= status < 500 and not ours) or status == 501:
            return Outcome.UPSTREAM_REFUSED
        if self._exchange.record.shadow:
            return Outcome.UPSTREAM_REFUSED if status == 503 else Outcome.UPSTREAM_ERROR
        if status == 503:
            raise Busy
        self._replica.suspect()
        outcome = Outcome.UPSTREAM_TIMEOUT if status == 504 else Outcome.UPSTREAM_ERROR
        raise Bounce(outcome, f"vLLM failed with status {status}.")

    async def _stream(self, upstream: Reply, reader: StreamReader) -> web.StreamResponse:
        exchange = self._exchange
        data = b"" if exchange.record.shadow else await self._opening(upstream.content, reader)
        if reader.error and not reader.num_events:
            outcome, self._answered = self._judge(reader.error.status), True
            exchange.end(outcome)
            refusal = Refusal(outcome, reader.error.message)
            return self._replies.refusal(exchange, refusal, reader.error.status)
        headers = self._replies.headers(exchange, Outcome.OK, upstream.headers["Content-Type"])
        headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        # A write to a socket costs as much as counting a short chat, so few are made.
        kind = _OpenedStream if data else web.StreamResponse
        response = exchange.stream = kind(headers=headers)
        exchange.record.status = 200
        try:
            try:
                await response.prepare(exchange.http)
            except ConnectionError:
                raise ClientGone from None
            await self._pump(upstream.content, reader, response, data)
        except aiohttp.ClientError:
            pass  # judged below, as a stream that ended early
        finally:
            # Also when the client leaves, which it may do the moment it has the last event.
            if reader.error:
                exchange.end(Outcome.UPSTREAM_ERROR)
            elif reader.done:
                exchange.end(Outcome.OK)
                exchange.usage = reader.usage
        if not (reader.done or reader.error):
            raise self._broken(maybe_stale=False)
        return response

    async def _opening(self, content: aiohttp.StreamReader, reader: StreamReader) -> bytes:
        """Read up to the first output. vLLM's 200 comes before it knows that it can serve.

        A keep-alive comment ends the wait too: it shows that vLLM has accepted the request, and
        that something on the way to the client needs bytes.
        """
        events = []
        while not (reader.num_events or reader.done or reader.error):
            if not (chunk := await content.readany()):
                raise self._broken(maybe_stale=False)
            events.append(reader.feed(chunk))
            if events[-1].startswith(b":"):
                break
        return b"".join(events)

    async def _pump(
        self,
        content: aiohttp.StreamReader,
        reader: StreamReader,
        response: web.StreamResponse,
        data: bytes,
    ) -> None:
        """The hot path: each turn is one chunk."""
        exchange, engine = self._exchange, self._engine
        on_client, on_upstream = Awaiting.CLIENT, Awaiting.UPSTREAM
        num_events, output_at = 0, exchange.since
        while True:
            now = monotonic()
            if reader.num_events != num_events:
                if not num_events:
                    exchange.record.first_token_ms = exchange.elapsed_ms()
                    self._answered = True
                num_events = reader.num_events
                engine.progress_at = output_at = now
            if reader.done and content.at_eof():
                exchange.last_bytes = data
            elif data:
                exchange.awaiting, exchange.since = on_client, now
                try:
                    await response.write(data)
                except ConnectionError:
                    raise ClientGone from None
                # Time spent on a slow client is not vLLM's silence, and a comment is not output.
                exchange.awaiting = on_upstream
                exchange.since = output_at = output_at + monotonic() - now
            if num_events and exchange.booking is not None:
                exchange.booking.advance(num_events)
            if not (chunk := await content.readany()):
                return
            data = reader.feed(chunk)

    def _broken(self, *, maybe_stale: bool) -> Refusal:
        self._replica.suspect()
        message = "vLLM closed the connection before its answer was complete."
        return self._failure(Outcome.UPSTREAM_ERROR, message, maybe_stale=maybe_stale)

    def _failure(self, outcome: Outcome, message: str, *, maybe_stale: bool = False) -> Refusal:
        if self._exchange.stream is not None:
            return Refusal(outcome, message)
        return Bounce(outcome, message, maybe_stale=maybe_stale)


def _complete_retry_hints(headers: dict[str, str]) -> None:
    """vLLM's own hint stays as it is. Ours only fills a gap."""
    seconds = headers.get("Retry-After")
    if seconds is None:
        headers.update(retry_headers(None) | headers)
    elif seconds.isdecimal():
        headers.setdefault("retry-after-ms", f"{seconds}000")
