"""Sends a request to a replica, and on to another if that one fails or its answer has to leave."""

import logging
from collections.abc import Iterable
from time import monotonic

from aiohttp import web

from kvgate.api import Demand, Piece, StreamReader
from kvgate.fleet.booking import Booking
from kvgate.fleet.replicas import Fleet
from kvgate.gateway.crashes import Crashes
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.failures import Bounce, Crash, Tries
from kvgate.gateway.job import Job
from kvgate.gateway.journey import Journey
from kvgate.gateway.relay import Relay
from kvgate.gateway.replies import Replies
from kvgate.upstream import Replica

log = logging.getLogger(__name__)


class Forwarder:
    def __init__(self, fleet: Fleet, replies: Replies) -> None:
        self._fleet = fleet
        self._replies = replies
        self._crashes = Crashes()

    async def when_admitted(
        self, exchange: Exchange, job: Job, booking: Booking
    ) -> web.StreamResponse:
        self._crashes.check(exchange.digest, monotonic())
        try:
            return await Journey(self._fleet, self._replies, exchange, job, booking).run()
        except Crash as crash:
            self._blame(exchange, crash)
            raise

    async def at_once(
        self,
        exchange: Exchange,
        replicas: list[Replica],
        body: list[Piece],
        headers: dict[str, str],
        demand: Demand | None,
    ) -> web.StreamResponse:
        """Past the queue, to the least busy of `replicas`. With no `demand`, no stream is read."""
        if not exchange.record.shadow:
            self._crashes.check(exchange.digest, monotonic())
        tries, choices = Tries(), replicas
        try:
            while True:
                replica = least_busy(choices)
                relay = Relay(exchange, self._replies, replica, replica.engines[0])
                reader = StreamReader(demand) if demand else None
                try:
                    return await relay.run([*body], headers, reader)
                except Bounce as bounce:
                    choices = tries.next(replica, bounce, replicas)
        except Crash as crash:
            self._blame(exchange, crash)
            raise

    def _blame(self, exchange: Exchange, crash: Crash) -> None:
        crash.is_final = self._crashes.note(exchange.digest, monotonic(), was_alone=crash.was_alone)
        if crash.is_final:
            log.warning(
                "%s seems to have crashed on request %r of %s, which is refused from now on.",
                *(exchange.record.upstream, exchange.record.request_id, exchange.record.tenant),
            )


def least_busy(replicas: Iterable[Replica]) -> Replica:
    return min(
        replicas, key=lambda replica: (not replica.up, replica.is_drained, replica.num_calls)
    )
