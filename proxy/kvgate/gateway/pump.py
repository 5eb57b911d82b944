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
        self._is_chunked = False
        self._num_events = 0

    async def run(self, response: web.StreamResponse, opening: bytes) -> None:
        exchange, upstream = self._exchange, self._upstream
        self._is_chunked = "Transfer-Encoding" in response.headers
        if self._reader.done and upstream.is_read:
            exchange.last_bytes = opening
        elif opening:
            await write_to_client(exchange, response, opening)
        self._note_output()
        while not upstream.is_read:
            exchange.awaiting = Awaiting.UPSTREAM
            await upstream.pipe(self._pass_on)
            if not upstream.is_read:
                await write_to_client(exchange, response, b"")

    def _pass_on(self, chunk: bytes) -> bool:
        """Runs in the upstream connection's callback."""
        reader, client = self._reader, self._client
        data = reader.feed(chunk)
        if reader.done and self._upstream.is_complete:
            self._exchange.last_bytes = data  # one write, with the end of the response
        elif data:
            if (transport := client.transport) is None or transport.is_closing():
                raise ClientGone
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        if reader.num_events != self._num_events:  # a keep-alive comment is not output
            self._note_output()
        return not client.writing_paused

    def _note_output(self) -> None:
        exchange, reader = self._exchange, self._reader
        if not reader.num_events:
            return
        now, record = monotonic(), exchange.record
        if not self._num_events:
            record.first_token_ms = exchange.elapsed_ms()
        elif (gap_ms := (now - exchange.since) * 1000) > (record.longest_gap_ms or 0):
            record.longest_gap_ms = None if exchange.may_be_silent else round(gap_ms, 1)
        self._num_events = reader.num_events
        self._engine.progress_at = exchange.since = now
        if exchange.booking is not None:
            exchange.booking.advance(reader.progress)


async def write_to_client(exchange: Exchange, response: web.StreamResponse, data: bytes) -> None:
    """Returns once the client has read enough for more to be sent. Its time is not vLLM's."""
    awaited, silent_since = exchange.awaiting, exchange.since
    exchange.wait_for(Awaiting.CLIENT)
    try:
        if data:
            await response.write(data)
        await exchange.http.writer.drain()
    except ConnectionError:
        raise ClientGone from None
    exchange.awaiting, exchange.since = awaited, silent_since + monotonic() - exchange.since
