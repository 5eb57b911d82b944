"""Measures one costly client: the proxy's memory and CPU, and what another tenant notices."""

import asyncio
import time
from dataclasses import dataclass

import uvloop

from kvgate_loadtest.bench.chats import Chats
from kvgate_loadtest.bench.upstream import SENT_AT
from kvgate_loadtest.processes import Failed
from kvgate_loadtest.strain.clients import Client
from kvgate_loadtest.strain.stage import Stage, open_stage

MAX_GROWTH_BYTES = 300_000_000
MAX_PAUSE_SECONDS = 0.3  # of the proxy's CPU, so that a busy machine does not count
MAX_CPU_SECONDS = 3.0  # for each of the client's connections
_HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer sk-chat"}
_ENDLESS_TOKENS = 10_000


@dataclass
class Harm:
    statuses: str = ""
    growth_bytes: int = 0
    cpu_seconds: float = 0.0
    pause_seconds: float = 0.0
    num_served: int = 0
    num_failed: int = 0
    slowest_seconds: float = 0.0

    @property
    def is_bounded(self) -> bool:
        is_cheap = self.growth_bytes < MAX_GROWTH_BYTES and self.cpu_seconds < MAX_CPU_SECONDS
        is_served = self.num_served > 0 and not self.num_failed
        return is_cheap and is_served and self.pause_seconds < MAX_PAUSE_SECONDS


async def measure(client: Client, chats: Chats) -> Harm:
    data, harm = await asyncio.to_thread(client.data), Harm()
    async with open_stage(chats) as stage, asyncio.TaskGroup() as group:
        child, flowing = stage.proxy.child, asyncio.Event()
        others = [group.create_task(_stream(stage, harm, flowing))]
        await flowing.wait()
        others.append(group.create_task(_chat(stage, harm)))
        rss_bytes, cpu_seconds = child.rss_bytes(), child.cpu_seconds()
        child.reset_peak()
        # On a loop of its own, so that it does not hold up our reading of the stream.
        statuses = await asyncio.to_thread(uvloop.run, client.run(stage, data))
        await asyncio.sleep(0.3)
        harm.statuses = ", ".join(f"{count} x {name}" for name, count in sorted(statuses.items()))
        harm.growth_bytes = child.peak_rss_bytes() - rss_bytes
        harm.cpu_seconds = (child.cpu_seconds() - cpu_seconds) / client.count
        for task in others:
            task.cancel()
        child.check_alive()
    return harm


async def _stream(stage: Stage, harm: Harm, flowing: asyncio.Event) -> None:
    body = stage.chats.unseen(20, num_output_tokens=_ENDLESS_TOKENS).body
    url, child = f"{stage.proxy.url}/v1/chat/completions", stage.proxy.child
    async with stage.host.http.post(url, data=body, headers=_HEADERS) as reply:
        await asyncio.sleep(1)  # the proxy tidies up once after it starts
        flowing.set()
        before = child.cpu_seconds()
        async for data in reply.content.iter_any():
            # While our own loop is late the mock sends nothing, and that is not the proxy's pause.
            now, sent_at = child.cpu_seconds(), SENT_AT.findall(data)
            lag = time.monotonic() - float(sent_at[0]) if sent_at else 0.0
            harm.pause_seconds, before = max(harm.pause_seconds, min(now - before, lag)), now
    raise Failed("The other tenant's stream ended.")


async def _chat(stage: Stage, harm: Harm) -> None:
    url = f"{stage.proxy.url}/v1/chat/completions"
    while True:
        began, body = time.monotonic(), stage.chats.unseen(200).body
        async with stage.host.http.post(url, data=body, headers=_HEADERS) as reply:
            is_served = (await reply.read()).endswith(b"[DONE]\n\n")
        harm.num_served += is_served
        harm.num_failed += not is_served
        harm.slowest_seconds = max(harm.slowest_seconds, time.monotonic() - began)
        await asyncio.sleep(0.2)
