"""HTTP calls to one vLLM server."""

import errno
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import aiohttp
import msgspec
import orjson
from yarl import URL

from kvgate.outcome import Outcome, Refusal
from kvgate.timeouts import awake_timeout
from kvgate.upstream import pool
from kvgate.upstream.metrics import Scrape, parse_metrics

RANK_HEADER = "X-data-parallel-rank"

_NOBODY_THERE = (errno.ECONNREFUSED, errno.ENOENT)  # the second, of a Unix socket
_TOKENIZE_SECONDS = 60.0
_MAX_TOKENS_BYTES = 16 << 20  # of a reply: over two million tokens
_MORE_THAN_ANY_WINDOW = 1_000_000_000
_TOLD_LIMIT = re.compile(rb"max_tokens=([1-9]\d{0,9})")
_ABORTED = re.compile(rb'"finish_reason": ?"(?:abort|error)"')


class UpstreamError(Exception):
    """A look-up failed. The message is for the operator."""


class Unreachable(UpstreamError):
    """Nothing listens at the address."""


class Failing(UpstreamError):
    """It fails the least of requests, as it does while it drains."""


class KeyRefused(UpstreamError):
    """vLLM wants an API key, and got none or a wrong one."""


def open_session(socket_path: str | None = None) -> aiohttp.ClientSession:
    """A session for look-ups, each of which sets its own time limit."""
    return aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(socket_path)
        if socket_path
        else aiohttp.TCPConnector(
            limit=0, keepalive_timeout=pool.IDLE_SECONDS, ssl=pool.tls_context()
        ),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding",),
    )


