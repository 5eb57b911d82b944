"""Reads a client's request: its route, its body and the headers that matter."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import TypeVar

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from kvgate.api import Api, Demand, parse_request
from kvgate.gateway.exchange import Awaiting, ClientGone, Exchange
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Tenant

T = TypeVar("T")

MODELS_PATH = "/v1/models"

_LARGE_BYTES = 1 << 20
_APIS = {api.value: api for api in Api}
_FORWARDED = frozenset({"accept", "baggage", "traceparent", "tracestate", "user-agent"})
# What a shadow request leaves behind: its key, and the headers that belong to one hop.
_NEVER_FORWARDED = frozenset(
    {
        *("authorization", "x-api-key", "proxy-authorization", "host", "accept-encoding"),
        *("connection", "keep-alive", "te", "trailer", "upgrade", "expect"),
        *("content-length", "transfer-encoding"),
    }
)
# A refusal is of use only if it arrives before the client's own timeout.
_READ_TIMEOUT_SHARE = 0.9


def route(exchange: Exchange) -> Api | None:
    """The API called, or None for the model list. No other path is served."""
    http, path = exchange.http, exchange.http.path
    api = exchange.api = _APIS.get(path)
    if api is None and not _lists_models(path):
        raise Refusal(Outcome.ROUTE_NOT_FOUND, _route_advice(path))
    exchange.record.route = path if api else MODELS_PATH
    if http.method != allowed_method(path):
        raise Refusal(Outcome.METHOD_NOT_ALLOWED, f"This route takes {allowed_method(path)}.")
    return api


def allowed_method(path: str) -> str:
    return "POST" if path in _APIS else "GET"


def _lists_models(path: str) -> bool:
    return path == MODELS_PATH or path.startswith(MODELS_PATH + "/")


def _route_advice(path: str) -> str:
    tail = "/" + "/".join(part for part in path.split("/") if part not in ("", "v1"))
    for known in (*_APIS, MODELS_PATH):
        if known.removeprefix("/v1") == tail:
            return f"No such route. Use {known}: an OpenAI client's base URL ends in /v1, once."
    return f"No such route. The routes are {', '.join(_APIS)} and {MODELS_PATH}."


async def read_body(exchange: Exchange) -> bytes:
    http, max_bytes = exchange.http, exchange.config.settings.limits.max_body_bytes
    _check_size(http.content_length or 0, max_bytes)
    chunks, num_bytes = [], 0
    exchange.awaiting = Awaiting.BODY
    try:
        if http.headers.get("Expect", "").lower() == "100-continue":
            _invite_body(http)
        while chunk := await http.content.readany():
            chunks.append(chunk)
            num_bytes += len(chunk)
            _check_size(num_bytes, max_bytes)
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise Refusal(Outcome.INVALID_REQUEST, "The request body's framing is broken.") from error
    except ConnectionError:
        raise ClientGone from None
    finally:
        exchange.awaiting = Awaiting.OURSELVES
    return b"".join(chunks)


async def parse(parser: Callable[[bytes], T], raw: bytes) -> T:
    """A large body is parsed in a thread, or every stream would wait for it."""
    return await asyncio.to_thread(parser, raw) if len(raw) > _LARGE_BYTES else parser(raw)


async def demand_of(exchange: Exchange, api: Api, raw: bytes) -> Demand:
    if exchange.http.headers.get("Content-Encoding", "").lower() not in ("", "identity"):
        raise Refusal(
            Outcome.INVALID_REQUEST,
            "Compressed request bodies are not accepted. Send JSON with no Content-Encoding.",
        )
    demand = await parse(lambda raw: parse_request(api, raw, exchange.config.fields), raw)
    exchange.record.stream = demand.stream
    return demand


def _invite_body(http: web.BaseRequest) -> None:
    if http.version >= HttpVersion11 and http.transport is not None:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _check_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise Refusal(Outcome.BODY_TOO_LARGE, f"A request body can be at most {max_bytes} bytes.")


def set_deadline(exchange: Exchange, tenant: Tenant) -> None:
    asked = _client_wait_seconds(exchange.http.headers)
    seconds = tenant.max_wait_seconds if asked is None else min(asked, tenant.max_wait_seconds)
    exchange.deadline = exchange.arrived_at + seconds


def _client_wait_seconds(headers: Mapping[str, str]) -> float | None:
    """The client's own bound on its wait, if it gave one."""
    seconds = _amount(headers.get("x-stainless-read-timeout")) or None
    if seconds is not None:
        seconds *= _READ_TIMEOUT_SHARE
    if (text := headers.get("x-kvgate-max-wait-ms")) is None:
        return seconds
    if (milliseconds := _amount(text)) is None:
        raise Refusal(
            Outcome.INVALID_REQUEST, "x-kvgate-max-wait-ms must be a number that is 0 or more."
        )
    return min(milliseconds / 1000, seconds or math.inf)


def _amount(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < math.inf else None


def forwarded_headers(exchange: Exchange) -> dict[str, str]:
    """An allow list, since vLLM takes priority, engine and request id from headers."""
    headers = {"Content-Type": "application/json"}
    for name, value in exchange.http.headers.items():
        lower = name.lower()
        if (lower in _FORWARDED or lower.startswith("anthropic-")) and is_plain(value):
            headers[lower] = value
    return headers


def shadow_headers(exchange: Exchange) -> dict[str, str]:
    return {
        name: value
        for name, value in exchange.http.headers.items()
        if name.lower() not in _NEVER_FORWARDED and is_plain(value)
    }


def is_plain(value: str) -> bool:
    """Whether the text can be written into a header as it is."""
    return value.isascii() and value.isprintable()
