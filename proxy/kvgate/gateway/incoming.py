"""Reads a client's request: its body and the headers that matter."""

import io
import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from kvgate.admission.fair_tree import Place
from kvgate.gateway.exchange import Awaiting, ClientGone, Exchange
from kvgate.gateway.memory import Holding
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Tenant
from kvgate.telemetry import Record
from kvgate.turns import Caller

# Memory for each byte of a body until it is counted: the byte, its text and its token ids.
_BODY_COST = 3
_MIN_UNREAD_BYTES = 64 << 10  # what a connection may buffer before its reading pauses
# A body of unknown length is taken to be this long, and then so many times what has come.
_FIRST_GUESS_BYTES = 128 << 10
_GROWTH = 4
_MAX_ID_CHARS = 128
_TRACE_PARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
# From Claude Code, from Codex, and from opencode and others.
_CONVERSATION_HEADERS = ("x-claude-code-session-id", "session-id", "session_id", "x-session-id")
_FORWARDED = frozenset(
    {"accept", "baggage", "traceparent", "tracestate", "user-agent", "x-session-id"}
)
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


async def read_body(exchange: Exchange) -> bytes:
    """Waits for the memory first, so that a body which does not fit stays with its client."""
    http, max_bytes = exchange.http, exchange.config.settings.limits.max_body_bytes
    size, memory = http.content_length, exchange.memory
    assert memory is not None
    _check_size(size or 0, max_bytes)
    reserved = min(_FIRST_GUESS_BYTES, max_bytes) if size is None else size
    if not memory.try_grow(_BODY_COST * reserved):
        await _wait_for_memory(exchange, memory, reserved, 0)
    body = io.BytesIO()
    exchange.wait_for(Awaiting.BODY)
    try:
        if "Expect" in http.headers:
            _invite_body(http)
        while chunk := await http.content.readany():
            body.write(chunk)
            if (num_read := body.tell()) > reserved:  # its length was not given
                _check_size(num_read, max_bytes)
                reserved = min(_GROWTH * num_read, max_bytes)
                # It gives up what it had, or requests that each hold a part would wait for ever.
                exchange.hold(0)
                if not memory.try_grow(_BODY_COST * reserved):
                    await _wait_for_memory(exchange, memory, reserved, num_read)
            elif http.content.at_eof():
                break
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise Refusal(Outcome.INVALID_REQUEST, "The request body's framing is broken.") from error
    except ConnectionError:
        raise ClientGone from None
    finally:
        exchange.wait_for(Awaiting.OURSELVES)
    if size is None:
        exchange.hold(_BODY_COST * body.tell())
    return body.getvalue()


async def _wait_for_memory(exchange: Exchange, memory: Holding, size: int, num_read: int) -> None:
    buffered = max(exchange.http.content.total_bytes, num_read + _MIN_UNREAD_BYTES)
    with exchange.meanwhile(Awaiting.OURSELVES):
        await memory.grow(_BODY_COST * size, min(size, buffered))


def _invite_body(http: web.BaseRequest) -> None:
    is_expected = http.headers["Expect"].lower() == "100-continue"
    if is_expected and http.version >= HttpVersion11 and http.transport is not None:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _check_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise Refusal(Outcome.BODY_TOO_LARGE, f"A request body can be at most {max_bytes} bytes.")


def new_record(http: web.BaseRequest, own_id: str) -> Record:
    """With whatever lets the caller find its request in the log."""
    headers = http.headers
    record = Record(datetime.now(UTC), _plain_id(headers.get("x-request-id")) or own_id)
    record.client_address = http.remote
    record.forwarded_for = _plain_id(headers.get("x-forwarded-for"))
    if (parent := headers.get("traceparent")) and (found := _TRACE_PARENT.match(parent)):
        record.trace_id = found[1]
    for name in _CONVERSATION_HEADERS:
        if name in headers:
            record.conversation_id = _plain_id(headers[name])
            break
    return record


def _plain_id(text: str | None) -> str | None:
    return text if text and len(text) <= _MAX_ID_CHARS and is_plain(text) else None


def caller_of(exchange: Exchange, tenant: Tenant, *, obeys_client: bool) -> Caller:
    asked = _client_wait_seconds(exchange.http.headers) if obeys_client else None
    seconds = tenant.max_wait_seconds if asked is None else min(asked, tenant.max_wait_seconds)
    rank, member = tenant.priority.rank, exchange.record.member or ""
    place = Place(rank, tenant.lane, tenant.weight, tenant.min_share, member, tenant.member_weight)
    return Caller(place, exchange.arrived_at, exchange.arrived_at + seconds)


def _client_wait_seconds(headers: Mapping[str, str]) -> float | None:
    """The client's own bound on its wait, if it gave one."""
    # The Python SDKs send the first, and the Node ones the second.
    given = headers.get("x-stainless-read-timeout") or headers.get("x-stainless-timeout")
    seconds = _amount(given) or None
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
    if exchange.trace is not None:
        exchange.trace.hand_on(headers)
    return headers


def query_of(http: web.BaseRequest) -> str:
    """With its question mark, if there is one that can be passed on."""
    query = http.rel_url.raw_query_string
    return f"?{query}" if query and is_plain(query) else ""


def content_headers(exchange: Exchange) -> dict[str, str]:
    """What describes a body that is passed on unread."""
    given, names = exchange.http.headers, ("Content-Type", "Content-Encoding")
    return {name: given[name] for name in names if name in given and is_plain(given[name])}


def shadow_headers(exchange: Exchange) -> dict[str, str]:
    return {
        name: value
        for name, value in exchange.http.headers.items()
        if name.lower() not in _NEVER_FORWARDED and is_plain(value)
    }


def is_plain(value: str) -> bool:
    """Whether the text can be written into a header as it is."""
    return value.isascii() and value.isprintable()
