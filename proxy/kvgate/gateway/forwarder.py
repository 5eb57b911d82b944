"""Sends a request to a replica, and to another if that one fails before answering."""

import logging
from collections.abc import Iterable
from functools import partial
from time import monotonic

from aiohttp import web

from kvgate.admission import Slice, Start
from kvgate.api import Demand, Piece, StreamReader
from kvgate.fleet.booking import Booking
from kvgate.fleet.catalog import pools_of
from kvgate.fleet.replicas import Fleet, Pool
from kvgate.gateway.crashes import Crashes
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.failures import Bounce, Busy, Crash, LimitTooHigh
from kvgate.gateway.incoming import forwarded_headers
from kvgate.gateway.job import Job
from kvgate.gateway.relay import Relay
from kvgate.gateway.replies import Replies
from kvgate.gateway.slices import send_slice
from kvgate.upstream import RANK_HEADER, Replica

log = logging.getLogger(__name__)

_MAX_FAILURES = 3


class _Tries:
    """The failures of one request. Those of a replica that is then set aside are not its own."""

    def __init__(self) -> None:
        self._failed: list[Replica] = []
        self._dropped: set[Replica] = set()

    def next(self, replica: Replica, bounce: Bounce, replicas: list[Replica]) -> list[Replica]:
        """Those that are worth another try, now or once they are back. Raises if none is up."""
        if replica.up:
            self._failed.append(replica)
        if bounce.was_dropped:
            self._dropped.add(replica)
        if len(self._dropped) > 1:  # one may be bad luck
            raise Crash(bounce.message, was_alone=bounce.was_alone)
        choices = [each for each in replicas if each not in self._failed]
        if (
            not any(each.up for each in choices)
            and bounce.maybe_stale
            and self._failed == [replica]
        ):
            choices.append(replica)
        if not any(each.up for each in choices) or len(self._failed) >= _MAX_FAILURES:
            raise bounce
        return choices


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
            return await self._until_answered(exchange, job, booking)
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
        tries, choices = _Tries(), replicas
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

    async def _until_answered(
        self, exchange: Exchange, job: Job, booking: Booking
    ) -> web.StreamResponse:
        tries = _Tries()
        while True:
            step = await booking.next_step()
            waited_seconds = exchange.caller.waited_seconds + booking.waited_seconds
            exchange.record.queue_ms = round(waited_seconds * 1000, 1)
            pool = self._fleet.pools.get(step.pool)
            if pool is None or not pool.replica.up:  # it has gone since the room was given
                booking.requeue(busy=False)
                continue
            replica, headers = pool.replica, forwarded_headers(exchange)
            if (rank := replica.pin(pool.engine)) is not None:
                headers[RANK_HEADER] = str(rank)
            exchange.record.engine = pool.engine.rank
            if isinstance(step, Slice):
                body = job.slice_for(exchange.id, step.num_tokens)
                exchange.record.slices += 1
                booking.sliced(await send_slice(exchange, replica, pool.engine, body, headers))
                continue
            try:
                return await self._send(exchange, job, pool, step, headers)
            except Busy:
                booking.requeue(busy=True)
            except Bounce as bounce:
                replicas = self._fleet.catalog.replicas_of(job.target)
                booking.keep_to(pools_of(tries.next(replica, bounce, replicas)))
                booking.requeue(busy=False)

    async def _send(
        self, exchange: Exchange, job: Job, pool: Pool, start: Start, headers: dict[str, str]
    ) -> web.StreamResponse:
        headers |= job.headers_for(pool.replica, exchange)
        exchange.max_cached_tokens = start.max_cached_tokens
        if job.supplies_limit and (default := await pool.replica.default_max_tokens()):
            job.limit.max_tokens = min(job.limit.max_tokens, default)
        while True:
            exchange.record.lowered_max_tokens = job.lowered_max_tokens
            relay = Relay(exchange, self._replies, pool.replica, pool.engine)
            relay.may_lift_limit, relay.on_open = (
                job.may_lift_limit,
                partial(job.drop_body, exchange),
            )
            reader = StreamReader(job.demand, start.max_cached_tokens)
            try:
                return await relay.run(job.body_for(pool.replica, exchange), headers, reader)
            except LimitTooHigh:
                job.lift_limit()

    def _blame(self, exchange: Exchange, crash: Crash) -> None:
        crash.is_final = self._crashes.note(exchange.digest, monotonic(), was_alone=crash.was_alone)
        if crash.is_final:
            log.warning(
                "%s seems to have crashed on request %r of %s, which is refused from now on.",
                *(exchange.record.upstream, exchange.record.request_id, exchange.record.tenant),
            )


def least_busy(replicas: Iterable[Replica]) -> Replica:
    return min(replicas, key=lambda replica: (not replica.up, replica.num_calls))
