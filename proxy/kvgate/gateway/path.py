"""The main port: the path that every request takes, and the one place where each ends."""

import asyncio
import logging
import time

import orjson
from aiohttp import web

from kvgate.api import Demand, StreamReader, error_event, upstream_body
from kvgate.fleet.booking import Booking, Bookings
from kvgate.fleet.catalog import Target
from kvgate.fleet.replicas import Fleet
from kvgate.gateway import incoming
from kvgate.gateway.config import Config
from kvgate.gateway.exchange import ClientGone, Exchange
from kvgate.gateway.forwarder import Forwarder
from kvgate.gateway.identity import Identity
from kvgate.gateway.prepare import find_target, make_job, unavailable
from kvgate.gateway.replies import JSON, Replies, deliver
from kvgate.gateway.shadow import Shadow
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Mode, Tenant
from kvgate.telemetry import Metrics, RequestLog

log = logging.getLogger(__name__)


class Gateway:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        bookings: Bookings,
        metrics: Metrics,
        request_log: RequestLog,
    ) -> None:
        self.config = config
        self.draining = False
        self.exchanges: set[Exchange] = set()
        self._fleet = fleet
        self._bookings = bookings
        self._metrics = metrics
        self._request_log = request_log
        self._identity = Identity(fleet)
        self._replies = Replies(bookings)
        self._forwarder = Forwarder(fleet, self._replies)
        self._shadow = Shadow(fleet, self._forwarder, bookings, metrics)
        self._created = int(time.time())

    async def _serve(self, exchange: Exchange) -> web.StreamResponse:
        """A request's whole path. Each step either lets it on or raises a `Refusal`."""
        api = incoming.route(exchange)
        if self.draining:
            raise shutting_down()
        tenant = await self._identity.authenticate(exchange)
        if api is None:
            return await self._list_models(exchange, tenant)
        if tenant.mode is Mode.SHADOW:
            raw = await incoming.read_body(exchange)
            return await self._shadow.forward(exchange, api, tenant, raw)

        incoming.set_deadline(exchange, tenant)
        self._bookings.check_quota(tenant)
        demand = await incoming.demand_of(exchange, api, await incoming.read_body(exchange))
        target = await self._find(exchange, tenant, demand.model)
        if not api.uses_engine:
            return await self._ask_directly(exchange, tenant, demand, target)
        self._bookings.check_room(tenant, target.model, demand.num_bytes)
        job = await make_job(exchange, tenant, demand, target, self._fleet)
        booking = Booking(self._bookings, job.request, tenant, exchange.deadline)
        try:
            with exchange.holding(booking):
                await booking.take_quota()
                return await self._forwarder.when_admitted(exchange, job, booking)
        finally:
            job.verify(exchange.usage, self._metrics)

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(http, self.config)
        self.exchanges.add(exchange)
        try:
            response = await self._answer(exchange)
            await deliver(exchange, response)
            exchange.end(Outcome.OK)
            return response
        except (ClientGone, ConnectionError):
            exchange.disconnect()
            return web.Response()  # aiohttp wants one, and finds that nobody is left to read it
        finally:
            exchange.close()
            if exchange.judgement is None:
                self._report(exchange)
            else:
                exchange.judgement.add_done_callback(lambda _: self._report(exchange))

    async def _answer(self, exchange: Exchange) -> web.StreamResponse:
        """The response, all but its end."""
        try:
            try:
                return await self._serve(exchange)
            except asyncio.CancelledError:
                exchange.raise_interruption()
                raise
        except Refusal as error:
            refusal = error.with_traceback(None)  # its frames would keep the request's body alive
        except ClientGone:
            raise
        except Exception:
            log.exception("Request %s failed.", exchange.record.request_id)
            refusal = Refusal(Outcome.INTERNAL_ERROR, "kvgate failed. Its log has the cause.")
        if exchange.stream is None:
            exchange.end(refusal.outcome)
            return self._replies.refusal(exchange, refusal)
        if exchange.record.outcome is None and exchange.api:  # else it has had its last event
            exchange.end(refusal.outcome)
            exchange.last_bytes = error_event(exchange.api, refusal)
        return exchange.stream

    async def _find(self, exchange: Exchange, tenant: Tenant, name: str | None) -> Target:
        target = await find_target(exchange, tenant, name, self._fleet)
        # vLLM may have turned out to want a key only since the request arrived.
        await self._identity.check_with_vllm(exchange)
        return target

    async def _ask_directly(
        self, exchange: Exchange, tenant: Tenant, demand: Demand, target: Target
    ) -> web.StreamResponse:
        """Tokenizing takes no room in the engine, so it does not queue."""
        if not target.reachable:
            raise unavailable(self._fleet)
        await self._bookings.charge_request_only(tenant, exchange.deadline)
        body = upstream_body(
            demand, model=target.name, limit=None, priority=None, request_id="", cache_salt=None
        )
        headers, reader = incoming.forwarded_headers(exchange), StreamReader(demand)
        return await self._forwarder.at_once(exchange, target.replicas, body, headers, reader)

    async def _list_models(self, exchange: Exchange, tenant: Tenant) -> web.Response:
        if name := exchange.http.path.removeprefix(incoming.MODELS_PATH)[1:]:
            await self._find(exchange, tenant, name)
            reply = self._fleet.catalog.card(name, self._created)
        elif (catalog := self._fleet.catalog).targets:
            cards = [catalog.card(name, self._created) for name in catalog.names_for(tenant)]
            reply = {"object": "list", "data": cards}
        else:
            raise unavailable(self._fleet)
        headers = self._replies.headers(exchange, Outcome.OK, JSON)
        return web.Response(body=orjson.dumps(reply), headers=headers)

    def _report(self, exchange: Exchange) -> None:
        self.exchanges.discard(exchange)
        usage, record = exchange.usage, exchange.record
        if usage and not record.prompt_tokens:  # a shadow request that was never booked
            exchange.note_usage(usage)
        if usage and record.first_token_ms is not None:
            num_gaps = usage.output_tokens / exchange.num_sequences - 1
            if num_gaps >= 1:
                streamed_ms = record.duration_ms - record.first_token_ms
                record.token_gap_ms = round(streamed_ms / num_gaps, 1)
        self._metrics.add(record)
        self._request_log.add(record)


def shutting_down() -> Refusal:
    return Refusal(Outcome.SHUTTING_DOWN, "This proxy is shutting down. Retry the request.")
