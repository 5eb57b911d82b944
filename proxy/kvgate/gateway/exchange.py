"""One client request, from its headers to its last byte."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from time import monotonic
from typing import Any

from aiohttp import web

from kvgate.admission import Usage
from kvgate.api import Api, Output
from kvgate.fleet.booking import Booking
from kvgate.gateway.config import Config
from kvgate.gateway.memory import Holding
from kvgate.outcome import Outcome
from kvgate.settings import Tenant
from kvgate.telemetry import Record
from kvgate.telemetry.held import COUNTING, add_held
from kvgate.telemetry.spans import Trace
from kvgate.turns import Caller
from kvgate.upstream import Replica

_NOBODY = Caller()


class Awaiting(Enum):
    """Whom the exchange is waiting for. The watchdog times each differently."""

    OURSELVES = auto()  # counting, quota or the queue, which have their own bounds
    BODY = auto()
    UPSTREAM = auto()
    REST_OF_REPLY = auto()  # of a plain one, whose head has come
    CLIENT = auto()  # to read what was sent


class ClientGone(Exception):
    """Kept apart from `ConnectionError`, which the upstream connection raises too."""


class Exchange:
    def __init__(
        self, http: web.BaseRequest, config: Config, head_bytes: int, own_id: str, record: Record
    ) -> None:
        self.http = http
        self.config = config
        self.arrived_at = monotonic()
        self.id = own_id  # unique, unlike the one that a caller may give
        self.record = record
        self.path = ""  # for vLLM
        self.api: Api | None = None
        self.tenant: Tenant | None = None
        self.caller = _NOBODY  # has the one deadline of all its waits, once its tenant is known
        self.memory: Holding | None = None
        self.head_bytes = head_bytes
        self.digest = 0  # of its path and body
        self.num_sequences = 1
        self.may_be_silent = False  # its stream leaves out some of what is generated
        self.booking: Booking | None = None
        self.replica: Replica | None = None  # while a call to it is in flight
        self.stream: web.StreamResponse | None = None  # once its status has been sent
        self.has_begun = False  # the client has had some of an answer, so there is no other try
        self.sent_at = self.arrived_at  # when the client last had bytes
        self.last_bytes = b""  # of the stream, to be written with its end
        self.usage: Usage | None = None  # vLLM's, of a completed answer
        self.output: Output | None = None  # of a stream
        self.max_cached_tokens: int | None = None  # what vLLM finds beyond this is our slices
        self.tasks: list[asyncio.Task[None]] = []  # that its record has to wait for
        self.awaiting = Awaiting.OURSELVES
        self.since = self.arrived_at
        self.trace: Trace | None = None
        self._step_began_at = self.arrived_at
        self._protocol = http.protocol
        self._is_chunked = False
        self._task = asyncio.current_task()
        self._interruption: Exception | None = None

    @property
    def has_output(self) -> bool:
        """A shadow stream can begin with vLLM's error, which is no answer."""
        return self.has_begun and (self.output is None or self.output.has_begun)

    @property
    def is_unknown_work(self) -> bool:
        """On a route that we do not know, a POST may use the engine. A GET reads what is stored."""
        return self.api is None and self.http.method == "POST"

    def elapsed_ms(self) -> float:
        return round((monotonic() - self.arrived_at) * 1000, 1)

    def end_step(self, name: str) -> None:
        """Notes how long this step before its booking has held it. A shadow request is not held."""
        began_at, self._step_began_at = self._step_began_at, monotonic()
        if not (name is COUNTING and self.record.shadow):
            add_held(self.record.held_ms, name, self._step_began_at - began_at)

    def wait_for(self, whom: Awaiting) -> None:
        self.awaiting, self.since = whom, monotonic()

    @contextmanager
    def meanwhile(self, whom: Awaiting) -> Iterator[None]:
        """Waits for another, whose time does not count against the one that was awaited."""
        awaited, since = self.awaiting, self.since
        self.wait_for(whom)
        yield
        self.awaiting, self.since = awaited, since + monotonic() - self.since

    def hold(self, num_bytes: int) -> None:
        """Say how much it holds from now on, beside its headers. Growing may be refused."""
        if self.memory is not None:
            self.memory.insist(self.head_bytes + num_bytes)

    def end(self, outcome: Outcome) -> None:
        """The first outcome stands: a client that leaves after its whole answer was served."""
        if self.record.outcome is None:
            self.record.outcome = outcome

    def close(self) -> None:
        self.end(Outcome.CLIENT_CLOSED)  # every other way out has set its outcome by now
        self.awaiting = Awaiting.OURSELVES
        self._task = None
        self.record.duration_ms = self.elapsed_ms()

    def afterwards(self, work: Coroutine[Any, Any, None]) -> None:
        self.tasks.append(asyncio.create_task(work))

    async def open(self, response: web.StreamResponse) -> None:
        """Sends the status and the headers."""
        self.stream, self.record.status, self.sent_at = response, response.status, monotonic()
        try:
            await response.prepare(self.http)
        except ConnectionError:
            raise ClientGone from None
        self._is_chunked = "Transfer-Encoding" in response.headers

    def write(self, data: bytes) -> None:
        """Straight to the socket, past aiohttp's coroutines. The headers must have left."""
        if (transport := self._protocol.transport) is None or transport.is_closing():
            raise ClientGone
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)

    def interrupt(self, reason: Exception) -> None:
        """Cancel whatever the exchange awaits, so that it can raise `reason` instead."""
        if self._task and self._interruption is None:
            self._interruption = reason
            self._task.cancel()

    def raise_interruption(self) -> None:
        """Call on `CancelledError`. Returns if the cancellation came from the client's leaving."""
        reason, self._interruption = self._interruption, None
        if self._task and reason is not None and self._task.uncancel() == 0:
            raise reason from None

    def disconnect(self) -> None:
        if self.http.transport is not None:
            self.http.transport.abort()
