"""The one address that a job talks to. The key goes nowhere else, and comes back in no message."""

import asyncio
import io
import re
import socket

import aiohttp
from pydantic import SecretStr, TypeAdapter, ValidationError

from kvgate.api.usage import load_object
from kvgate.batch.errors import Stopped, Unusable
from kvgate.batch.pending import KEEP_ALIVE, real_head
from kvgate.batch.replies import Reply, Verdict
from kvgate.settings.secrets import UpstreamKey
from kvgate.settings.urls import upstream_url

_MODELS = "/v1/models"
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2  # under the time after which any server closes an idle connection
_KEEPALIVE_SECONDS = 30
# Replies can be far larger than their requests, so only a few large ones are read at a time.
_LARGE_REPLY_BYTES = 64 << 10
_LARGE_READS = 4
# An answer may take any time. A host that has vanished is noticed by TCP's keepalive.
_ANSWER = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
_PROMPT_ANSWER = aiohttp.ClientTimeout(total=_CONNECT_SECONDS)


class Server:
    _session: aiohttp.ClientSession

    def __init__(self, url: str, key: str | None) -> None:
        if "@" in url or "?" in url:
            raise Unusable("--url must not hold a user, a password or a query; use --key")
        try:
            self.url = upstream_url(url)
        except ValueError as error:
            raise Unusable(f"--url {error}".replace(":8000", ":8080")) from None
        self._key = None if key is None else _resolve(key)
        self._large_reads = asyncio.Semaphore(_LARGE_READS)
        self._look: asyncio.Task[Reply] | None = None

    async def __aenter__(self) -> "Server":
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_watched_socket
            ),
            headers={"Content-Type": "application/json", "User-Agent": "kvgate-batch"}
            | KEEP_ALIVE
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._look:
            self._look.cancel()
        await self._session.close()

    async def check(self) -> None:
        """Stops the job before its first line if the address or the key is wrong."""
        reply = await self._call("GET", _MODELS, None, _PROMPT_ANSWER)
        if _lists_models(reply) or (reply.outcome and reply.status in (429, 503)):
            return
        if reply.verdict is Verdict.BARRED:
            raise Stopped(self.why_barred(reply))
        if reply.status is None:
            raise Stopped(f"cannot reach {self.url}; is kvgate running there? {reply.message}")
        raise Stopped(
            f"{self.url}{_MODELS} gave HTTP {reply.status} and no list of models. "
            "--url must be kvgate's main port, such as http://127.0.0.1:8080."
        )

    async def is_up(self) -> bool:
        """Requests that fail together share one look."""
        if self._look is None or self._look.done():
            self._look = asyncio.create_task(self._call("GET", _MODELS, None, _PROMPT_ANSWER))
        reply = await asyncio.shield(self._look)
        return _lists_models(reply) or reply.verdict is Verdict.BARRED

    async def post(self, path: str, body: bytes) -> Reply:
        return await self._call("POST", path, body, _ANSWER)

    def why_barred(self, reply: Reply) -> str:
        if reply.status == 401:
            return f"{self.url} " + ("refuses the key" if self._key else "needs a key: give --key")
        if reply.status and reply.status < 400:
            return f"{self.url} redirects elsewhere, and the key is not sent on; correct --url"
        return reply.message

    async def _call(
        self, method: str, path: str, body: bytes | None, limits: aiohttp.ClientTimeout
    ) -> Reply:
        data = None if body is None else aiohttp.BytesIOPayload(io.BytesIO(body))
        try:
            async with self._session.request(
                method, self.url + path, data=data, timeout=limits, allow_redirects=False
            ) as response:
                status, headers = await real_head(response)
                content = await self._read(response)
        except (aiohttp.ClientError, OSError) as error:
            cause = f"{type(error).__name__}: {str(error) or 'no reply in time'}"
            return Reply(None, {}, self._without_key(cause.encode(errors="replace")))
        if status >= 300:
            content = self._without_key(content)
        return Reply(status, headers, content)

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        if (response.content_length or _LARGE_REPLY_BYTES) < _LARGE_REPLY_BYTES:
            return await response.read()
        async with self._large_reads:
            return await response.read()

    def _without_key(self, text: bytes) -> bytes:
        """Some gateways quote the key in their errors."""
        if not self._key:
            return text
        return re.sub(rb"(?<!\w)%b(?!\w)" % re.escape(self._key.encode()), b"[key]", text)


def _resolve(key: str) -> str:
    try:
        secret: SecretStr = TypeAdapter(UpstreamKey).validate_python(key)
    except ValidationError as error:
        raise Unusable(f"--key: {error.errors()[0]['ctx']['error']}") from None
    return secret.get_secret_value()


def _lists_models(reply: Reply) -> bool:
    return reply.status == 200 and isinstance(load_object(reply.body).get("data"), list)


def _watched_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # macOS has the second
        if option := getattr(socket, name, None):
            sock.setsockopt(socket.IPPROTO_TCP, option, _KEEPALIVE_SECONDS)
    return sock
