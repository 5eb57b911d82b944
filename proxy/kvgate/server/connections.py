"""Bounds what a client can hold before it has shown a key: connections, and their headers.

aiohttp bounds one header and the number of headers, but not their sum, their time, or the number of
connections. Its protocol class is extended here to add those.

Two of its private names are used. Only `_messages` tells, in the read itself, where headers end,
and only `_pause_reading_for_buffer` holds a socket until a pipelined request's turn.
tests/server/test_aiohttp.py pins both.
"""

import asyncio
import math
import select
from collections.abc import Awaitable, Callable, Iterator
from time import monotonic
from typing import Any, cast

from aiohttp import StreamReader, web

MAX_HEAD_BYTES = 96 << 10
# An ordinary request's headers take less memory than this. All larger ones share the next figure.
LIGHT_BYTES = 12 << 10
MAX_HEAVY_BYTES = 32 << 20
MAX_TURN_BYTES = 16 << 20
# A connection that has been idle for less may have sent a request that is not read yet.
MIN_IDLE_SECONDS = 0.25
FIRST_READ_BYTES = 64 << 10
# All connections read into this, since each read is copied out before the next.
_BUFFER = memoryview(bytearray(256 << 10))
_FIRST_BUFFER = _BUFFER[:FIRST_READ_BYTES]
_BYTES_PER_LINE = 300  # the Python objects of one header
_MAX_LINES = 4096
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)  # only Linux has the first
_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n"
    b"The request's headers can be at most %d bytes in all.\n" % MAX_HEAD_BYTES
)
_TOO_SLOW = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\n\r\nThe headers took too long.\n"

# It is also given the memory that the request's headers take, if that is more than usual.
Handler = Callable[[web.BaseRequest, int], Awaitable[web.StreamResponse]]


class Connections(web.Server):
    """One port's connections. Each dict has its oldest first."""

    def __init__(self, handler: Handler, max_connections: int, **options: Any) -> None:
        super().__init__(self._serve, request_factory=self._request, handler_cancellation=True)
        self.loop = asyncio.get_running_loop()
        self.keeps_alive = True  # else each reply says that it is its connection's last
        self.is_accepting = True
        self.listeners: set[asyncio.Event] = set()  # one for each open socket, to wake its task
        self.held_back: dict[Connection, asyncio.Transport] = {}  # until the loop's next turn
        self._options = options
        self.max_connections = max_connections
        self.num_open = 0
        self.idle: dict[Connection, float] = {}  # since when
        self.unfinished: dict[Connection, float] = {}  # headers that are on their way, since when
        self._heavy: dict[Connection, int] = {}
        self._heavy_bytes = self._turn_bytes = 0
        self._handler = handler

    def __call__(self) -> "Connection":
        return Connection(self, loop=self.loop, **self._options)

    @property
    def has_room(self) -> bool:
        """For another connection, if need be in place of the longest idle."""
        idle_since = next(iter(self.idle.values()), math.inf)
        return self.num_open < self.max_connections or monotonic() - idle_since >= MIN_IDLE_SECONDS

    @property
    def is_closed(self) -> bool:
        return not (self.listeners or self.num_open)

    def stop_accepting(self) -> None:
        self.is_accepting = False
        for wake in self.listeners:
            wake.set()

    def take_room(self) -> None:
        if self.num_open >= self.max_connections and self.idle:
            next(iter(self.idle)).drop()
        self.num_open += 1

    def note_large_read(self, num_bytes: int) -> None:
        """What is read is charged or dropped only in the loop's next turn, so it is bounded."""
        if not self._turn_bytes:
            self.loop.call_soon(self._end_turn)
        self._turn_bytes += num_bytes
        if self._turn_bytes - num_bytes <= MAX_TURN_BYTES < self._turn_bytes:
            for connection, transport in self._transports():
                if transport.is_reading():
                    transport.pause_reading()
                    self.held_back[connection] = transport

    def _end_turn(self) -> None:
        self._turn_bytes = 0
        for transport in self.held_back.values():
            if not transport.is_closing():
                transport.resume_reading()
        self.held_back.clear()

    def _transports(self) -> Iterator[tuple["Connection", asyncio.Transport]]:
        for connection in cast(list[Connection], self.connections):
            if (transport := connection.transport) and not transport.is_closing():
                yield connection, transport

    def close_idle(self, since_before: float) -> None:
        """Spares those with a request that has begun to arrive, or a reply that has not left."""
        for connection, since in list(self.idle.items()):
            if self.unfinished.get(connection, since) <= since_before and connection.is_silent:
                connection.hang_up()

    def drop_slow_heads(self, began_before: float) -> None:
        for connection in [each for each, at in self.unfinished.items() if at < began_before]:
            connection.drop(_TOO_SLOW)

    def drop_hung_up(self) -> None:
        """The event loop does not watch a socket whose reading is paused, so it misses a close."""
        paused, sockets = {}, select.poll()
        for _, transport in self._transports():
            if not transport.is_reading():
                paused[number := transport.get_extra_info("socket").fileno()] = transport
                sockets.register(number, _HUNG_UP)
        for number, _ in sockets.poll(0):
            paused[number].abort()

    def weigh(self, connection: "Connection", num_bytes: int) -> None:
        """Note the memory that a connection holds and that no tenant is charged for."""
        self._heavy_bytes -= self._heavy.pop(connection, 0)
        if num_bytes > LIGHT_BYTES:
            self._heavy[connection] = num_bytes
            self._heavy_bytes += num_bytes
            while self._heavy_bytes > MAX_HEAVY_BYTES:
                next(iter(self._heavy)).drop()

    def _request(self, *parts: Any) -> web.BaseRequest:
        message, body, connection, writer, task = parts
        return _Request(message, body, connection, writer, task, self.loop)

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        assert isinstance(connection, Connection)
        try:
            return await self._handler(request, connection.begin_request(request.content))
        finally:
            connection.end_request()


