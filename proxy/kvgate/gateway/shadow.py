"""Shadow mode: forward a request as it came, and work out on the side what enforcing would do."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from aiohttp import web

from kvgate.admission import TOKEN_BYTES, Limit, Priority, Start
from kvgate.api import Api, Body, Demand, ask_for_tokens
from kvgate.api.fields import take_bool, take_int
from kvgate.api.parse import read_stream_options, read_user
from kvgate.fleet.booking import Booking, Bookings
from kvgate.fleet.catalog import pools_of
from kvgate.fleet.replicas import Fleet
from kvgate.gateway import incoming
from kvgate.gateway.billing import Ending, charge_unbooked, close_booking
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.forwarder import Forwarder, least_busy
from kvgate.gateway.identity import name_caller
from kvgate.gateway.job import Job
from kvgate.gateway.prepare import Preparer
from kvgate.gateway.targets import unavailable
from kvgate.gateway.unread import Unread, skim
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Tenant
from kvgate.telemetry.held import CAP, cause_name
from kvgate.telemetry.record import Recorder
from kvgate.tenancy.quotas import QUOTA
from kvgate.upstream import Replica

log = logging.getLogger(__name__)


class Shadow:
    def __init__(
        self,
        fleet: Fleet,
        bookings: Bookings,
        preparer: Preparer,
        forwarder: Forwarder,
        recorder: Recorder,
    ) -> None:
        self._fleet = fleet
        self._bookings = bookings
        self._preparer = preparer
        self._forwarder = forwarder
        self._recorder = recorder

    async def forward(self, exchange: Exchange, tenant: Tenant) -> web.StreamResponse:
        exchange.record.shadow = True
        raw, api = await self._preparer.read(exchange), exchange.api
        body, demand = await self._preparer.look_at(exchange, partial(self._skim, exchange), raw)
        if not (replicas := self._route(exchange, body)):
            raise unavailable(self._fleet)
        headers = incoming.shadow_headers(exchange)
        if api is None and exchange.record.route is None:
            exchange.record.would_refuse = Outcome.ROUTE_NOT_FOUND
        ended = asyncio.get_running_loop().create_future()
        exchange.afterwards(self._follow(exchange, tenant, raw, least_busy(replicas), ended))
        with Ending(exchange, ended.set_result):
            return await self._forwarder.at_once(exchange, replicas, body.pieces(), headers, demand)

    def _skim(self, exchange: Exchange, raw: bytes) -> tuple[Unread, Demand | None]:
        """Gives a demand too, where the reply may be a stream that we can follow."""
        tenant, api, record = exchange.tenant, exchange.api, exchange.record
        assert tenant is not None
        body = skim(tenant, self._bookings.accounts.secret, raw)
        if api is None:
            return body, None
        # As if the client had asked for everything, so that the reader hides nothing.
        demand = Demand(api, Body({}), len(raw), wants_usage=True, wants_ids=True)
        if body.fields is None:
            return body, demand
        asked = Demand(api, Body(body.fields), len(raw))
        name_caller(exchange, read_user(asked))
        with suppress(Refusal):
            record.stream = asked.stream = take_bool(asked.body, "stream")
            # A bill has to be vLLM's own. Where none is kept, the body is left alone.
            if asked.stream and api.streams and self._bookings.accounts.keeps_usage:
                read_stream_options(asked)
                asked.n = take_int(asked.body, "n", minimum=1) or 1
                ask_for_tokens(asked, body.fields)
                demand, body.is_changed = asked, True
        asked.body = Body({})
        return body, demand

    def _route(self, exchange: Exchange, body: Unread) -> list[Replica]:
        """The replicas to choose from. Any of them can refuse what we cannot read."""
        name = body.model
        target = self._fleet.catalog.best(name) if name else None
        if target is None:
            return list(self._fleet.replicas)
        exchange.record.model, exchange.record.adapter = target.model, target.adapter
        listings = [replica.facts.listing for replica in target.replicas if replica.facts]
        if body.fields and name != target.name and not all(name in e.names for e in listings):
            body.fields["model"], body.is_changed = target.name, True  # only we know the alias
        return target.replicas

    async def _follow(
        self,
        exchange: Exchange,
        tenant: Tenant,
        raw: bytes,
        replica: Replica,
        ended: asyncio.Future[Outcome],
    ) -> None:
        """It is served whatever we would have decided, and so it is charged whatever we would."""
        try:
            await asyncio.sleep(0)  # let the request leave first
            if exchange.api and await self._judge(
                exchange, exchange.api, tenant, raw, replica, ended
            ):
                return
        except Refusal as refusal:
            _note_refusal(exchange, tenant, refusal)
        except Exception:
            log.exception("Judging request %r failed.", exchange.record.request_id)
        name_caller(exchange, None)
        prompt_tokens = exchange.record.counted_tokens
        if prompt_tokens is None:
            is_prompt = exchange.api is not None and exchange.api.uses_engine
            prompt_tokens = is_prompt * len(raw) // TOKEN_BYTES
        charge_unbooked(exchange, self._fleet, self._bookings, None, prompt_tokens, await ended)

    async def _judge(
        self,
        exchange: Exchange,
        api: Api,
        tenant: Tenant,
        raw: bytes,
        replica: Replica,
        ended: asyncio.Future[Outcome],
    ) -> bool:
        """Gives whether it has booked the request, and so charged it."""
        exchange.caller = incoming.caller_of(exchange, tenant, obeys_client=True)
        if not api.uses_engine:
            demand = await self._preparer.uncounted(exchange, api, raw)
            await self._preparer.find(exchange, tenant, demand.model)
            named = name_caller(exchange, None)
            grant = await self._bookings.take_unqueued(named, "", 0, deadline=0)
            self._bookings.accounts.settle(named, "", "", grant, None)
            return False
        with await self._bookings.accounts.charge_early(tenant):
            job = await self._preparer.job(exchange, tenant, api, raw)
        replica = exchange.replica or replica  # it may have moved meanwhile
        await self._book(exchange, job, replica, ended)
        return True

    async def _book(
        self, exchange: Exchange, job: Job, replica: Replica, ended: asyncio.Future[Outcome]
    ) -> None:
        """Hold the request's quota and room for as long as it really runs."""
        booking = Booking(self._bookings, job.request, job.tenant, exchange.caller.deadline)
        booking.keep_to(pools_of([replica]) if replica.up else None)
        try:
            await booking.take_quota(job.size)
            start = await booking.next_step()
        except BaseException:
            booking.settle(booking.release(None))
            raise
        assert isinstance(start, Start)  # a shadow request is never sliced
        exchange.booking = booking
        if job.request.would_wait_for is Limit.NOTHING:
            exchange.record.would_wait_ms = 0.0
        else:
            exchange.record.would_wait_for = cause_name(job.request.would_wait_for)
        close_booking(exchange, booking, job.counter, await ended)
        job.verify(exchange.usage, self._recorder)


def _note_refusal(exchange: Exchange, tenant: Tenant, refusal: Refusal) -> None:
    """A shadow request has no time to wait, so it is also refused where another would wait."""
    record, seconds = exchange.record, refusal.retry_after_seconds or 0
    is_quota = refusal.outcome is Outcome.RATE_LIMIT_EXCEEDED
    if refusal.outcome is Outcome.QUEUE_TIMEOUT:  # of a quota's line: `max_concurrent` is reached
        record.would_wait_for = CAP
    elif is_quota and not seconds:  # running requests have reserved the rest of a budget
        record.would_wait_for = QUOTA
    elif is_quota and tenant.priority is Priority.BATCH and seconds <= tenant.max_wait_seconds:
        record.would_wait_for, record.would_wait_ms = QUOTA, round(seconds * 1000, 1)
    else:
        record.would_refuse = refusal.outcome
