"""The socket pair between a worker and its parent, and what goes over it beside bookings.

Both ends are one release, and no other process can reach it. So it carries plain pickles.
"""

import asyncio
import pickle
import socket
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from kvgate.admission import Usage
from kvgate.server.front import FrontView
from kvgate.settings import Settings

_SIZE_BYTES = 4


class Configure(NamedTuple):
    settings: Settings


class Secret(NamedTuple):
    secret: str
    keeps_usage: bool


class Stop(NamedTuple):
    gives_notice: bool
    at_once: bool


class Who(NamedTuple):
    """What makes one request's `Tenant` out of that in the settings."""

    tenant: str
    member: str | None
    key: tuple[str | None, datetime | None] | None  # its name and its end
    is_flex: bool


class Call(NamedTuple):
    """Of one of the parent's accounts. What it holds for the call is known by the same number."""

    number: int
    method: str
    who: Who
    argument: Any


class Reply(NamedTuple):
    number: int
    value: Any
    refusal: dict[str, Any] | None
    headers: dict[str, str]


class Release(NamedTuple):
    """Ends a call, or gives back what it has taken."""

    number: int
    stays_charged: bool = False


class Settle(NamedTuple):
    number: int | None  # of its grant
    who: Who
    member: str
    model: str
    usage: Usage | None


class Mismatch(NamedTuple):
    model: str


class Sign(NamedTuple):
    """Sent at intervals."""

    view: FrontView
    num_calls: dict[str, int]  # by replica
    is_ready: bool
    is_leaving: bool


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._unsent: list[object] = []

    @classmethod
    async def over(cls, end: socket.socket) -> "Link":
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: object) -> None:
        """Those of one turn of the event loop go together."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(message)

    async def read(self) -> list[Any]:
        """Empty once the other process has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(_SIZE_BYTES))
            return list(pickle.loads(await self._reader.readexactly(size)))
        except (asyncio.IncompleteReadError, ConnectionError):
            return []

    async def each(self, take: Callable[[list[Any]], None]) -> None:
        while messages := await self.read():
            take(messages)

    async def close(self) -> None:
        self._flush()
        self._writer.close()
        await asyncio.gather(self._writer.wait_closed(), return_exceptions=True)

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if messages and not self._writer.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(data).to_bytes(_SIZE_BYTES) + data)
