"""A time limit that does not blame the other side for a pause of our own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_NUM_PARTS = 4


@asynccontextmanager
async def awake_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but timed in parts, of which a pause of the process uses only one."""
    loop = asyncio.get_running_loop()

    timer: asyncio.TimerHandle

    def count_down(num_parts: int) -> None:
        nonlocal timer
        if num_parts:
            timer = loop.call_later(seconds / _NUM_PARTS, count_down, num_parts - 1)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds / _NUM_PARTS, count_down, _NUM_PARTS - 1)
        try:
            yield
        finally:
            timer.cancel()
