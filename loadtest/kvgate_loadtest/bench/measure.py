"""One measurement of one proxy."""

import asyncio
import io
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

import aiohttp

from kvgate_loadtest.bench.chats import Chat
from kvgate_loadtest.bench.targets import API_KEY, Target
from kvgate_loadtest.bench.upstream import SENT_AT, STEP_SECONDS, WINDOW
from kvgate_loadtest.processes import START_SECONDS, Failed, until

CONCURRENCY = 32
_CHUNK_SECONDS = 4.0  # long enough for the periodic work of a proxy to average out
_COUNT_HEADER = "x-kvgate-prompt-tokens"


@dataclass
class Streams:
    num_flowing: int = 0
    num_chunks: int = 0
    worst_lag_seconds: float = 0.0


class Meter:
    def __init__(self, http: aiohttp.ClientSession, target: Target) -> None:
        self._http = http
        self._target = target

    async def complete(self, chat: Chat) -> None:
        async with self._post(chat.body, chat.api_key) as reply:
            self._check(reply, chat)
            if not (await reply.read()).endswith(b'"length"}]}\n\ndata: [DONE]\n\n'):
                raise Failed(f"{self._target.name} cut a stream.")

    async def cpu_seconds_per_request(self, chats: list[Chat]) -> float:
        unsent = iter(chats)

        async def work() -> None:
            for chat in unsent:
                await self.complete(chat)

        before = self._target.child.cpu_seconds()
        await asyncio.gather(*(work() for _ in range(CONCURRENCY)))
        return (self._target.child.cpu_seconds() - before) / len(chats)

    async def cpu_seconds_per_chunk(self, chats: list[Chat]) -> float:
        """Taken while all the streams flow, so their starts and ends are no part of it."""
        async with self.streaming(chats) as streams:
            before, streams.num_chunks = self._target.child.cpu_seconds(), 0
            await asyncio.sleep(_CHUNK_SECONDS)
            return (self._target.child.cpu_seconds() - before) / streams.num_chunks

    async def worst_lag_seconds(self, chats: list[Chat], oversized: bytes) -> float:
        """From the mock's write of a chunk to our reading it, while `oversized` is refused."""
        async with self.streaming(chats) as streams:
            streams.worst_lag_seconds = 0.0
            async with self._post(oversized) as reply:
                counted = int(reply.headers.get(_COUNT_HEADER, 0))
                if reply.status != 400 or (self._target.kvgate and counted < WINDOW):
                    raise Failed(f"{self._target.name} did not count and refuse a huge prompt.")
            await asyncio.sleep(5 * STEP_SECONDS)  # for what it held up
            return streams.worst_lag_seconds

    @asynccontextmanager
    async def streaming(self, chats: list[Chat]) -> AsyncIterator[Streams]:
        streams = Streams()

        async def follow(chat: Chat) -> None:
            async with self._post(chat.body) as reply:
                self._check(reply, chat)
                streams.num_flowing += 1
                async for data in reply.content.iter_any():
                    if sent_at := SENT_AT.findall(data):
                        lag = time.monotonic() - float(sent_at[0])
                        streams.worst_lag_seconds = max(streams.worst_lag_seconds, lag)
                        streams.num_chunks += len(sent_at)
            raise Failed(f"A stream through {self._target.name} ended before its measurement.")

        async def all_flow() -> bool:
            return streams.num_flowing == len(chats)

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(follow(chat)) for chat in chats]
            await until(all_flow, START_SECONDS, "the streams to start")
            yield streams
            for task in tasks:
                task.cancel()

    def _post(
        self, body: bytes, api_key: str | None = None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        url = f"{self._target.url}/v1/chat/completions"
        # aiohttp sends a file in pieces, so a huge body does not hold up our own reading.
        data = io.BytesIO(body) if len(body) > 1 << 20 else body
        key = api_key or API_KEY
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        return self._http.post(url, data=data, headers=headers)

    def _check(self, reply: aiohttp.ClientResponse, chat: Chat) -> None:
        name, counted = self._target.name, reply.headers.get(_COUNT_HEADER)
        if reply.status != 200:
            raise Failed(f"{name} answered {reply.status}.")
        if self._target.kvgate and counted != str(chat.num_tokens):
            raise Failed(f"{name} counted {counted} tokens in a chat of {chat.num_tokens}.")
