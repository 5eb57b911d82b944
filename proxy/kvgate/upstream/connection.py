"""One connection to vLLM, which carries one request at a time.

llhttp parses the reply. Once a stream is open, its bytes go to the client from this protocol's
callback: waking a task for each token would cost more than everything else that is done to it.
"""

import asyncio
from collections.abc import Callable, Sequence

import httptools

_MAX_UNREAD_BYTES = 128 << 10
_MAX_HEAD_BYTES = 1 << 20  # binary embeddings are described in a header

Sink = Callable[[bytes], bool]  # gives whether it can take more at once


class Broken(Exception):
    """The reply broke off, or is not HTTP. Any `OSError` behind it is its cause."""


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}  # by their names in lower case
        self.is_complete = False  # all of the reply has arrived
        self._transport: asyncio.Transport | None = None
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._is_expecting = self._keeps_alive = self._is_paused = False
        self._num_head_bytes = self._num_unread_bytes = 0
        self._unread: list[bytes] = []
        self._sink: Sink | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._error: Exception | None = None

    @property
    def is_read(self) -> bool:
        return self.is_complete and not self._unread

    @property
    def is_reusable(self) -> bool:
        transport = self._transport
        is_idle = transport and not (transport.is_closing() or transport.get_write_buffer_size())
        return bool(is_idle) and self.is_read and self._keeps_alive and self._error is None

    async def send(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Returns once the reply's status and headers are there."""
        self.status, self.headers, self.is_complete = 0, {}, False
        self._is_expecting, self._num_head_bytes = True, 0
        if self._transport is not None and not self._transport.is_closing():
            self._transport.writelines(pieces)
        while not self.status:
            await self._wait()

    def expect_no_body(self) -> None:
        """The parser cannot be told, so the connection is of no more use."""
        self.is_complete, self._keeps_alive = True, False

    async def read(self) -> bytes:
        """What has arrived of the body, or nothing at its end."""
        while not (self._unread or self.is_complete):
            await self._wait()
        return self._take()

    async def pipe(self, sink: Sink) -> None:
        """Hands the body to `sink` as it arrives, until it ends or the sink wants a pause."""
        if self._unread and not sink(self._take()):
            return
        self._sink = sink
        try:
            while self._sink is not None and not self.is_complete:
                await self._wait()
        finally:
            self._sink = None
        if self._error is not None and not isinstance(self._error, Broken):
            raise self._error

    def close(self) -> None:
        """vLLM aborts an unfinished answer when its connection closes."""
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = self._parser = None
        has_framing = not self.headers.keys().isdisjoint(("content-length", "transfer-encoding"))
        if self.status and not (has_framing or error or self._error):
            self.is_complete = True
        self._fail("The connection was closed.", error)

    def data_received(self, data: bytes) -> None:
        if not self.status:
            self._num_head_bytes += len(data)
        try:
            if self._parser is None or self._num_head_bytes > _MAX_HEAD_BYTES + len(data):
                raise httptools.HttpParserError
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("The reply is not HTTP.")
            self.close()
        if self._sink is not None and self._unread:
            try:
                if self._sink(self._take()) and not self.is_complete:
                    return
            except Exception as error:
                self._error = error
            self._sink = None
        elif self._num_unread_bytes > _MAX_UNREAD_BYTES and self._transport and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()
        self._wake()

    def on_message_begin(self) -> None:
        if not self._is_expecting:
            raise Broken("Nothing was asked.")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keeps_alive = status, self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._unread.append(data)
        self._num_unread_bytes += len(data)

    def on_message_complete(self) -> None:
        if self.status:
            self.is_complete, self._is_expecting = True, False

    def _take(self) -> bytes:
        data, self._num_unread_bytes = b"".join(self._unread), 0
        self._unread.clear()
        if self._is_paused and self._transport is not None:
            self._is_paused = False
            self._transport.resume_reading()
        return data

    async def _wait(self) -> None:
        if self._error is not None:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, message: str, cause: Exception | None = None) -> None:
        if self._error is None:
            self._error = Broken(message)
            self._error.__cause__ = cause
        self._wake()
