"""Kept connections to one vLLM server, for the requests that are relayed."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache
from time import monotonic

from yarl import URL

from kvgate.settings.urls import socket_path
from kvgate.timeouts import awake_timeout
from kvgate.upstream.connection import Connection

# vLLM closes a connection that has been idle for 5 s, and a POST must not race with that.
IDLE_SECONDS = 3.0
# A plain answer is silent for as long as it takes, so only these probes show that its host is gone.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class CannotConnect(Exception):
    """Nothing was sent. The `OSError` behind it is its cause."""


class ConnectionPool:
    def __init__(self, url: str, host: str | None, connect_seconds: float) -> None:
        self.socket_path = socket_path(url)
        self.url = "http://localhost" if self.socket_path else url  # as requests name it
        self.tls: ssl.SSLContext | None = None  # in place of the system's authorities
        self._url = URL(self.url)
        self._host = host or self._url.host_port_subcomponent
        self._prefix = self._url.raw_path.rstrip("/")
        self._connect_seconds = connect_seconds
        self._idle: deque[tuple[Connection, float]] = deque()  # oldest first

    async def send(
        self,
        method: str,
        path: str,
        body: Sequence[bytes | memoryview],
        headers: Mapping[str, str],
        key: str | None,
    ) -> Connection:
        """Gives the connection once the reply's head is there. `release` it when done.

        The path, header values and key must be printable ASCII. Raises `CannotConnect` or `Broken`.
        """
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\nHost: {self._host}\r\n"
        for name, value in headers.items():
            head += f"{name}: {value}\r\n"
        if key:
            head += f"Authorization: Bearer {key}\r\n"
        head += f"Content-Length: {sum(map(len, body))}\r\n\r\n"
        connection = self._take_idle() or await self._connect()
        try:
            await connection.send([head.encode(), *body])
        except BaseException:
            connection.close()
            raise
        if method == "HEAD":
            connection.expect_no_body()
        return connection

    def release(self, connection: Connection) -> None:
        # After a 500 vLLM closes the socket without saying so.
        if connection.is_reusable and connection.status != 500:
            self._idle.append((connection, monotonic()))
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def _take_idle(self) -> Connection | None:
        idle, stale_before = self._idle, monotonic() - IDLE_SECONDS
        while idle and idle[0][1] < stale_before:
            idle.popleft()[0].close()
        while idle:
            if (connection := idle.pop()[0]).is_reusable:
                return connection
            connection.close()
        return None

    async def _connect(self) -> Connection:
        url, secure = self._url, self._url.scheme == "https"
        loop = asyncio.get_running_loop()
        try:
            async with awake_timeout(self._connect_seconds):
                if self.socket_path:
                    return (await loop.create_unix_connection(Connection, self.socket_path))[1]
                transport, connection = await loop.create_connection(
                    Connection,
                    url.raw_host or "",
                    url.port or 0,
                    ssl=(self.tls or tls_context()) if secure else None,
                    server_hostname=URL(f"//{self._host}").raw_host if secure else None,
                )
            if link := transport.get_extra_info("socket"):
                link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _KEEP_ALIVE.items():
                    if hasattr(socket, name):  # macOS lacks the first
                        link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        except OSError as error:
            raise CannotConnect from error
        return connection


@cache
def tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
