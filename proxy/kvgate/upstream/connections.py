"""Kept connections to one vLLM server, for the requests that are relayed.

aiohttp's protocol class does the HTTP. Its session is left out: redirects, cookies, tracing and a
task for each body are of no use here, and cost more than the rest of relaying a small request.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from time import monotonic

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from yarl import URL

# vLLM closes a connection that has been idle for 5 s, and a POST must not race with that.
IDLE_SECONDS = 3.0


class CannotConnect(Exception):
    """Nothing was sent. The `OSError` behind it is its cause."""


@dataclass(slots=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    content: aiohttp.StreamReader  # raises `aiohttp.ClientError` if it breaks off
    protocol: ResponseHandler


class Connections:
    def __init__(self, url: str, host: str | None, connect_seconds: float) -> None:
        self._url = URL(url)
        self._host = host or self._url.host_port_subcomponent
        self._prefix = self._url.raw_path.rstrip("/")
        self._connect_seconds = connect_seconds
        self._idle: deque[tuple[ResponseHandler, float]] = deque()  # oldest first

    async def post(
        self, path: str, body: bytes, headers: Mapping[str, str], key: str | None
    ) -> Reply:
        """Header values and the key must be printable ASCII. `release` the reply when done.

        Raises `CannotConnect`, or `aiohttp.ClientError` if no reply comes.
        """
        head = f"POST {self._prefix}{path} HTTP/1.1\r\nHost: {self._host}\r\n"
        for name, value in headers.items():
            head += f"{name}: {value}\r\n"
        if key:
            head += f"Authorization: Bearer {key}\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        if (protocol := self._take_idle()) is None:
            protocol = await self._connect()
        try:
            if protocol.transport and protocol.is_connected():  # if not, reading says so
                protocol.transport.write(head.encode() + body)
            message, content = await protocol.read()
        except (HttpProcessingError, aiohttp.EofStream) as error:
            protocol.close()
            raise aiohttp.ClientConnectionError("The reply is not HTTP.") from error
        except BaseException:
            protocol.close()
            raise
        return Reply(message.code, message.headers, content, protocol)

    def release(self, reply: Reply) -> None:
        """Keep the connection if it is clean. Closing it makes vLLM abort an unfinished answer."""
        transport = reply.protocol.transport
        # After a 500 vLLM closes the socket without saying so.
        whole = 200 <= reply.status != 500 and reply.content.at_eof()
        if whole and transport is not None and not transport.get_write_buffer_size():
            self._idle.append((reply.protocol, monotonic()))
        else:
            reply.protocol.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def _take_idle(self) -> ResponseHandler | None:
        idle, stale_before = self._idle, monotonic() - IDLE_SECONDS
        while idle and idle[0][1] < stale_before:
            idle.popleft()[0].close()
        while idle:
            protocol = idle.pop()[0]
            if protocol.is_connected() and not protocol.should_close:
                return protocol
            protocol.close()
        return None

    async def _connect(self) -> ResponseHandler:
        loop, url, secure = asyncio.get_running_loop(), self._url, self._url.scheme == "https"
        try:
            async with asyncio.timeout(self._connect_seconds):
                _, protocol = await loop.create_connection(
                    partial(ResponseHandler, loop),
                    url.raw_host or "",
                    url.port or 0,
                    ssl=_tls_context() if secure else None,
                    server_hostname=URL(f"//{self._host}").raw_host if secure else None,
                )
        except OSError as error:
            raise CannotConnect from error
        protocol.set_response_params(read_until_eof=True)
        return protocol


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
