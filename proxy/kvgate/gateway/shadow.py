"""Shadow mode: forward a request as it came, and work out on the side what enforcing would do."""

import asyncio
import logging

from aiohttp import web

from kvgate.admission import Priority, Start, Usage
from kvgate.api import Api, Body, Demand, Piece, StreamReader
from kvgate.api.codec import load_body
from kvgate.fleet.booking import Booking, Bookings
from kvgate.fleet.catalog import pools_of
from kvgate.fleet.replicas import Fleet
from kvgate.gateway import incoming
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.forwarder import Forwarder, least_busy
from kvgate.gateway.job import Job
from kvgate.gateway.prepare import Preparer
from kvgate.gateway.targets import model_named_in, unavailable
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Tenant
from kvgate.telemetry import Metrics
from kvgate.upstream import Replica

log = logging.getLogger(__name__)


class Shadow:
    def __init__(
        self,
        fleet: Fleet,
        bookings: Bookings,
        preparer: Preparer,
        forwarder: Forwarder,
        metrics: Metrics,
    ) -> None:
        self._fleet = fleet
        self._bookings = bookings
        self._preparer = preparer
        self._forwarder = forwarder
        self._metrics = metrics

    async def forward(self, exchange: Exchange, tenant: Tenant) -> web.StreamResponse:
        exchange.record.shadow = True
        raw, api = await self._preparer.read(exchange), exchange.api
        name, exchange.record.stream, fields = await self._preparer.look_at(exchange, _skim, raw)
        replicas, body = self._route(exchange, name, fields, raw)
        if not replicas:
            raise unavailable(self._fleet)
        headers = incoming.shadow_headers(exchange)
        if api is None:
            incoming.keep_query(exchange)
            if exchange.record.route is None:
                exchange.record.would_refuse = Outcome.ROUTE_NOT_FOUND
            return await self._forwarder.at_once(exchange, replicas, body, headers, None)
        ended = asyncio.Queue[int]()  # gets the number of events, if a stream ran to its end
        # As if the client had asked for usage, so that the reader hides nothing.
        reader = StreamReader(Demand(api, Body({}), len(raw), stream=True, wants_usage=True))
        judgement = self._judge(exchange, api, tenant, raw, least_busy(replicas), ended)
        exchange.judgement = asyncio.create_task(judgement)
        try:
            return await self._forwarder.at_once(exchange, replicas, body, headers, reader)
        finally:
            ended.put_nowait(reader.progress if reader.done else 0)

    def _route(
        self, exchange: Exchange, name: str | None, fields: Body | None, raw: bytes
    ) -> tuple[list[Replica], list[Piece]]:
        """The replicas to choose from, and the body. Any replica can refuse what we cannot read."""
        target = self._fleet.catalog.best(name) if name else None
        if target is None:
            return list(self._fleet.replicas), [raw]
        exchange.record.model, exchange.record.adapter = target.model, target.adapter
        listings = [replica.facts.listing for replica in target.replicas if replica.facts]
        if fields is None or name == target.name or all(name in each.names for each in listings):
            return target.replicas, [raw]
        fields["model"] = target.name  # only we know the alias
        return target.replicas, fields.pieces()

    async def _judge(
        self,
        exchange: Exchange,
        api: Api,
        tenant: Tenant,
        raw: bytes,
        replica: Replica,
        ended: asyncio.Queue[int],
    ) -> None:
        try:
            await asyncio.sleep(0)  # let the request leave first
            exchange.caller = incoming.caller_of(exchange, tenant, obeys_client=True)
            if not api.uses_engine:
                demand = await self._preparer.uncounted(exchange, api, raw)
                await self._preparer.find(exchange, tenant, demand.model)
                await self._bookings.charge_request_only(tenant, deadline=0)
                return
            with self._bookings.charged_early(tenant):
                job = await self._preparer.job(exchange, tenant, api, raw)
            job.request.pools = pools_of([replica])
            await self._book(exchange, job, ended)
        except Refusal as refusal:
            _note_refusal(exchange, tenant, refusal)
        except Exception:
            log.exception("Judging request %r failed.", exchange.record.request_id)

    async def _book(self, exchange: Exchange, job: Job, ended: asyncio.Queue[int]) -> None:
        """Hold the request's quota and room for as long as it really runs."""
        booking = Booking(self._bookings, job.request, job.tenant, exchange.caller.deadline)
        with exchange.holding(booking):
            await booking.take_quota()
            start = await booking.next_step()
            assert isinstance(start, Start)  # a shadow request is never sliced
            exchange.record.would_wait_ms = round(start.would_wait_seconds * 1000, 1)
            if start.would_refuse:
                exchange.record.would_refuse = start.would_refuse.outcome
            num_events, reported = await ended.get(), exchange.usage
            # With no usage the core would take it for broken off, and never learn answers' lengths.
            is_whole = exchange.record.outcome is Outcome.OK and not job.request.hides_tokens
            if reported is None and num_events and is_whole:
                exchange.usage = Usage(job.request.num_prompt_tokens, num_events)
        exchange.record.usage_estimated |= exchange.usage is not reported
        job.verify(reported, self._metrics)


def _skim(raw: bytes) -> tuple[str | None, bool, Body | None]:
    """The model's name, whether it streams, and the fields if the body is JSON."""
    try:
        fields = load_body(raw)
        name, is_stream = fields.get("model"), fields.get("stream") is True
    except Refusal:
        return model_named_in(raw), False, None
    fields.forget_decoded()
    return name if isinstance(name, str) else None, is_stream, fields


def _note_refusal(exchange: Exchange, tenant: Tenant, refusal: Refusal) -> None:
    """A shadow request is never made to wait for quota, where a batch tenant's would be."""
    seconds = refusal.retry_after_seconds or 0
    waits = tenant.priority is Priority.BATCH and 0 < seconds <= tenant.max_wait_seconds
    if refusal.outcome is Outcome.RATE_LIMIT_EXCEEDED and waits:
        exchange.record.would_wait_ms = round(seconds * 1000, 1)
    else:
        exchange.record.would_refuse = refusal.outcome
