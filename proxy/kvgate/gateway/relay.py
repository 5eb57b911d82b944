"""One attempt to have a replica answer a request, and the relaying of that answer."""

import asyncio
import contextlib
import errno
from collections.abc import Callable
from time import monotonic

from aiohttp import web

from kvgate.api import (
    LargeReply,
    Output,
    Piece,
    StreamReader,
    engine_gave_up,
    error_message,
    usage_of_reply,
    with_limited_cached,
)
from kvgate.api.joint import Opening
from kvgate.gateway import keep_alive
from kvgate.gateway.exchange import Awaiting, Exchange
from kvgate.gateway.failures import Bounce, Busy, Cause, Crash, Leave, LimitTooHigh
from kvgate.gateway.follower import Follower
from kvgate.gateway.identity import key_for
from kvgate.gateway.incoming import is_plain
from kvgate.gateway.pump import Pump, write_to_client
from kvgate.gateway.replies import EVENT_STREAM, JSON, STREAM_HEADERS, Replies, complete_retry_hints
from kvgate.outcome import Outcome, Refusal
from kvgate.upstream import Broken, CannotConnect, Connection, Engine, Replica

# A reply up to this size is read whole first, so that a failure in it can still be a status.
WHOLE_BYTES = 256 << 10
_HINT_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry", "endpoint-load-metrics")
_CONTENT_HEADERS = ("metadata", "content-disposition")
_MAX_REASON_CHARS = 500
# What opens a stream and what aborts it come from one step of the engine, so they are close.
_ABORT_SECONDS = 0.25
# How vLLM's messages open.
_ENGINE_DEAD = ("The server had an error while processing", "EngineCore encountered an issue")
_SHUTTING_DOWN = "cannot schedule new futures after shutdown"
_OVERFLOWS = ("This model's maximum context length", "'max_tokens'")


class _OpenedStream(web.StreamResponse):
    """Its headers leave with its first bytes, as those of aiohttp's whole responses do.

    aiohttp has no public way to ask for that, so tests/server/test_aiohttp.py pins this name.
    """

    _send_headers_immediately = False


