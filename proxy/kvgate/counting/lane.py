"""Keeps counting off the event loop, and shares it fairly between tenants."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvgate.turns import Caller, Turns

T = TypeVar("T")

BUSY = "Many prompts are waiting to be counted"


class Lane:
    """One thread, and a few calls to vLLM."""

    def __init__(self, num_remote_calls: int) -> None:
        self.remote_calls = asyncio.Semaphore(num_remote_calls)
        self._turns = Turns(1, BUSY)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="count")
        self._closed = False

    async def run(self, work: Callable[[], T], caller: Caller) -> T:
        await self._turns.take(caller)
        # A request may still hold a counter that has been replaced.
        thread = None if self._closed else self._thread
        result = asyncio.get_running_loop().run_in_executor(thread, work)
        result.add_done_callback(self._end_turn)
        # A thread cannot be stopped, so a client that leaves keeps its turn until the work ends.
        return await asyncio.shield(result)

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown(wait=False)

    def _end_turn(self, result: "asyncio.Future[T]") -> None:
        if not result.cancelled():
            result.exception()  # or asyncio would log one that nobody is left to read
        self._turns.give_back()
