"""The routes that take no place in the queue: descriptions, tokenizing, and `extra_routes`."""

import time
from functools import partial

import orjson
from aiohttp import web

from kvgate.api import Piece, upstream_body
from kvgate.fleet.booking import Bookings
from kvgate.fleet.replicas import Fleet
from kvgate.gateway import incoming
from kvgate.gateway.billing import Ending, charge_unbooked
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.forwarder import Forwarder
from kvgate.gateway.identity import name_caller
from kvgate.gateway.prepare import Preparer
from kvgate.gateway.replies import JSON, Replies
from kvgate.gateway.routes import MODELS_PATH, Route
from kvgate.gateway.targets import unavailable
from kvgate.gateway.unread import skim
from kvgate.outcome import Outcome
from kvgate.settings import Tenant
from kvgate.upstream import Replica


class Unqueued:
    def __init__(
        self,
        fleet: Fleet,
        bookings: Bookings,
        preparer: Preparer,
        forwarder: Forwarder,
        replies: Replies,
    ) -> None:
        self._fleet = fleet
        self._bookings = bookings
        self._preparer = preparer
        self._forwarder = forwarder
        self._replies = replies
        self._created = int(time.time())

    async def describe(self, exchange: Exchange, tenant: Tenant, route: Route) -> web.Response:
        """kvgate answers these itself."""
        if route is Route.MODELS and (name := exchange.path.removeprefix(MODELS_PATH)[1:]):
            await self._preparer.find(exchange, tenant, name)
            reply = self._fleet.catalog.card(name, self._created)
        elif not (catalog := self._fleet.catalog).targets:
            raise unavailable(self._fleet)
        elif route is Route.MODELS:
            cards = [catalog.card(name, self._created) for name in catalog.names_for(tenant)]
            reply = {"object": "list", "data": cards}
        else:
            versions = (each.facts.version for each in catalog.replicas_for(tenant) if each.facts)
            reply = {"version": next(versions, None)}
        headers = self._replies.headers(exchange, Outcome.OK, JSON)
        return web.Response(body=orjson.dumps(reply), headers=headers)

    async def limits(self, exchange: Exchange) -> web.Response:
        """Asking costs no quota, so that a caller that has none left can learn when it returns."""
        tenant = name_caller(exchange, None)
        reply = await self._bookings.accounts.limits(tenant, exchange.record.member)
        headers = self._replies.headers(exchange, Outcome.OK, JSON) | {"Cache-Control": "no-store"}
        return web.Response(body=orjson.dumps(reply, option=orjson.OPT_UTC_Z), headers=headers)

    async def forward(self, exchange: Exchange, tenant: Tenant) -> web.StreamResponse:
        """Each counts as one request, and for the tokens that its reply reports."""
        headers = incoming.forwarded_headers(exchange)
        with await self._bookings.accounts.charge_early(tenant):
            raw = await self._preparer.read(exchange)
            if exchange.api is None:
                replicas, body = await self._as_it_came(exchange, tenant, raw)
                headers |= incoming.content_headers(exchange)
            else:
                demand = await self._preparer.uncounted(exchange, exchange.api, raw)
                target = await self._preparer.find(exchange, tenant, demand.model)
                replicas = target.replicas if target.reachable else []
                body = upstream_body(
                    demand,
                    model=target.name,
                    limit=None,
                    priority=None,
                    request_id="",
                    cache_salt=None,
                )
            if not replicas:
                raise unavailable(self._fleet)
        windows = [each.facts.listing.window for each in replicas if each.facts]
        most_tokens = max([1, *windows]) if exchange.is_unknown_work else 0
        member, deadline = exchange.record.member or "", exchange.caller.deadline
        tenant = name_caller(exchange, None)
        grant = await self._bookings.take_unqueued(tenant, member, most_tokens, deadline)
        finish = partial(charge_unbooked, exchange, self._fleet, self._bookings, grant, 0)
        with Ending(exchange, finish):
            return await self._forwarder.at_once(exchange, replicas, body, headers, None)

    async def _as_it_came(
        self, exchange: Exchange, tenant: Tenant, raw: bytes
    ) -> tuple[list[Replica], list[Piece]]:
        reader = partial(skim, tenant, self._bookings.accounts.secret)
        body = await self._preparer.look_at(exchange, reader, raw)
        if body.model:
            replicas = (await self._preparer.find(exchange, tenant, body.model)).replicas
        else:
            replicas = self._fleet.catalog.replicas_for(tenant)
        # A stored response's id says where it is.
        holders = [replica for replica in replicas if replica.tag in exchange.http.path]
        return holders or replicas, body.pieces()
