"""The main port: the path that every request takes, and the one place where each ends."""

import asyncio
import logging
import random
from functools import partial
from typing import cast

from aiohttp import web

from kvgate.api import error_event
from kvgate.fleet.booking import Booking, Bookings
from kvgate.fleet.replicas import Fleet
from kvgate.gateway import incoming, keep_alive
from kvgate.gateway.billing import Ending, close_booking
from kvgate.gateway.config import Config
from kvgate.gateway.cors import preflight_reply
from kvgate.gateway.exchange import ClientGone, Exchange
from kvgate.gateway.forwarder import Forwarder
from kvgate.gateway.identity import Identity
from kvgate.gateway.memory import Memory
from kvgate.gateway.prepare import Preparer
from kvgate.gateway.replies import Replies, deliver
from kvgate.gateway.routes import Route, find_route
from kvgate.gateway.shadow import Shadow
from kvgate.gateway.unqueued import Unqueued
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Mode
from kvgate.telemetry.record import Recorder
from kvgate.telemetry.spans import Tracer

log = logging.getLogger(__name__)

_CHARGE_SECONDS = 1.0


class Gateway:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        bookings: Bookings,
        memory: Memory,
        recorder: Recorder,
        tracer: Tracer | None,
    ) -> None:
        self.config = config
        self.exchanges: set[Exchange] = set()
        self._bookings = bookings
        self._memory = memory
        self._recorder = recorder
        self._tracer = tracer
        self._identity = Identity(fleet)
        self.replies = Replies(bookings)
        self._preparer = Preparer(fleet, bookings, self._identity)
        self._forwarder = Forwarder(fleet, self.replies)
        self._unqueued = Unqueued(fleet, bookings, self._preparer, self._forwarder, self.replies)
        self._shadow = Shadow(fleet, bookings, self._preparer, self._forwarder, recorder)

    async def _serve(self, exchange: Exchange) -> web.StreamResponse:
        """A request's whole path. Each step either lets it on or raises a `Refusal`."""
        if (preflight := preflight_reply(exchange)) is not None:
            return preflight
        if (route := find_route(exchange)) is Route.PASSED:
            exchange.path += incoming.query_of(exchange.http)
        tenant = await self._identity.authenticate(exchange)
        is_shadow = tenant.mode is Mode.SHADOW
        exchange.caller = incoming.caller_of(exchange, tenant, obeys_client=not is_shadow)
        exchange.memory = self._memory.open(exchange.caller, exchange.head_bytes)
        if route is Route.MODELS or route is Route.VERSION:
            return await self._unqueued.describe(exchange, tenant, route)
        if route is Route.LIMITS:
            return await self._unqueued.limits(exchange)
        if is_shadow:
            return await self._shadow.forward(exchange, tenant)
        if (api := exchange.api) is None or not api.uses_engine:
            return await self._unqueued.forward(exchange, tenant)

        with await self._bookings.accounts.charge_early(tenant):
            job = await self._preparer.job(
                exchange, tenant, api, await self._preparer.read(exchange)
            )
        booking = Booking(self._bookings, job.request, job.tenant, exchange.caller.deadline)
        exchange.booking = booking
        try:
            with Ending(exchange, partial(close_booking, exchange, booking, job.counter)):
                await booking.take_quota(job.size)
                return await self._forwarder.when_admitted(exchange, job, booking)
        finally:
            job.verify(exchange.usage, self._recorder)

    async def close(self) -> None:
        """Call once no client is left. What is still being counted is charged by its estimate."""
        if tasks := [task for exchange in self.exchanges for task in exchange.tasks]:
            await asyncio.wait(tasks, timeout=_CHARGE_SECONDS)
            await asyncio.gather(*(task for task in tasks if task.cancel()), return_exceptions=True)
        self._preparer.close()

    async def handle(self, http: web.BaseRequest, head_bytes: int) -> web.StreamResponse:
        own_id = f"{random.getrandbits(128):032x}"
        record = incoming.new_record(http, own_id)
        exchange = Exchange(http, self.config, head_bytes, own_id, record)
        if self._tracer is not None:
            exchange.trace = self._tracer.start(exchange.record, http.method, http.headers)
        self.exchanges.add(exchange)
        try:
            response = await self._answer(exchange)
            if exchange.stream is not None and isinstance(response, web.Response):
                exchange.last_bytes = cast(bytes, response.body or b"")
                response = await keep_alive.begin(exchange, response)
            if exchange.tasks and not exchange.record.shadow:
                # So that the client's next request finds this one charged.
                await asyncio.wait(exchange.tasks, timeout=_CHARGE_SECONDS)
            await deliver(exchange, response)
            exchange.end(Outcome.OK)
            return response
        except (ClientGone, ConnectionError):
            exchange.disconnect()
            return web.Response()  # aiohttp wants one, and finds that nobody is left to read it
        finally:
            exchange.close()
            self._report(exchange)

    async def _answer(self, exchange: Exchange) -> web.StreamResponse:
        """The response, all but its end."""
        try:
            try:
                return await self._serve(exchange)
            except asyncio.CancelledError:
                exchange.raise_interruption()
                raise
        except Refusal as error:
            # Its frames, and those of its causes, would keep the request's body alive.
            refusal, error.__context__, error.__cause__ = error.with_traceback(None), None, None
        except ClientGone:
            raise
        except Exception:
            log.exception("Request %r failed.", exchange.record.request_id)
            refusal = Refusal(Outcome.INTERNAL_ERROR, "kvgate failed. Its log has the cause.")
        if exchange.stream is None or (keep_alive.is_pending(exchange) and not exchange.has_begun):
            exchange.end(refusal.outcome)
            return self.replies.refusal(exchange, refusal)
        if not (exchange.api and keep_alive.has_events(exchange)):
            exchange.end(refusal.outcome)
            raise ClientGone  # only a cut connection can say that this reply is not whole
        if exchange.record.outcome is None:  # else it has had its last event
            exchange.end(refusal.outcome)
            exchange.last_bytes = error_event(exchange.api, refusal)
        return exchange.stream

    def _report(self, exchange: Exchange) -> None:
        while exchange.tasks:
            if not (task := exchange.tasks[-1]).done():
                task.add_done_callback(lambda _: self._report(exchange))
                return
            exchange.tasks.pop()
        self.exchanges.discard(exchange)
        if exchange.memory is not None:
            self._memory.close(exchange.memory)
        record = exchange.record
        if record.outcome is Outcome.OK and record.first_token_ms is not None:
            num_gaps = record.output_tokens / exchange.num_sequences - 1
            if num_gaps >= 1:
                streamed_ms = record.duration_ms - record.first_token_ms
                record.token_gap_ms = round(streamed_ms / num_gaps, 1)
        self._recorder.add(record)
        if exchange.trace is not None:
            exchange.trace.end(record)


def shutting_down() -> Refusal:
    return Refusal(Outcome.SHUTTING_DOWN, "This proxy is shutting down. Retry the request.")
