"""Listens on a port, with aiohttp's defaults changed where they do not suit a proxy."""

import asyncio
import logging
import os
import resource
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from time import monotonic

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvgate.server.connections import FIRST_READ_BYTES, Connections, Handler, Reader

SWEEP_SECONDS = 0.5
_BACKLOG = 4096  # aiohttp's 128 would drop a burst of connections before admission saw it
# libuv accepts one connection in each turn of the loop, which starves new ones when turns are long.
_ACCEPTS_AT_ONCE = 256
_FULL_SECONDS = 0.05
_OTHER_FILES = 64  # logs, the store, scrapes and the admin port
# Longer than load balancers keep a connection, so that theirs is the side that closes it.
_IDLE_CONNECTION_SECONDS = 620.0
_MAX_HEADER_BYTES = 32 << 10
# Reading pauses at twice this, which a full first read passes even after long headers.
_UNREAD_BYTES = FIRST_READ_BYTES * 3 // 8
_CLOSE_SECONDS = 0.5  # draining is over by the time a port closes


class StartupError(Exception):
    """The proxy cannot start. The message is for people."""


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with a traceback that quotes it, and so perhaps a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger(__name__)
_http_log.addFilter(_is_our_fault)


def connections_allowed(wanted: int) -> int:
    """Each needs a second file for its call to vLLM."""
    num_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_limited = num_files != resource.RLIM_INFINITY
    return max(1, min(wanted, (num_files - _OTHER_FILES) // 2)) if is_limited else wanted


def open_port(handler: Handler, max_connections: int) -> Connections:
    """aiohttp's low-level server: an application's router would only add to each request's cost."""
    return Connections(
        handler,
        max_connections,
        auto_decompress=False,  # or a small body could unpack to any size
        keepalive_timeout=_IDLE_CONNECTION_SECONDS,
        max_field_size=_MAX_HEADER_BYTES,
        read_bufsize=_UNREAD_BYTES,
        access_log=None,
        logger=_http_log,
    )


def bind(host: str, port: int) -> list[socket.socket]:
    """A listening socket for each of the host's addresses. The system chooses a `port` of 0."""
    with ExitStack() as stack:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            sockets = [
                stack.enter_context(socket.create_server(address, family=family, backlog=_BACKLOG))
                for family, address in dict.fromkeys((each[0], each[4]) for each in found)
            ]
        except OSError as error:
            number = error.errno or 0  # negative if the host name does not resolve
            cause = os.strerror(number) if number > 0 else error.strerror or error
            raise StartupError(f"Cannot listen on {host}:{port}: {cause}.") from error
        stack.pop_all()
        return sockets


def share(sockets: list[socket.socket], count: int) -> list[list[socket.socket]]:
    """So many sets in their place, among which Linux divides new connections evenly.

    That the given ones could be bound has shown that no other program shares the port.
    """
    addresses = [(each.family, each.getsockname()) for each in sockets]
    for each in sockets:
        each.close()
    server = partial(socket.create_server, backlog=_BACKLOG, reuse_port=True)
    return [[server(at, family=family) for family, at in addresses] for _ in range(count)]


@asynccontextmanager
async def listen(
    connections: Connections, sockets: list[socket.socket], head_seconds: Callable[[], float]
) -> AsyncIterator[int]:
    """Serves on the sockets, and closes them at the end. Gives the first one's port."""
    work = [_accept(connections, each) for each in sockets]
    tasks = [*map(asyncio.create_task, [*work, _sweep(connections, head_seconds)])]
    try:
        yield sockets[0].getsockname()[1]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for each in sockets:
            each.close()
        connections.pre_shutdown()
        await connections.shutdown(_CLOSE_SECONDS)


async def _accept(connections: Connections, listener: socket.socket) -> None:
    """Beyond the limit, newcomers wait in the system's backlog.

    Closing a socket resets all that are in its backlog, and their requests may have been sent. So
    it closes only at a moment when that is empty.
    """
    loop, wake = asyncio.get_running_loop(), asyncio.Event()
    listener.setblocking(False)
    starting: set[asyncio.Task[None]] = set()
    connections.listeners.add(wake)
    while True:
        wake.clear()
        if connections.is_accepting:
            loop.add_reader(listener, wake.set)
            try:
                await wake.wait()
            finally:
                loop.remove_reader(listener)
        else:
            await asyncio.sleep(0)
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                if not connections.has_room:
                    raise OSError("every connection is in use")
                client, _ = listener.accept()
            except ConnectionAbortedError:
                continue
            except BlockingIOError:
                if connections.is_accepting:
                    break
                listener.close()
                connections.listeners.discard(wake)
                await asyncio.gather(*starting)
                return
            except OSError:  # also when the process is out of files
                await asyncio.sleep(_FULL_SECONDS)
                break
            connections.take_room()
            starting.add(task := asyncio.create_task(_start(connections, client)))
            task.add_done_callback(starting.discard)


async def _start(connections: Connections, client: socket.socket) -> None:
    connection = connections()
    try:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: Reader(connection), client)
    except OSError:
        connection.drop()
        client.close()


async def _sweep(connections: Connections, head_seconds: Callable[[], float]) -> None:
    while True:
        # By the time before the sleep, so that a pause of our own is not held against a client.
        began_before = monotonic() - head_seconds()
        await asyncio.sleep(SWEEP_SECONDS)
        connections.drop_slow_heads(began_before)
        connections.drop_hung_up()