class _Request(web.BaseRequest):
    @property
    def keep_alive(self) -> bool:
        """aiohttp asks as it writes the reply's headers, so one that has waited is told too."""
        return cast(Connection, self.protocol).port.keeps_alive and super().keep_alive


class Connection(web.RequestHandler):
    __slots__ = (
        "_body",
        "_head_bytes",
        "_held_bytes",
        "_is_counted",
        "_last_bytes",
        "is_serving",
        "port",
    )

    def __init__(self, port: Connections, **options: Any) -> None:
        super().__init__(port, **options)
        self.port = port
        self.is_serving = False
        self._is_counted = True  # the listener has taken its room
        self._body: StreamReader | None = None  # of the request that is served, or is next
        self._head_bytes = 0  # of headers that are not complete
        self._held_bytes = 0  # memory, of all that is not that body
        self._last_bytes = 0  # of those, the last request's, which aiohttp keeps until the next

    @property
    def is_silent(self) -> bool:
        """Nothing waits to be read or sent."""
        if (transport := self.transport) is None:
            return True
        if transport.get_write_buffer_size():
            return False
        sockets = select.poll()
        if not transport.is_closing():
            sockets.register(transport.get_extra_info("socket").fileno(), select.POLLIN)
        return not sockets.poll(0)

    def pause_reading(self) -> None:
        self.port.held_back.pop(self, None)  # it is now for aiohttp to say when reading goes on
        super().pause_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.port.idle[self] = monotonic()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        body, num_requests = self._body, len(self._messages)
        was_in_body = body is not None and not body.is_eof()
        body_bytes = -body.total_bytes if body is not None else 0
        super().data_received(data)
        if len(data) > LIGHT_BYTES // 2:
            self.port.note_large_read(len(data))
        if not self._is_counted or (was_in_body and body is not None and not body.is_eof()):
            return
        body_bytes += body.total_bytes if body is not None else 0
        if len(self._messages) > num_requests:
            self._head_bytes = 0
            self.port.unfinished.pop(self, None)
            if len(self._messages) == 1 and not self.is_serving:
                self._body = self._messages[0][1]
                body_bytes += self._body.total_bytes
                self.port.idle.pop(self, None)
            elif self._messages:  # sent ahead of its turn. aiohttp reads on when that comes
                self.port.held_back.pop(self, None)
                self._pause_reading_for_buffer()
        elif data and not was_in_body:
            self._head_bytes += len(data)
            if not self.is_serving:
                self.port.unfinished.setdefault(self, monotonic())
        if self._head_bytes > MAX_HEAD_BYTES:
            self.drop(_TOO_LARGE)
        elif (size := len(data) - body_bytes) > 0:
            num_lines = min(data.count(b"\n", 0, size), _MAX_LINES)
            self._held_bytes += 2 * size + _BYTES_PER_LINE * num_lines
            if self._held_bytes - self._last_bytes > LIGHT_BYTES:
                self.port.weigh(self, self._held_bytes)

    def begin_request(self, body: StreamReader) -> int:
        self._body, self.is_serving = body, True
        self.port.idle.pop(self, None)
        self._held_bytes -= self._last_bytes
        self._last_bytes = 0 if self._messages else self._held_bytes
        self.port.weigh(self, (self._held_bytes - self._last_bytes) * self._is_counted)
        return self._last_bytes if self._last_bytes > LIGHT_BYTES else 0

    def end_request(self) -> None:
        self.is_serving = False
        if self._is_counted:
            self.port.idle[self] = monotonic()
            if self._held_bytes > LIGHT_BYTES:
                self.port.weigh(self, self._held_bytes)

    def drop(self, last_words: bytes = b"") -> None:
        self._forget()
        if self.transport is not None:
            if not self.is_serving:
                self.transport.write(last_words)
            self.transport.abort()

    def hang_up(self) -> None:
        """Unlike `drop`, it never resets the connection, so the system still sends what it has."""
        self._forget()
        self.force_close()

    def _forget(self) -> None:
        self.port.num_open -= self._is_counted
        self._is_counted = False
        self.port.idle.pop(self, None)
        self.port.unfinished.pop(self, None)
        self.port.weigh(self, 0)


class Reader(asyncio.BufferedProtocol):
    """Stands between a socket and its `Connection`, to read little of a request at first.

    Whatever has been read of a body that must wait for memory is held meanwhile. The event loop
    would read 256 KiB at once, and then a quarter as many requests could wait.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER if self._connection.is_serving else _FIRST_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._connection.data_received(_BUFFER[:nbytes].tobytes())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connection.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()
