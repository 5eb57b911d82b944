"""Bounds the requests that wait to be counted, and keeps the work off the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from kvgate.outcome import Outcome, Refusal

T = TypeVar("T")

MAX_REQUESTS = 10_000
MAX_BYTES = 256 << 20


class Lane:
    """A bounded line of requests, with one thread and a few calls to vLLM to share."""

    def __init__(self, num_remote_calls: int) -> None:
        self.remote_calls = asyncio.Semaphore(num_remote_calls)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="count")
        self._num_requests = 0
        self._num_bytes = 0
        self._closed = False

    @contextmanager
    def place(self, num_bytes: int) -> Iterator[None]:
        is_full = self._num_requests >= MAX_REQUESTS or self._num_bytes + num_bytes > MAX_BYTES
        if is_full and self._num_requests:
            message = "Too many prompts are waiting to be counted. Try again shortly."
            raise Refusal(Outcome.QUEUE_FULL, message, retry_after_seconds=1)
        self._num_requests += 1
        self._num_bytes += num_bytes
        try:
            yield
        finally:
            self._num_requests -= 1
            self._num_bytes -= num_bytes

    async def run(self, work: Callable[[], T]) -> T:
        # A request may still hold a counter that has been replaced.
        thread = None if self._closed else self._thread
        return await asyncio.get_running_loop().run_in_executor(thread, work)

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown(wait=False)
