"""Everything that a request holds: its quota, its place in the queue, and its room in vLLM."""

import asyncio
from time import monotonic
from types import TracebackType
from typing import Self

from kvgate.admission import Decision, Refuse, Slice, Start, Usage
from kvgate.outcome import Outcome, Refusal
from kvgate.server.dispatcher import Dispatcher
from kvgate.server.exchange import Exchange
from kvgate.server.job import Job
from kvgate.settings import Tenant
from kvgate.tenancy import Grant, Quotas

NOTHING = Usage(0, 0)
_NOTICEABLE_WAIT_SECONDS = 0.05


class Reservation:
    """A context manager. Leaving it, by whatever way, releases all of that exactly once."""

    def __init__(self, exchange: Exchange, job: Job, dispatcher: Dispatcher) -> None:
        self.request = job.request
        self._tenant = job.tenant
        self._exchange = exchange
        self._dispatcher = dispatcher
        self._admission = dispatcher.admission
        self._began_at = monotonic()
        self._grant: Grant | None = None
        self._submitted = self._has_room = False
        self._decision: Decision | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        exchange, now, charge = self._exchange, monotonic(), NOTHING
        exchange.reservation = None
        try:
            if self._submitted:
                del self._dispatcher.listeners[self.request]
                charge = self._admission.finish(self.request, now, exchange.usage)
                if self._got_nothing(error):
                    charge = NOTHING
                exchange.note_usage(charge)
        finally:
            if self._grant is not None:
                self._grant.settle(charge)
            self._dispatcher.poll(now)

    async def take_quota(self, quotas: Quotas) -> None:
        request, tenant = self.request, self._tenant
        seconds = tenant.max_wait_seconds
        if request.max_wait_seconds is not None:
            seconds = min(seconds, request.max_wait_seconds)
        self._grant = await quotas.reserve(
            tenant,
            prompt_tokens=request.num_prompt_tokens,
            output_tokens=self._admission.forecast_output_tokens(request),
            forced=request.forced_output,
            num_sequences=request.num_sequences,
            max_wait_seconds=0 if request.shadow else seconds,
            num_bytes=request.num_bytes,
        )
        # One deadline covers the wait for quota and the wait for room.
        if (waited := monotonic() - self._began_at) > _NOTICEABLE_WAIT_SECONDS:
            request.max_wait_seconds = max(seconds - waited, 0)

    async def next_step(self) -> Start | Slice:
        """Waits for room the first time, and again after `requeue`."""
        if not self._submitted:
            now = monotonic()
            self._admission.submit(self.request, now)
            self._submitted = True
            self._dispatcher.listeners[self.request] = self._decided
            self._exchange.reservation = self
            self._dispatcher.poll(now)
        if self._decision is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        decision, self._decision = self._decision, None
        assert decision is not None
        if isinstance(decision, Refuse):
            raise decision.refusal
        if not (self.request.shadow or self._has_room):
            self._exchange.record.queue_ms = round((monotonic() - self._began_at) * 1000, 1)
        self._has_room = True
        return decision

    def sliced(self, usage: Usage | None) -> None:
        now = monotonic()
        self._admission.sliced(self.request, now, usage)
        self._dispatcher.poll(now)

    def advance(self, num_events: int) -> None:
        """Report a stream's progress."""
        request = self.request
        if not request.num_events:
            now = monotonic()
            self._admission.first_output(request, now)
            self._dispatcher.poll(now)
        request.num_events = num_events

    def requeue(self, *, busy: bool) -> None:
        now, self._has_room = monotonic(), False
        self._admission.requeue(self.request, now, busy=busy)
        self._dispatcher.poll(now)

    def _decided(self, decision: Decision) -> None:
        self._decision = decision
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _got_nothing(self, error: BaseException | None) -> bool:
        """A client pays for what it broke off, but not for what failed with no answer."""
        exchange = self._exchange
        if exchange.stream is not None:
            return False
        failed = (Outcome.UPSTREAM_REFUSED, Outcome.UPSTREAM_ERROR)
        return isinstance(error, Refusal) or exchange.record.outcome in failed


async def charge_request_only(quotas: Quotas, tenant: Tenant, max_wait_seconds: float) -> None:
    """For a call that uses no engine: it counts as a request, and holds nothing."""
    grant = await quotas.reserve(
        tenant,
        prompt_tokens=0,
        output_tokens=0,
        forced=False,
        num_sequences=0,
        max_wait_seconds=max_wait_seconds,
    )
    grant.settle(NOTHING)
