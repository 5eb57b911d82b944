"""Tests wait for conditions, never for a length of time."""

import asyncio

_PATIENCE_SECONDS = 20


async def until(condition):
    """Wait until `condition()` gives something true, and return that."""
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.003)
    return result
