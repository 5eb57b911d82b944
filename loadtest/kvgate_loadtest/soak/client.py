"""A client that can hang up at any byte, and that knows exactly how far each request got.

It speaks HTTP itself, since a library would hide both. One that means to leave early first waits
for `100 Continue`, which proves that the proxy has taken the request and owes it an outcome.
"""

import asyncio
import socket
import struct
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

import orjson

from kvgate_loadtest.processes import HOST
from kvgate_loadtest.sim.tokenizer import answer_text
from kvgate_loadtest.soak.cluster import key_of
from kvgate_loadtest.soak.traffic import SHADOW, Call, Leave

PATIENCE_SECONDS = 60.0
CUT_OFF, NO_REPLY = "a reply was cut off", "no reply"
_DONE = b"data: [DONE]\n\n"
_CONTINUE = b"HTTP/1.1 100 "


@dataclass(slots=True)
class Seen:
    """What a client knows of its request."""

    request_id: str | None = None  # None if it left before the reply's headers
    outcome: str | None = None  # None if it left before it could tell
    fault: str | None = None  # something that no client should ever see
    began_at: float = field(default_factory=monotonic)
    ended_at: float = field(default_factory=monotonic)
    is_shadow: bool = False


class Client:
    """One connection at a time, kept between requests."""

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self, port: int) -> None:
        self._port = port
        self._connected = False

    async def send(self, call: Call) -> Seen | None:
        """None if too little was sent to be a request."""
        seen, reusable = Seen(is_shadow=call.key == key_of(SHADOW)), False
        if self._connected and (self._reader.at_eof() or self._writer.is_closing()):
            self.close()  # the proxy has, while it was idle
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                if not self._connected:
                    self._reader, self._writer = await asyncio.open_connection(HOST, self._port)
                    self._connected = True
                if call.leave is Leave.IN_HEADERS:
                    self._writer.write(_head(call)[:-10])
                    return None
                reusable = await self._exchange(call, seen)
        except TimeoutError:
            seen.fault = f"no end within {PATIENCE_SECONDS:g} s"
        except (OSError, asyncio.IncompleteReadError):
            seen.fault = CUT_OFF if seen.request_id else NO_REPLY
        finally:
            seen.ended_at = monotonic()
            if not reusable:
                self.close(resets=call.resets)
        return seen

    def close(self, *, resets: bool = False) -> None:
        if not self._connected:
            return
        self._connected = False
        if resets and not self._writer.is_closing():
            no_linger = struct.pack("ii", 1, 0)
            link = self._writer.get_extra_info("socket")
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self._writer.close()

    async def _exchange(self, call: Call, seen: Seen) -> bool:
        """Whether the connection can be used again."""
        if call.leave not in (Leave.IN_BODY, Leave.WAITING):
            self._writer.write(_head(call) + b"\r\n" + call.body)
            return await self._read_reply(await self._read_head(), call, seen)
        self._writer.write(_head(call) + b"Expect: 100-continue\r\n\r\n")
        if not (head := await self._read_head()).startswith(_CONTINUE):
            await self._read_reply(head, call, seen)
        elif call.leave is Leave.IN_BODY:
            self._writer.write(call.body[: len(call.body) // 2])
        else:
            self._writer.write(call.body)
            with suppress(TimeoutError):
                async with asyncio.timeout(call.wait_seconds):
                    await self._read_reply(await self._read_head(), call, seen)
        return False

    async def _read_head(self) -> bytes:
        return await self._reader.readuntil(b"\r\n\r\n")

    async def _read_reply(self, head: bytes, call: Call, seen: Seen) -> bool:
        headers = dict(line.split(": ", 1) for line in head.decode().lower().split("\r\n")[1:-2])
        if "x-request-id" not in headers:
            seen.fault = "a reply without a request id"
            return False
        seen.request_id = headers["x-request-id"]
        stays_open = headers.get("connection") != "close"
        if "content-length" not in headers:
            return await self._read_stream(call, seen) and stays_open
        body = await self._reader.readexactly(int(headers["content-length"]))
        seen.outcome = headers["x-kvgate-outcome"]
        if seen.outcome == "ok":
            seen.fault = _check_answer(call, [body])
        return stays_open

    async def _read_stream(self, call: Call, seen: Seen) -> bool:
        data = b""
        while size := int(await self._reader.readuntil(b"\r\n"), 16):
            data += (await self._reader.readexactly(size + 2))[:-2]
            if call.leave is Leave.MID_STREAM:
                return False
            if call.leave is Leave.AT_DONE and data.endswith(_DONE):
                seen.outcome, seen.fault = judge_stream(call, data)
                return False
        await self._reader.readexactly(2)
        seen.outcome, seen.fault = judge_stream(call, data)
        return True


def judge_stream(call: Call, data: bytes) -> tuple[str | None, str | None]:
    """The outcome that a stream's events show, and its fault if it has one."""
    if not data.endswith(_DONE):
        return None, "a stream ended with neither its answer nor an error event"
    events = [event.removeprefix(b"data: ") for event in data.split(b"\n\n")[:-2]]
    if events and events[-1].startswith(b'{"error"'):
        return str(orjson.loads(events[-1])["error"]["code"]), None
    return "ok", _check_answer(call, events)


def _check_answer(call: Call, payloads: list[bytes]) -> str | None:
    """The simulator's text is known, so a lost or replayed piece shows."""
    texts: defaultdict[int, str] = defaultdict(str)
    try:
        for payload in payloads:
            for choice in orjson.loads(payload).get("choices", ()):
                part = choice.get("delta") or choice.get("message") or {"content": choice["text"]}
                texts[choice["index"]] += part["content"]
    except orjson.JSONDecodeError:
        return "an answer that is not JSON"
    # An answer that stops by itself spends its last token on that.
    whole = {answer_text(0, call.num_output_tokens), answer_text(0, call.num_output_tokens - 1)}
    is_right = len(texts) == call.num_sequences and whole.issuperset(texts.values())
    return None if is_right else "an answer with text lost or repeated"


def _head(call: Call) -> bytes:
    return (
        f"POST {call.path} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {call.key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(call.body)}\r\n"
        f"x-padding: {'x' * call.header_bytes}\r\n"
    ).encode()
