"""A real proxy with a real tokenizer, before a mock vLLM that does no work."""

import asyncio
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from kvgate_loadtest.bench.chats import Chats
from kvgate_loadtest.bench.upstream import MockVllm
from kvgate_loadtest.processes import HOST, Host, Kvgate, local_url, open_host

MAX_MEMORY_BYTES = 1 << 30
_TENANTS: dict[str, dict[str, Any]] = {
    "costly": {},
    "metered": {"requests_per_minute": 1},
    "single": {"max_concurrent": 1},
    "chat": {"priority": "interactive", "max_token_gap_ms": 0},
    "batch": {"priority": "batch"},
}


@dataclass(frozen=True)
class Stage:
    host: Host
    proxy: Kvgate
    mock: MockVllm
    chats: Chats

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await asyncio.open_connection(HOST, self.proxy.port)


def head(tenant: str, num_bytes: int, path: str = "/v1/chat/completions") -> bytes:
    return (
        f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer sk-{tenant}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {num_bytes}\r\n\r\n"
    ).encode()


@asynccontextmanager
async def open_stage(chats: Chats, **settings: Any) -> AsyncIterator[Stage]:
    """The system caps the proxy's heap, so that passing the cap would make it fail."""
    mock = MockVllm(chats)
    tenants = {name: {"api_keys": [f"sk-{name}"], **each} for name, each in _TENANTS.items()}
    async with open_host() as host, mock.serving(port := host.reserve_port()):
        settings |= {"upstreams": [{"url": local_url(port)}], "tenants": tenants}
        proxy = Kvgate(host, "kvgate", settings, {"HF_HUB_OFFLINE": "1"})
        resource.prlimit(proxy.child.process.pid, resource.RLIMIT_DATA, (MAX_MEMORY_BYTES,) * 2)
        await proxy.wait_until_ready()
        yield Stage(host, proxy, mock, chats)
