"""Passes an open stream from vLLM's socket to the client's. This is the hot path."""

from time import monotonic

from aiohttp import web

from kvgate.api import Output, StreamReader
from kvgate.gateway.exchange import Awaiting, ClientGone, Exchange
from kvgate.gateway.failures import Leave
from kvgate.gateway.follower import Follower
from kvgate.upstream import Connection, Engine


class Pump:
    def __init__(
        self,
        exchange: Exchange,
        engine: Engine,
        upstream: Connection,
        reader: StreamReader,
        follower: Follower | None,
    ) -> None:
        self.ending = b""  # of an answer that is gathered for a plain reply
        self._exchange, self._engine, self._follower = exchange, engine, follower
        self._is_shown = exchange.record.stream or follower is None
        self._upstream, self._reader = upstream, reader
        self._client = exchange.http.protocol
        self._num_events, self._longest_gap_seconds = 0, 0.0

    async def run(self, response: web.StreamResponse | None, opening: bytes) -> None:
        """With no `response`, the answer is only gathered."""
        exchange, upstream, follower = self._exchange, self._upstream, self._follower
        if response is None:
            self.ending = opening
        elif self._reader.done and upstream.is_read:
            exchange.last_bytes = opening
        elif opening:
            await write_to_client(exchange, response, opening)
        if (
            response is not None
            and self._reader.output.has_begun
            and exchange.record.first_token_ms is None
        ):
            exchange.record.first_token_ms = exchange.elapsed_ms()
        self._note_output(self._reader.output, monotonic())
        while not upstream.is_read:
            exchange.awaiting = Awaiting.UPSTREAM
            await upstream.pipe(self._pass_on)
            cause = follower.wish if follower else None
            if follower and cause and await follower.can_stop_here() and not upstream.is_complete:
                raise Leave(cause)
            if response is not None and not upstream.is_read:
                await write_to_client(exchange, response, b"")

    def _pass_on(self, chunk: bytes) -> bool:
        """Runs in the upstream connection's callback."""
        exchange, reader, now = self._exchange, self._reader, monotonic()
        data = reader.feed(chunk)
        if not self._is_shown:
            self.ending = data or self.ending
        elif reader.done and self._upstream.is_complete:
            exchange.last_bytes = data  # one write, with the end of the response
        elif data:
            exchange.write(data)
            exchange.sent_at = now
        if (output := reader.output).num_events != self._num_events:  # else it was a keep-alive
            if now - exchange.since > self._longest_gap_seconds:
                self._note_gap(now - exchange.since)
            self._note_output(output, now)
        if self._follower is not None and self._follower.note_progress():
            return False
        return not self._client.writing_paused

    def _note_gap(self, seconds: float) -> None:
        self._longest_gap_seconds = seconds
        if self._is_shown and not self._exchange.may_be_silent:
            self._exchange.record.longest_gap_ms = round(seconds * 1000, 1)

    def _note_output(self, output: Output, now: float) -> None:
        self._num_events = output.num_events
        self._engine.progress_at = self._exchange.since = now
        if (booking := self._exchange.booking) is not None:
            booking.advance(output.num_told_tokens or output.num_tokens)


async def write_to_client(exchange: Exchange, response: web.StreamResponse, data: bytes) -> None:
    """Returns once the client has read enough for more to be sent. Its time is not vLLM's."""
    with exchange.meanwhile(Awaiting.CLIENT):
        try:
            if data:
                await response.write(data)
            await exchange.http.writer.drain()
        except ConnectionError:
            raise ClientGone from None
    exchange.sent_at = monotonic()