class Relay:
    def __init__(
        self, exchange: Exchange, replies: Replies, replica: Replica, engine: Engine
    ) -> None:
        self.streams = exchange.record.stream
        self.may_lift_limit = False
        self.on_open: Callable[[], None] | None = None  # from then on there is no other try
        self.follower: Follower | None = None
        self.may_leave: Callable[[], bool] | None = None  # whether another replica could take it
        self._is_flowing = False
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
            if self.follower and self.follower.is_continuing and upstream.status != 200:
                raise await self._not_continued(upstream.status)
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

    def leave(self) -> None:
        if self.may_leave is None or not self.may_leave():
            return
        if self._is_flowing and self.follower is not None:
            self.follower.wish_to_stop(Cause.DRAIN)
        elif self._may_try_again:
            self._exchange.interrupt(Leave(Cause.DRAIN))

    @property
    def _may_try_again(self) -> bool:
        can_go_on = self.follower is not None and self.follower.answer.can_go_on
        return not self._exchange.has_begun or (can_go_on and not self._exchange.record.outcome)

    async def _plain(
        self, upstream: Connection, max_cached_tokens: int | None, has_events: bool
    ) -> web.StreamResponse:
        exchange, status, body = self._exchange, upstream.status, b""
        exchange.wait_for(Awaiting.UPSTREAM if has_events else Awaiting.REST_OF_REPLY)
        while not (upstream.is_read or has_events) and len(body) <= WHOLE_BYTES:
            body += await upstream.read()
            exchange.since = monotonic()
        is_served = 200 <= status < 400
        # vLLM has a stream's status out before its engine hears of the request.
        may_have_run = not self.streams
        reason = "" if is_served else error_message(body)
        outcome = Outcome.OK if is_served else await self._judge(status, reason, may_have_run)
        api, usage = exchange.api, None
        is_work = is_served and (api.uses_engine if api else exchange.is_unknown_work)
        if is_work and upstream.is_read:
            usage = usage_of_reply(api, body)
        if is_work and api and api.generates and upstream.is_read and engine_gave_up(body):
            if usage and not usage.output_tokens:
                raise await self._not_begun()
            outcome = Outcome.UPSTREAM_ERROR
        self._answered = True
        if is_work and api:
            self._engine.progress_at = monotonic()
        if keep_alive.has_events(exchange):  # so this reply cannot be passed on as it is
            if is_served:
                raise Refusal(Outcome.UPSTREAM_ERROR, "vLLM did not answer with a stream.")
            raise Refusal(outcome, reason or f"vLLM answered with status {status}.", status=status)
        if outcome is not Outcome.OK:
            exchange.end(outcome)
        headers = self._headers(upstream, outcome)
        if not upstream.is_read:
            response = web.StreamResponse(status=status, headers=headers)
            if max_cached_tokens is None and "content-length" in upstream.headers:
                response.content_length = int(upstream.headers["content-length"])
            exchange.output = Output(api) if has_events and is_work else None
            reply = LargeReply(api, max_cached_tokens) if is_work else None
            return await self._pass_on(upstream, await self._begin(response), body, reply)
        if outcome is Outcome.OK:
            exchange.usage = usage
        if is_work and api and max_cached_tokens is not None:
            body = with_limited_cached(api, body, max_cached_tokens)
        return web.Response(status=status, body=body, headers=headers)

    async def _pass_on(
        self,
        upstream: Connection,
        response: web.StreamResponse,
        chunk: bytes,
        reply: LargeReply | None,
    ) -> web.StreamResponse:
        """At the client's pace, so that a reply of any size takes little memory."""
        exchange, output = self._exchange, self._exchange.output
        is_rewritten = exchange.max_cached_tokens is not None  # else nothing is held back
        chunk = chunk or await upstream.read()
        while chunk:
            exchange.since = monotonic()
            ready = reply.feed(chunk) if reply else chunk
            if output is not None and output.add_text(chunk):
                output.has_begun, output.num_events = True, output.num_events + 1
            await write_to_client(exchange, response, ready if is_rewritten else chunk)
            chunk = await upstream.read()
        if reply is not None:
            rest, exchange.usage = reply.feed(b""), reply.usage
            exchange.last_bytes = rest if is_rewritten else b""
            if reply.gave_up:
                exchange.end(Outcome.UPSTREAM_ERROR)
        return response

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

    async def _judge(self, status: int, reason: str, may_have_run: bool) -> Outcome:
        """The outcome of passing on a failure of vLLM's. Raises if it is not to be passed on."""
        exchange, replica = self._exchange, self._replica
        if status == 400 and self.may_lift_limit and reason.startswith(_OVERFLOWS):
            raise LimitTooHigh
        ours = status == 401 and not exchange.config.keyring.open  # the key that it refused
        if status == 401 or status == 404:
            replica.suspect()  # it may have restarted with another key or model
        if (400 <= status < 500 and not ours) or status == 501:
            return Outcome.UPSTREAM_REFUSED
        if status == 503:
            if exchange.record.shadow:
                return Outcome.UPSTREAM_REFUSED
            raise Busy
        # The reason may quote the prompt, so it goes to the client and not to our log.
        message = f"vLLM failed with status {status}"
        message += f": {reason[:_MAX_REASON_CHARS]}" if reason else "."
        was_alone = self._engine.lone_call is self
        if status == 500 and may_have_run and not reason.startswith(_SHUTTING_DOWN):
            is_dead = not await replica.is_alive()
            if is_dead or reason.startswith(_ENGINE_DEAD):
                await replica.examine(self._engine)
                if exchange.record.shadow:
                    return Outcome.UPSTREAM_ERROR
                raise Crash(message, was_alone=was_alone)
        if not await replica.examine(self._engine):
            raise Bounce(Outcome.UPSTREAM_UNAVAILABLE, f"{message} Retry shortly.")
        if exchange.record.shadow:
            return Outcome.UPSTREAM_ERROR
        raise Bounce(Outcome.UPSTREAM_TIMEOUT if status == 504 else Outcome.UPSTREAM_ERROR, message)

    async def _not_begun(self) -> Bounce:
        """An engine that is draining aborts each new request, and its server calls that a 200."""
        is_sound = await self._replica.examine(self._engine)
        outcome = Outcome.UPSTREAM_ERROR if is_sound else Outcome.UPSTREAM_UNAVAILABLE
        return Bounce(outcome, "vLLM aborted the request before its first token. Retry shortly.")

    async def _not_continued(self, status: int) -> Bounce:
        if status == 503:
            return Busy()
        await self._replica.examine(self._engine)
        return Bounce(Outcome.UPSTREAM_ERROR, "vLLM failed, and the answer could not be continued.")

    async def _stream(self, upstream: Connection, reader: StreamReader) -> web.StreamResponse:
        exchange, output, follower = self._exchange, reader.output, self.follower
        content_type = upstream.headers["content-type"]
        headers = self._replies.headers(exchange, Outcome.OK, content_type) | STREAM_HEADERS
        if exchange.record.shadow and exchange.stream is None:
            await exchange.open(web.StreamResponse(headers=headers))
        unsent = follower.unsent if follower else []
        if follower is not None and follower.is_continuing:
            unsent.append(reader.feed(await self._joint(upstream, follower)))
        else:
            await self._opening(upstream, reader, unsent)
            await self._check_opening(reader)
        data = b"".join(unsent)
        unsent.clear()
        response, broken, exchange.output = None, None, output
        pump, self._is_flowing = Pump(exchange, self._engine, upstream, reader, follower), True
        try:
            if follower is None or exchange.record.stream:
                # A write to a socket costs as much as counting a short chat, so few are made.
                opened = (_OpenedStream if data else web.StreamResponse)(headers=headers)
                response = await self._begin(opened)
            await pump.run(response, data)
        except Broken as cause:
            broken = cause  # of no matter if the last event has come
        finally:
            # Also when the client leaves, which it may do the moment it has the last event.
            self._answered |= output.has_begun
            self._note_end(reader)
        if follower is not None and follower.answer.has_failed:
            pump.ending = await self._failed_midway(follower)
        if not (reader.done or reader.error):
            raise self._broken(broken, maybe_stale=False)
        if follower is not None:
            follower.finish()
            if response is None:
                return self._gathered(follower, pump.ending)
        assert response is not None
        return response

    def _note_end(self, reader: StreamReader) -> None:
        if reader.error or reader.gave_up:
            self._exchange.end(Outcome.UPSTREAM_ERROR)
        elif reader.done:
            self._exchange.end(Outcome.OK)
            self._exchange.usage = reader.usage

    async def _check_opening(self, reader: StreamReader) -> None:
        if reader.gave_up and not reader.output.num_events:
            raise await self._not_begun()
        if (error := reader.error) and not reader.output.num_events:
            outcome = await self._judge(error.status, error.message, may_have_run=True)
            self._answered = True
            if not self._exchange.record.shadow:
                raise Refusal(outcome, error.message, status=error.status)

    async def _joint(self, upstream: Connection, follower: Follower) -> bytes:
        """A continuation's first bytes, once they are known to fit."""
        opening, chunks = Opening(), []
        while not opening.is_whole:
            chunks.append(await upstream.read())
            if not chunks[-1]:
                raise self._broken(None, maybe_stale=False)
            self._engine.progress_at = self._exchange.since = monotonic()
            opening.feed(chunks[-1])
        if opening.has_failed:
            raise await self._not_continued(500)
        await follower.check_joint(opening)
        return b"".join(chunks)

    async def _failed_midway(self, follower: Follower) -> bytes:
        """It goes on elsewhere if the fault is the replica's. Else vLLM's own ending stands."""
        is_sound = await self._replica.examine(self._engine)
        if not is_sound and self._may_try_again:
            raise self._broken(None, maybe_stale=False)
        ending = follower.reader.pass_on(follower.answer.release())
        self._note_end(follower.reader)
        if self._exchange.record.stream:
            self._exchange.last_bytes += ending
        return ending

    def _gathered(self, follower: Follower, ending: bytes) -> web.Response:
        if error := follower.reader.error:
            raise Refusal(Outcome.UPSTREAM_ERROR, error.message)
        headers = self._replies.headers(
            self._exchange, self._exchange.record.outcome or Outcome.OK, JSON
        )
        return web.Response(body=follower.plain_reply(ending), headers=headers)

    async def _opening(
        self, upstream: Connection, reader: StreamReader, events: list[bytes]
    ) -> None:
        """Read up to the first token. vLLM's 200 comes before it knows that it can serve."""
        output = reader.output
        with contextlib.suppress(TimeoutError):
            while not (output.num_events or reader.done or reader.error):
                if output.has_begun:  # but a parser may hold its first tokens back
                    async with asyncio.timeout(_ABORT_SECONDS):
                        chunk = await upstream.read()
                else:
                    chunk = await upstream.read()
                if not chunk:
                    raise self._broken(None, maybe_stale=False)
                events.append(reader.feed(chunk))
                if events[-1].startswith(b":") and not output.has_begun:
                    # vLLM's operator knows of something on the way that needs bytes this often.
                    await keep_alive.keep_alive(self._exchange, self._replies)
                    events[-1] = events[-1].partition(b"\n\n")[2]

    async def _begin(self, response: web.StreamResponse) -> web.StreamResponse:
        if self._exchange.has_begun and self._exchange.stream is not None:
            return self._exchange.stream  # a continuation
        if self.on_open is not None:
            self.on_open()
        self._exchange.has_begun = True
        return await keep_alive.begin(self._exchange, response)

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
        return (Bounce if self._may_try_again else Refusal)(outcome, message)
