"""Clients that make a proxy spend memory or time before any of their limits applies."""

import asyncio
import base64
import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import orjson

from kvgate_loadtest.bench.chats import Prose
from kvgate_loadtest.bench.upstream import HELD, HUGE_REPLY
from kvgate_loadtest.strain.stage import Stage, head

MB = 1_000_000
_HOLD_SECONDS = 4.0
_PATIENCE_SECONDS = 120.0
_WRITE_BYTES = 1 << 18


@dataclass(frozen=True)
class Client:
    data: Callable[[], bytes]  # all that each connection sends
    count: int = 1
    lingers: bool = False  # it expects no reply, and leaves after a few seconds

    async def run(self, stage: Stage, data: bytes) -> Counter[str]:
        """Gives the statuses that the connections got."""
        return Counter(await asyncio.gather(*(self._one(stage, data) for _ in range(self.count))))

    async def _one(self, stage: Stage, data: bytes) -> str:
        reader, writer = await stage.connect()
        sending, status = asyncio.create_task(_send(writer, data)), "none"
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(_HOLD_SECONDS if self.lingers else _PATIENCE_SECONDS):
                status = (await reader.readline())[9:12].decode() or "closed"
                if self.lingers:
                    await asyncio.Future()
                async with asyncio.timeout(1) as quiet:
                    while await reader.read(1 << 20):
                        quiet.reschedule(asyncio.get_running_loop().time() + 0.5)
        sending.cancel()
        writer.transport.abort()
        return status


async def _send(writer: asyncio.StreamWriter, data: bytes) -> None:
    with suppress(ConnectionError, RuntimeError):  # uvloop raises the second once it is closed
        for start in range(0, len(data), _WRITE_BYTES):
            writer.write(data[start : start + _WRITE_BYTES])
            await writer.drain()
            await asyncio.sleep(0)


def _post(body: bytes, tenant: str = "costly", path: str = "/v1/chat/completions") -> bytes:
    return head(tenant, len(body), path) + body


def _chat(
    content: object = "Hi", more: bytes = b"", tenant: str = "costly", user: str = "0"
) -> bytes:
    fields = {"user": user, "max_tokens": 1, "messages": [{"role": "user", "content": content}]}
    return _post(orjson.dumps(fields)[:-1] + (more and b"," + more) + b"}", tenant)


def _ids(count: int) -> bytes:
    return orjson.dumps(random.Random(0).choices(range(1000, 40_000), k=count))


def _headers(count: int, size: int) -> bytes:
    lines = (b"x-%d: %b\r\n" % (index, b"a" * size) for index in range(count))
    return b"GET /v1/models HTTP/1.1\r\nHost: x\r\n" + b"".join(lines)


def _images(count: int, size: int) -> bytes:
    urls = (
        f"data:image/png;base64,{base64.b64encode(random.randbytes(size)).decode()}"
        for _ in range(count)
    )
    return _chat([{"type": "image_url", "image_url": {"url": url}} for url in urls])


def _word(num_chars: int) -> str:
    return base64.b32encode(random.randbytes(num_chars * 5 // 8)).decode().translate(_LETTERS)


def _json(path: str, **fields: object) -> bytes:
    return _post(orjson.dumps(fields), path=path)


_LETTERS = str.maketrans("234567=", "abcdefg")
_TOOL = b'"tools":[{"function":{"name":"f","parameters":{"a":%b}}}]'

CLIENTS = {
    "100 x 120 unfinished headers of 32 kB, no key": Client(
        lambda: _headers(120, 32_000), 100, True
    ),
    "5,000 x 90 kB of unfinished headers": Client(lambda: _headers(3, 30_000), 5000, True),
    "5,000 x 90 kB of headers, then idle": Client(
        lambda: _headers(3, 30_000) + b"\r\n", 5000, True
    ),
    "100 x 2,000 requests sent ahead, never read": Client(
        lambda: (_headers(2, 2000) + b"\r\n") * 2000, 100, True
    ),
    "15,000 idle connections": Client(bytes, 15_000, True),
    "30 MB with a field of 10M `[]`": Client(lambda: _chat(more=b'"x":[%b0]' % (b"[]," * 10 * MB))),
    "30 MB with a field of 15M numbers": Client(
        lambda: _chat(more=b'"x":[%b0]' % (b"0," * 15 * MB))
    ),
    "A tool of 2.5M numbers": Client(lambda: _chat(more=_TOOL % _ids(2_490_000))),
    "A tool of 390,000 keys": Client(
        lambda: _chat(more=_TOOL % orjson.dumps({f"k{i}": 0 for i in range(390_000)}))
    ),
    "99,000 messages": Client(
        lambda: _json(
            "/v1/chat/completions",
            user="0",
            max_tokens=1,
            messages=[{"role": "user", "content": "a"}] * 99_000,
        )
    ),
    "16 MB with no spaces, at 1 request a minute": Client(
        lambda: _chat(_word(16 * MB), tenant="metered"), 3
    ),
    "8 MB with no spaces": Client(lambda: _chat(_word(8 * MB))),
    "30 MB of spaces": Client(lambda: _chat(" " * 30 * MB)),
    "10 x 30 MB of text with one emoji": Client(
        lambda: _chat(Prose(1).text(MB) * 30 + "\U0001f600"), 10
    ),
    "30 unfinished bodies of 20 MB, `max_concurrent: 1`": Client(
        lambda: head("single", 20 * MB) + b" " * 19 * MB, 30, True
    ),
    "3,000 unfinished bodies of 1 MB": Client(
        lambda: head("costly", MB) + b" " * (MB // 2), 3000, True
    ),
    "A queue of 300 x 100,000 token ids": Client(
        lambda: _post(
            b'{"user":"%b","prompt":%b}' % (HELD.encode(), _ids(100_000)),
            "single",
            "/v1/completions",
        ),
        300,
        True,
    ),
    "A queue of 300 x 60,000 small objects": Client(
        lambda: _chat(more=_TOOL % (b"[%b0]" % (b"{}," * 60_000)), tenant="single", user=HELD),
        300,
        True,
    ),
    "A prompt of 1M token ids": Client(
        lambda: _post(b'{"prompt":%b}' % _ids(MB), path="/v1/completions")
    ),
    "50 images of 450 kB": Client(lambda: _images(50, 450_000)),
    "Embeddings of 60,000 texts": Client(
        lambda: _json("/v1/embeddings", input=[f"text {i}" for i in range(60_000)])
    ),
    "A rerank of 1,000 documents by a query of 1 MB": Client(
        lambda: _json("/rerank", query=Prose(1).text(MB), documents=["a"] * 1000)
    ),
    "A reply of 46 MB": Client(lambda: _chat(user=HUGE_REPLY)),
    "20 replies of 46 MB, never read": Client(lambda: _chat(user=HUGE_REPLY), 20, True),
}