class VllmClient:
    """`host` is the name that `url`'s address was resolved from, for TLS and virtual hosts."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        *,
        api_key: str | None = None,
        host: str | None = None,
        lookup_seconds: float = 5.0,
    ) -> None:
        self.url = url
        self.api_key = api_key
        self._session = session
        self._lookup_seconds = lookup_seconds
        self._host = host
        self._tls_name = URL(f"//{host}").host if host and url.startswith("https:") else None
        self.connections = pool.ConnectionPool(url, host, lookup_seconds)

    @asynccontextmanager
    async def send(
        self,
        method: str,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
        key: str | None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Start a look-up. Clients' requests go through `connections`."""
        if key:
            headers = {**headers, "Authorization": f"Bearer {key}"}
        if self._host:
            headers = {**headers, "Host": self._host}
        async with AsyncExitStack() as stack:
            session = self._session
            if socket_path := self.connections.socket_path:
                # In aiohttp a socket needs a session of its own. Connecting to one costs little.
                session = await stack.enter_async_context(open_session(socket_path))
            async with session.request(
                method,
                self.connections.url + path,
                data=body,
                headers=headers,
                allow_redirects=False,
                server_hostname=self._tls_name,
                ssl=self.connections.tls or True,
            ) as response:
                yield response

    async def scrape(self) -> Scrape:
        status, page = await self._call("/metrics", key=self.api_key)
        if status != 200:
            raise UpstreamError(f"/metrics answered {status}")
        return parse_metrics(page)

    async def check_health(self) -> None:
        status, _ = await self._call("/health", key=self.api_key)
        if status >= 500:
            raise UpstreamError(f"/health answered {status}")

    async def version(self) -> str | None:
        try:
            _, reply = await self._call("/version", key=self.api_key)
        except UpstreamError:
            return None
        version = _field(reply, "version")
        return version if isinstance(version, str) else None

    async def model_cards(self, key: str | None) -> list[dict[str, Any]]:
        """The entries of /v1/models, as the holder of `key` sees them."""
        status, reply = await self._call("/v1/models", key=key)
        if status in (401, 403):
            raise KeyRefused(f"/v1/models answered {status}")
        cards = _field(reply, "data")
        if status != 200 or not isinstance(cards, list):
            raise UpstreamError(f"/v1/models answered {status} with no list of models")
        return [c for c in cards if isinstance(c, dict) and isinstance(c.get("id"), str)]

    async def tokenize(self, body: dict[str, Any]) -> list[int]:
        """Token ids from /tokenize. A failure is a `Refusal`, since a client may be waiting."""
        try:
            status, reply = await self._call(
                "/tokenize", key=self.api_key, body=body, seconds=_TOKENIZE_SECONDS
            )
        except UpstreamError as error:
            raise _cannot_count() from error
        tokens = _field(reply, "tokens")
        if status == 200 and isinstance(tokens, list):
            return tokens
        if status in (400, 422):
            raise Refusal(Outcome.UPSTREAM_REFUSED, _error_message(reply))
        raise _cannot_count()

    async def probe(self, model: str, rank: int | None, seconds: float) -> bool:
        """Have the engine do the least possible work. /health answers even when it hangs.

        False if it takes none of the requests. Its server has answered, and no more can be asked.
        """
        headers = {} if rank is None else {RANK_HEADER: str(rank)}
        for path, fields in (
            ("/v1/completions", {"prompt": "Hello", "max_tokens": 1}),
            ("/v1/embeddings", {"input": "Hello"}),
            ("/pooling", {"input": "Hello"}),
        ):
            body = {"model": model, **fields}
            status, reply = await self._call(
                path, key=self.api_key, body=body, headers=headers, seconds=seconds
            )
            if status == 200 and _ABORTED.search(reply):
                raise Failing("a one-token request was aborted")
            if status == 200:
                return True
            if status >= 500 and status != 501:
                kind = UpstreamError if status == 503 else Failing  # it is only busy
                raise kind(f"a one-token request was answered with {status}")
        return False

    async def default_max_tokens(self, model: str, asked: int | None = None) -> int | None:
        """The output limit of a request that asks for this one. Only this refusal tells it."""
        messages = [{"role": "user", "content": "Hello"}]
        body = {"model": model, "messages": messages, "min_tokens": _MORE_THAN_ANY_WINDOW}
        body |= {"max_tokens": asked} if asked else {}
        _, reply = await self._call("/v1/chat/completions", key=self.api_key, body=body)
        return int(found[1]) if (found := _TOLD_LIMIT.search(reply)) else None

    async def has_model(self, model: str, seconds: float) -> bool:
        """Asks for one token of it, which makes vLLM load an adapter that it can find."""
        body = {"model": model, "prompt": "Hello", "max_tokens": 1}
        status, _ = await self._call(
            "/v1/completions", key=self.api_key, body=body, seconds=seconds
        )
        return status == 200

    async def post(
        self,
        path: str,
        body: object,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        seconds: float | None = None,
    ) -> tuple[int, bytes]:
        """The status and the body of its reply. Without a `key`, ours is sent."""
        key = key or self.api_key
        return await self._call(path, key=key, body=body, headers=headers, seconds=seconds)

    async def _call(
        self,
        path: str,
        *,
        key: str | None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        seconds: float | None = None,
    ) -> tuple[int, bytes]:
        # Not orjson, which refuses the very large integers that a tool's schema may hold.
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        headers = {"Content-Type": "application/json", **(headers or {})}
        seconds = seconds or self._lookup_seconds
        try:
            async with awake_timeout(seconds), self.send(method, path, data, headers, key) as reply:
                if path == "/tokenize" and (reply.content_length or 0) > _MAX_TOKENS_BYTES:
                    raise UpstreamError(f"{path} gave too many tokens to read")
                return reply.status, await reply.read()
        except TimeoutError as error:
            raise UpstreamError(f"{path} did not answer within {seconds:g} s") from error
        except aiohttp.ClientError as error:
            if isinstance(error, aiohttp.ClientOSError) and error.errno in _NOBODY_THERE:
                raise Unreachable("the connection was refused") from error
            raise UpstreamError(f"{path} failed: {error}") from error


def _field(reply: bytes, name: str) -> Any:
    try:
        return orjson.loads(reply).get(name)
    except (orjson.JSONDecodeError, AttributeError):
        return None


def _error_message(reply: bytes) -> str:
    error = _field(reply, "error")
    message = error.get("message") if isinstance(error, dict) else _field(reply, "message")
    return message if isinstance(message, str) else "vLLM could not tokenize this request."


def _cannot_count() -> Refusal:
    return Refusal(
        Outcome.UPSTREAM_UNAVAILABLE, "vLLM could not be asked to count the prompt. Retry shortly."
    )
