"""Shadow mode: forward a request as it came, and work out on the side what enforcing would do."""

import asyncio
import logging

from aiohttp import web

from kvgate.admission import Priority, Start
from kvgate.api import Api, Demand, StreamReader
from kvgate.api.codec import dump_body, load_body
from kvgate.fleet.booking import Booking, Bookings
from kvgate.fleet.catalog import pools_of
from kvgate.fleet.replicas import Fleet
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.forwarder import Forwarder, least_busy
from kvgate.gateway.incoming import demand_of, parse, set_deadline, shadow_headers
from kvgate.gateway.prepare import Job, find_target, make_job, unavailable
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Tenant
from kvgate.telemetry import Metrics
from kvgate.upstream import Replica

log = logging.getLogger(__name__)


class Shadow:
    def __init__(
        self, fleet: Fleet, forwarder: Forwarder, bookings: Bookings, metrics: Metrics
    ) -> None:
        self._fleet = fleet
        self._forwarder = forwarder
        self._metrics = metrics
        self._bookings = bookings

    async def forward(
        self, exchange: Exchange, api: Api, tenant: Tenant, raw: bytes
    ) -> web.StreamResponse:
        exchange.record.shadow = True
        replicas, body = await self._route(exchange, raw)
        if not replicas:
            raise unavailable(self._fleet)
        ended = asyncio.Event()
        judgement = self._judge(exchange, api, tenant, raw, least_busy(replicas), ended)
        exchange.judgement = asyncio.create_task(judgement)
        # As if the client had asked for usage, so that the reader hides nothing.
        reader = StreamReader(Demand(api, {}, len(raw), stream=True, wants_usage=True))
        try:
            headers = shadow_headers(exchange)
            return await self._forwarder.at_once(exchange, replicas, body, headers, reader)
        finally:
            ended.set()

    async def _route(self, exchange: Exchange, raw: bytes) -> tuple[list[Replica], bytes]:
        """The replicas to choose from, and the body. Any replica can refuse what we cannot read."""
        everyone = list(self._fleet.replicas)
        try:
            body = await parse(load_body, raw)
        except Refusal:
            return everyone, raw
        exchange.record.stream = body.get("stream") is True
        name = body.get("model")
        target = self._fleet.catalog.targets.get(name) if isinstance(name, str) else None
        if target is None:
            return everyone, raw
        exchange.record.model, exchange.record.adapter = target.model, target.adapter
        listings = [replica.facts.listing for replica in target.replicas if replica.facts]
        if name == target.name or all(name in listing.names for listing in listings):
            return target.replicas, raw
        return target.replicas, dump_body({**body, "model": target.name})  # only we know the alias

    async def _judge(
        self,
        exchange: Exchange,
        api: Api,
        tenant: Tenant,
        raw: bytes,
        replica: Replica,
        ended: asyncio.Event,
    ) -> None:
        try:
            await asyncio.sleep(0)  # let the request leave first
            set_deadline(exchange, tenant)
            self._bookings.check_quota(tenant)
            demand = await demand_of(exchange, api, raw)
            target = await find_target(exchange, tenant, demand.model, self._fleet)
            if not api.uses_engine:
                await self._bookings.charge_request_only(tenant, deadline=0)
                return
            job = await make_job(exchange, tenant, demand, target, self._fleet)
            job.request.pools = pools_of([replica])
            await self._book(exchange, job, ended)
        except Refusal as refusal:
            _note_refusal(exchange, tenant, refusal)
        except Exception:
            log.exception("Judging request %s failed.", exchange.record.request_id)

    async def _book(self, exchange: Exchange, job: Job, ended: asyncio.Event) -> None:
        """Hold the request's quota and room for as long as it really runs."""
        booking = Booking(self._bookings, job.request, job.tenant, exchange.deadline)
        with exchange.holding(booking):
            await booking.take_quota()
            start = await booking.next_step()
            assert isinstance(start, Start)  # a shadow request is never sliced
            exchange.record.would_wait_ms = round(start.would_wait_seconds * 1000, 1)
            if start.would_refuse:
                exchange.record.would_refuse = start.would_refuse.outcome
            await ended.wait()
        job.verify(exchange.usage, self._metrics)


def _note_refusal(exchange: Exchange, tenant: Tenant, refusal: Refusal) -> None:
    """A shadow request is never made to wait for quota, where a batch tenant's would be."""
    seconds = refusal.retry_after_seconds or 0
    waits = tenant.priority is Priority.BATCH and 0 < seconds <= tenant.max_wait_seconds
    if refusal.outcome is Outcome.RATE_LIMIT_EXCEEDED and waits:
        exchange.record.would_wait_ms = round(seconds * 1000, 1)
    else:
        exchange.record.would_refuse = refusal.outcome
