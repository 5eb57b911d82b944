"""One client request, from its headers to its last byte."""

import asyncio
import random
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import Enum, auto
from time import monotonic

from aiohttp import web

from kvgate.admission import Usage
from kvgate.api import Api
from kvgate.fleet.booking import Booking
from kvgate.gateway.config import Config
from kvgate.gateway.memory import Holding
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Tenant
from kvgate.telemetry import Record
from kvgate.telemetry.held import COUNTING, add_booked, add_held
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
    def __init__(self, http: web.BaseRequest, config: Config, head_bytes: int) -> None:
        self.http = http
        self.config = config
        self.arrived_at = monotonic()
        self.id = random.randbytes(16).hex()  # unique, unlike the one that a caller may give
        self.record = Record(datetime.now(UTC), self.id)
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
        self.last_bytes = b""  # of the stream, to be written with its end
        self.usage: Usage | None = None  # vLLM's, of a completed answer
        self.judgement: asyncio.Task[None] | None = None  # in shadow mode
        self.awaiting = Awaiting.OURSELVES
        self.since = self.arrived_at
        self.trace: Trace | None = None
        self._step_began_at = self.arrived_at
        self._task = asyncio.current_task()
        self._interruption: Exception | None = None

    def elapsed_ms(self) -> float:
        return round((monotonic() - self.arrived_at) * 1000, 1)

    def end_step(self, name: str) -> None:
        """Notes how long this step before its booking has held it. A shadow request is not held."""
        began_at, self._step_began_at = self._step_began_at, monotonic()
        if not (name is COUNTING and self.record.shadow):
            add_held(self.record.held_ms, name, self._step_began_at - began_at)

    def wait_for(self, whom: Awaiting) -> None:
        self.awaiting, self.since = whom, monotonic()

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

    @contextmanager
    def holding(self, booking: Booking) -> Iterator[None]:
        """Leaving this, by whatever way, releases the booking and notes the charge."""
        self.booking, has_failed = booking, False
        try:
            yield
        except Refusal:
            has_failed = True
            raise
        finally:
            self.booking = None
            outcome = self.record.outcome
            # A client pays for what it broke off, but not for what failed with no answer.
            is_free = (has_failed or outcome is Outcome.UPSTREAM_ERROR) and self.stream is None
            is_free |= outcome is Outcome.UPSTREAM_REFUSED
            self.note_usage(booking.close(self.usage, is_free=is_free))
            self._note_wait(booking)

    def _note_wait(self, booking: Booking) -> None:
        record, request = self.record, booking.request
        if not record.shadow:
            record.predicted_wait_ms = round(request.predicted_wait_seconds * 1000, 1)
            add_booked(record.held_ms, request.held_seconds, booking.held_seconds)

    def note_usage(self, usage: Usage) -> None:
        record = self.record
        record.prompt_tokens, record.output_tokens = usage.prompt_tokens, usage.output_tokens
        record.cached_tokens = min(usage.cached_tokens or 0, usage.prompt_tokens)
        record.usage_estimated = self.usage is None and usage.prompt_tokens > 0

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
