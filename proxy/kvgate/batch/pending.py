"""Replies that kvgate began early, so that no balancer would take their silence for idleness.

Such a reply has the status 200, and a space for each silence. Then come one line of JSON with the
real status and headers, and the real body.
"""

from collections.abc import Mapping

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

KEEP_ALIVE = {"x-kvgate-keep-alive": "true"}


class _Head(msgspec.Struct):
    status: int
    headers: dict[str, str]


async def real_head(response: aiohttp.ClientResponse) -> tuple[int, Mapping[str, str]]:
    """The status and headers of any reply. What is left to read is its real body."""
    if response.headers.get("x-kvgate-outcome") != "pending":
        return response.status, response.headers
    try:
        head = msgspec.json.decode(await response.content.readline(), type=_Head)
    except (ValueError, HttpProcessingError):
        raise aiohttp.ClientPayloadError("the reply ended before its answer came") from None
    return head.status, {name.lower(): value for name, value in head.headers.items()}
