"""Passes an open stream from vLLM's socket to the client's. This is the hot path."""

from time import monotonic

from aiohttp import web

from kvgate.api import StreamReader
from kvgate.gateway.exchange import Awaiting, ClientGone, Exchange
from kvgate.upstream import Connection, Engine


class Pump:
    def __init__(
        self, exchange: Exchange, engine: Engine, upstream: Connection, reader: StreamReader
    ) -> None:
        self._exchange, self._engine = exchange, engine
        self._upstream, self._reader = upstream, reader
        self._client = exchange.http.protocol
        self._num_events = -1

    async def run(self, response: web.StreamResponse, opening: bytes) -> None:
        exchange, upstream = self._exchange, self._upstream
        if self._reader.done and upstream.is_read:
            exchange.last_bytes = opening
        elif opening:
            await write_to_client(exchange, response, opening)
        self._note_output(monotonic())
        while not upstream.is_read:
            exchange.awaiting = Awaiting.UPSTREAM
            await upstream.pipe(self._pass_on)
            if not upstream.is_read:
                await write_to_client(exchange, response, b"")

    def _pass_on(self, chunk: bytes) -> bool:
        """Runs in the upstream connection's callback."""
        reader, now = self._reader, monotonic()
        data = reader.feed(chunk)
        if reader.done and self._upstream.is_complete:
            self._exchange.last_bytes = data  # one write, with the end of the response
        elif data:
            self._exchange.write(data)
            self._exchange.sent_at = now
        if reader.output.num_events != self._num_events:  # a keep-alive comment is not output
            self._note_output(now)
        return not self._client.writing_paused

    def _note_output(self, now: float) -> None:
        exchange, output = self._exchange, self._reader.output
        record = exchange.record
        if self._num_events < 0:
            record.first_token_ms = exchange.elapsed_ms() if output.has_begun else None
        elif (gap_ms := (now - exchange.since) * 1000) > (record.longest_gap_ms or 0):
            record.longest_gap_ms = None if exchange.may_be_silent else round(gap_ms, 1)
        self._num_events = output.num_events
        self._engine.progress_at = exchange.since = now
        if exchange.booking is not None:
            exchange.booking.advance(output.num_told_tokens or output.num_tokens)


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
